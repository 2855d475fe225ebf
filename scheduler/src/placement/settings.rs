//! The `[placement]` table of the configuration.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub strategy: Strategy,
    pub weights: Weights,
    /// The same seed and the same requests give the same placement.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    /// Keeps nodes empty and free GPU capacity usable.
    #[default]
    Pack,
    /// Evens the load, but keeps some nodes empty for large jobs.
    Balance,
    /// A baseline: the node that is left with the least room.
    BestFit,
    /// A baseline: the next node that has room.
    RoundRobin,
}

impl Strategy {
    pub const ALL: [Self; 4] = [Self::Pack, Self::Balance, Self::BestFit, Self::RoundRobin];

    pub(super) fn is_baseline(self) -> bool {
        matches!(self, Self::BestFit | Self::RoundRobin)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pack => "pack",
            Self::Balance => "balance",
            Self::BestFit => "best-fit",
            Self::RoundRobin => "round-robin",
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Strategy {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let named = Self::ALL.into_iter().find(|strategy| strategy.name() == text);
        named.ok_or_else(|| SettingsError::Strategy(text.into()))
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SettingsError {
    #[error("`{0}` is not a strategy; choose pack, balance, best-fit or round-robin")]
    Strategy(String),
    #[error(
        "the weights of cpu, memory and gpu must be three numbers, each 0 or more and not all 0"
    )]
    Weights,
}

/// How much CPUs, RAM and GPUs each count in a node's load. They add up to 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WrittenWeights")]
pub struct Weights(pub(super) [f64; 3]);

impl Weights {
    /// Only the proportions matter.
    pub fn new(cpu: f64, memory: f64, gpu: f64) -> Result<Self, SettingsError> {
        let (weights, sum) = ([cpu, memory, gpu], cpu + memory + gpu);
        if sum.is_normal() && weights.iter().all(|&weight| weight >= 0.0) {
            Ok(Self(weights.map(|weight| weight / sum)))
        } else {
            Err(SettingsError::Weights)
        }
    }
}

impl FromStr for Weights {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        match text.split(',').map(|number| number.trim().parse()).collect_tuple() {
            Some((Ok(cpu), Ok(memory), Ok(gpu))) => Self::new(cpu, memory, gpu),
            _ => Err(SettingsError::Weights),
        }
    }
}

impl Default for Weights {
    fn default() -> Self {
        Self([0.25, 0.25, 0.5])
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenWeights {
    cpu: f64,
    memory: f64,
    gpu: f64,
}

impl TryFrom<WrittenWeights> for Weights {
    type Error = SettingsError;

    fn try_from(written: WrittenWeights) -> Result<Self, SettingsError> {
        Self::new(written.cpu, written.memory, written.gpu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_proportions_of_weights_matter() {
        let settings = toml::from_str("weights = { cpu = 1, memory = 1, gpu = 2 }");
        assert_eq!(settings, Ok(Settings::default()));
    }

    #[test]
    fn weights_that_mean_nothing_are_refused() {
        for gpu in ["0", "-1", "nan", "inf"] {
            let text = format!("weights = {{ cpu = 0, memory = 0, gpu = {gpu} }}");
            let error = toml::from_str::<Settings>(&text).unwrap_err();
            assert_eq!(error.message(), SettingsError::Weights.to_string());
        }
    }
}
