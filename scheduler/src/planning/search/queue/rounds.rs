//! The multi-round min-cost search: each round tries every unplaced job in every queue, and
//! commits the pair whose best order adds the least.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use super::order::{BranchAndBound, bound};
use super::{GpuQueue, Waiting};
use crate::planning::search::cost::Cost;
use crate::planning::{Prunings, SearchStats};

/// For the ordering of one pair.
const MAX_NODES: u64 = 200;
const SMALLEST_BATCH: usize = 8;

/// What putting a job in a queue adds to the cost. It starts as a lower bound, and is worked out
/// only if that makes it the best.
#[derive(PartialEq)]
struct Pair {
    added: Cost,
    is_exact: bool,
    job: usize,
    queue: usize,
    /// How many jobs the queue had; with more, the pair is out of date.
    length: usize,
}

impl Eq for Pair {}

impl Ord for Pair {
    fn cmp(&self, other: &Self) -> Ordering {
        let ties = |pair: &Self| (!pair.is_exact, pair.job, pair.queue);
        self.added.order(&other.added).then_with(|| ties(self).cmp(&ties(other)))
    }
}

impl PartialOrd for Pair {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Fills empty `queues`, or fails if some job can use none. If all rounds would take much more than
/// `work` orderings, the jobs come in batches: the earliest due, then the shortest, first.
pub fn assign(
    waiting: &Waiting,
    mut queues: Vec<GpuQueue>,
    prunings: Prunings,
    work: f64,
    stats: &mut SearchStats,
) -> Option<Vec<GpuQueue>> {
    let count = waiting.jobs.len();
    if (count * queues.len()) as f64 > 2.0 * work {
        return None;
    }
    let entries = |job| (0..waiting.gpu_groups).filter_map(move |group| waiting.entry(job, group));
    let shortest = (0..count).map(|job| entries(job).min_by(|a, b| a.order(b)));
    let mut order: Vec<_> = shortest.collect::<Option<_>>()?;
    order.sort_by(|a, b| a.due.total_cmp(&b.due).then(a.order(b)));

    let batch = SMALLEST_BATCH.max((work / 8.0) as usize / count);
    let (mut scratch, last_node) = (Vec::new(), stats.nodes + work as u64);
    for batch in order.chunks(batch) {
        let mut unplaced: Vec<_> = batch.iter().map(|entry| entry.job).collect();
        let pair = |job: usize, index: usize, queue: &GpuQueue| {
            let entry = waiting.entry(job, queue.group)?;
            let place = queue.entries.partition_point(|other| other.order(entry).is_le());
            let (before, after) = queue.entries.split_at(place);
            let (least, late) = bound(queue.opens, before.iter().chain([entry]).chain(after));
            // A queue's penalties never fall when a job joins it.
            let added = Cost { delay: least.delay - queue.cost.delay, ..Cost::default() };
            Some(Reverse(Pair {
                added,
                is_exact: !late,
                job,
                queue: index,
                length: queue.entries.len(),
            }))
        };
        let all = unplaced.iter().flat_map(|&job| {
            queues.iter().enumerate().filter_map(move |(index, queue)| pair(job, index, queue))
        });
        let mut pairs: BinaryHeap<_> = all.collect();

        while !unplaced.is_empty() {
            let Reverse(best) = pairs.pop()?;
            let queue = &mut queues[best.queue];
            if best.length < queue.entries.len() {
                continue;
            }
            let Some(place) = unplaced.iter().position(|&job| job == best.job) else { continue };
            queue.with(None, waiting.entry(best.job, queue.group), &mut scratch);
            if best.is_exact {
                std::mem::swap(&mut queue.entries, &mut scratch);
                queue.cost += best.added;
                unplaced.swap_remove(place);
                pairs.extend(unplaced.iter().filter_map(|&job| pair(job, best.queue, queue)));
            } else {
                let most_nodes = MAX_NODES.min(last_node.saturating_sub(stats.nodes));
                let (cost, _) =
                    BranchAndBound::run(queue.opens, scratch.clone(), prunings, most_nodes, stats);
                pairs.push(Reverse(Pair { added: cost - queue.cost, is_exact: true, ..best }));
            }
        }
    }
    Some(queues)
}
