//! A tiny neural network that learns whether a point lies inside a circle.

use std::io::{self, Write};
use std::path::Path;
use std::{array, fs};

use anyhow::Context;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub const BATCH: u32 = 64;
const HIDDEN: usize = 8;
/// For each hidden unit two input weights, a bias and an output weight; then the output's bias.
pub const WEIGHTS: usize = 4 * HIDDEN + 1;
const LEARNING_RATE: f64 = 1.0;
const CHECKPOINT: &str = "model.json";

#[derive(Clone, Deserialize, Serialize)]
pub struct Model {
    pub step: u64,
    pub weights: Vec<f64>,
}

struct Sample {
    x: f64,
    y: f64,
    inside: bool,
}

/// They depend only on `seed`, so a step's batch is the same at any number of workers.
fn samples(seed: u64) -> impl Iterator<Item = Sample> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    std::iter::repeat_with(move || {
        let [x, y]: [f64; 2] = array::from_fn(|_| random.random_range(-2.0..2.0));
        Sample { x, y, inside: x.hypot(y) < 1.6 }
    })
}

impl Model {
    fn untrained() -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(u64::MAX);
        Self { step: 0, weights: (0..WEIGHTS).map(|_| random.random_range(-1.0..1.0)).collect() }
    }

    /// The checkpoint in `folder`, or an untrained model if there is none.
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join(CHECKPOINT);
        let model = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::untrained()),
            read => serde_json::from_slice::<Self>(&read?).ok(),
        };
        model
            .filter(|model| model.weights.len() == WEIGHTS)
            .with_context(|| format!("{} is not a checkpoint of this model", path.display()))
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(folder.join(CHECKPOINT))?;
        Ok(())
    }

    /// The hidden units' outputs, and the probability that the point is inside.
    fn forward(&self, Sample { x, y, .. }: &Sample) -> ([f64; HIDDEN], f64) {
        let (units, _) = self.weights.as_chunks::<4>();
        let hidden = array::from_fn(|i| (units[i][0] * x + units[i][1] * y + units[i][2]).tanh());
        let sum: f64 = units.iter().zip(&hidden).map(|(unit, output)| unit[3] * output).sum();
        (hidden, 1.0 / (1.0 + (-sum - self.weights[WEIGHTS - 1]).exp()))
    }

    /// One rank's part of this step's gradient of the cross entropy, summed over its samples.
    pub fn gradient(&self, rank: usize, ranks: usize) -> Vec<f64> {
        let mut gradient = vec![0.0; WEIGHTS];
        for sample in samples(self.step).take(BATCH as usize).skip(rank).step_by(ranks) {
            let (hidden, probability) = self.forward(&sample);
            let error = probability - f64::from(sample.inside);
            for (i, output) in hidden.into_iter().enumerate() {
                let back = error * self.weights[4 * i + 3] * (1.0 - output * output);
                add(
                    &mut gradient[4 * i..],
                    &[back * sample.x, back * sample.y, back, error * output],
                );
            }
            gradient[WEIGHTS - 1] += error;
        }
        gradient
    }

    pub fn descend(&mut self, gradient: &[f64]) {
        for (weight, slope) in self.weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * slope / f64::from(BATCH);
        }
        self.step += 1;
    }

    /// The share of a thousand points, none of them trained on, that it gets right.
    pub fn accuracy(&self) -> f64 {
        let right = |sample: &Sample| (self.forward(sample).1 > 0.5) == sample.inside;
        samples(u64::MAX - 1).take(1000).filter(right).count() as f64 / 1000.0
    }
}

pub fn add(sum: &mut [f64], part: &[f64]) {
    sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trained(ranks_at: impl Fn(u64) -> usize) -> Model {
        let mut model = Model::untrained();
        for step in 0..200 {
            let mut sum = vec![0.0; WEIGHTS];
            (0..ranks_at(step))
                .for_each(|rank| add(&mut sum, &model.gradient(rank, ranks_at(step))));
            model.descend(&sum);
        }
        model
    }

    #[test]
    fn the_model_learns_the_same_at_any_size() {
        let (alone, resized) = (trained(|_| 1), trained(|step| 1 + step as usize % 7));
        assert!(Model::untrained().accuracy() < 0.7 && alone.accuracy() > 0.9);
        assert!(alone.weights.iter().zip(&resized.weights).all(|(a, b)| (a - b).abs() < 1e-9));
    }
}
