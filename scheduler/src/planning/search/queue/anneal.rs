//! Threshold accepting, a form of simulated annealing: moves jobs to other queues and swaps them.
//! At first it also takes changes that add a little completion time, to leave local optima. It
//! never takes one that adds a penalty.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::order::{QueuedJob, bound, order_backwards};
use super::{GpuQueue, Waiting};
use crate::planning::search::cost::Cost;

/// What the first changes may add, as a share of a mean job's weighted length.
const FIRST_TOLERANCE: f64 = 0.03;
/// A move counts once for this many entries in its two queues.
const ENTRIES_PER_MOVE: usize = 32;

/// `temperature` is from 0, for queues that have been improved before, to 1 for new ones.
pub fn improve(
    waiting: &Waiting,
    queues: &mut [GpuQueue],
    moves: u64,
    temperature: f64,
    random: &mut ChaCha8Rng,
) {
    if queues.len() < 2 {
        return;
    }
    let entries = queues.iter().flat_map(|queue| &queue.entries);
    let mean =
        entries.map(|entry| entry.weight * entry.length).sum::<f64>() / waiting.jobs.len() as f64;
    let mut used: Vec<_> = (0..queues.len()).collect();
    let mut late = Vec::new();
    let (mut first, mut second, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
    let (mut done, mut next_look) = (0, 0);

    while done < moves {
        if done >= next_look {
            next_look = done + 4 * queues.len() as u64;
            used = (0..queues.len()).filter(|&queue| !queues[queue].entries.is_empty()).collect();
            late = used
                .iter()
                .copied()
                .filter(|&queue| queues[queue].cost.misses_a_deadline())
                .collect();
        }
        let among = if !late.is_empty() && random.random_bool(0.5) { &late } else { &used };
        let (from, to) =
            (among[random.random_range(0..among.len())], random.random_range(0..queues.len()));
        let (a, b) = (&queues[from], &queues[to]);
        done += 1 + ((a.entries.len() + b.entries.len()) / ENTRIES_PER_MOVE) as u64;
        if from == to || a.entries.is_empty() {
            continue;
        }
        let leaving = random.random_range(0..a.entries.len());
        let Some(arriving) = waiting.entry(a.entries[leaving].job, b.group) else { continue };
        let returning = partner(b, arriving, random);
        let returned = returning.and_then(|place| waiting.entry(b.entries[place].job, a.group));
        a.with(Some(leaving), returned, &mut first);
        b.with(returning.filter(|_| returned.is_some()), Some(arriving), &mut second);

        let remaining = 1.0 - (done as f64 / moves as f64).min(1.0);
        let tolerance = FIRST_TOLERANCE * temperature * mean * remaining * remaining;
        let mut limit = a.cost + b.cost;
        limit.delay += tolerance;
        let bounds = [bound(a.opens, &first), bound(b.opens, &second)];
        if bounds[0].0 + bounds[1].0 >= limit {
            continue;
        }
        let first_cost = cost(a.opens, &first, bounds[0], &mut scratch);
        let second_cost = cost(b.opens, &second, bounds[1], &mut scratch);
        if first_cost + second_cost < limit {
            std::mem::swap(&mut queues[from].entries, &mut first);
            std::mem::swap(&mut queues[to].entries, &mut second);
            (queues[from].cost, queues[to].cost) = (first_cost, second_cost);
        }
    }
}

/// The place of a job to swap `entry` with, mostly one of about its length; none for a move.
fn partner(queue: &GpuQueue, entry: &QueuedJob, random: &mut ChaCha8Rng) -> Option<usize> {
    let last = queue.entries.len().checked_sub(1)?;
    let near = queue.entries.partition_point(|other| other.order(entry).is_lt());
    match random.random_range(0..4) {
        0 => None,
        1 => Some(random.random_range(0..=last)),
        _ => Some(random.random_range(near.saturating_sub(2)..=near + 1).min(last)),
    }
}

fn cost(
    opens: f64,
    entries: &Vec<QueuedJob>,
    (bound, late): (Cost, bool),
    scratch: &mut Vec<QueuedJob>,
) -> Cost {
    if !late {
        return bound;
    }
    scratch.clone_from(entries);
    order_backwards(opens, scratch)
}
