//! The best order of the jobs that wait for one set of devices.

use std::cmp::Ordering;

use crate::planning::search::cost::{Cost, DeadlineClass};
use crate::planning::{Prunings, SearchStats};

/// A job in a queue. Times are milliseconds from now, which floats hold exactly.
#[derive(Clone, Copy, Debug)]
pub struct QueuedJob {
    pub job: usize,
    pub length: f64,
    pub weight: f64,
    pub deadline_class: DeadlineClass,
    /// Infinite without a deadline.
    pub due: f64,
    pub slack: f64,
}

impl QueuedJob {
    /// Shortest first, for its weight: the best order as long as no job is late.
    pub fn order(&self, other: &Self) -> Ordering {
        (self.length * other.weight).total_cmp(&(other.length * self.weight))
    }

    fn completion(&self, end: f64) -> f64 {
        self.weight * end
    }

    fn penalty(&self, end: f64) -> Cost {
        let broken =
            f64::from(self.deadline_class == DeadlineClass::Promise && end > self.due + self.slack);
        Cost { broken, ..self.deadline_class.overdue((end - self.due).max(0.0), self.weight) }
    }

    fn cost(&self, end: f64) -> Cost {
        self.penalty(end) + completions(self.completion(end))
    }

    /// Whether putting this before `other` can never cost more than the reverse.
    fn dominates(&self, other: &Self) -> bool {
        other.due.is_infinite()
            && self.due.is_infinite()
            && self.length <= other.length
            && self.weight >= other.weight
    }
}

fn completions(delay: f64) -> Cost {
    Cost { delay, ..Cost::default() }
}

/// The cost of `entries` in the order given, from `start` on.
pub fn cost_in_order(start: f64, entries: &[QueuedJob]) -> Cost {
    let mut end = start;
    let costs = entries.iter().map(|entry| {
        end += entry.length;
        entry.cost(end)
    });
    costs.sum()
}

/// The cost of `entries` in the order given without any penalty, and whether there is one. For
/// entries in shortest-first order, no order costs less.
pub fn bound<'a>(start: f64, entries: impl IntoIterator<Item = &'a QueuedJob>) -> (Cost, bool) {
    let (mut end, mut delay, mut late) = (start, 0.0, false);
    for entry in entries {
        end += entry.length;
        delay += entry.completion(end);
        late |= end > entry.due;
    }
    (completions(delay), late)
}

/// Reorders entries from shortest-first order by Smith's rule: last goes the longest job that is
/// on time there. With equal weights that is the best order in which no job is late, if there is
/// one. Returns the cost.
pub fn order_backwards(start: f64, entries: &mut [QueuedJob]) -> Cost {
    let mut end = start + entries.iter().map(|entry| entry.length).sum::<f64>();
    let (mut penalty, mut delay) = (Cost::default(), 0.0);
    for last in (0..entries.len()).rev() {
        let open = &mut entries[..=last];
        let chosen = open.iter().rposition(|entry| entry.due >= end).unwrap_or_else(|| {
            let penalties = open.iter().map(|entry| entry.penalty(end)).enumerate().rev();
            let (least, cost) = penalties.min_by(|a, b| a.1.order(&b.1)).unwrap_or_default();
            penalty += cost;
            least
        });
        if chosen < last {
            open[chosen..].rotate_left(1);
        }
        delay += open[last].completion(end);
        end -= open[last].length;
    }
    penalty + completions(delay)
}

/// Branch and bound over prefixes, each completed shortest first.
pub struct BranchAndBound<'a> {
    prunings: Prunings,
    stats: &'a mut SearchStats,
    nodes_left: u64,
    /// The prefix, then the rest shortest first.
    entries: Vec<QueuedJob>,
    best: (Cost, Vec<QueuedJob>),
}

impl<'a> BranchAndBound<'a> {
    /// The best order of `entries`, which are shortest first. It is exact if `most_nodes` suffice.
    pub fn run(
        start: f64,
        entries: Vec<QueuedJob>,
        prunings: Prunings,
        most_nodes: u64,
        stats: &'a mut SearchStats,
    ) -> (Cost, Vec<QueuedJob>) {
        let mut first = entries.clone();
        let best = (order_backwards(start, &mut first), first);
        let mut search = Self { prunings, stats, nodes_left: most_nodes, entries, best };
        search.visit(0, start, Cost::default());
        search.best
    }

    fn visit(&mut self, depth: usize, now: f64, prefix: Cost) {
        if self.nodes_left == 0 {
            return;
        }
        self.nodes_left -= 1;
        self.stats.nodes += 1;
        if self.prunings.constraint && prefix >= self.best.0 {
            self.stats.constraint += 1;
            return;
        }
        let (unpenalised, late) = bound(now, &self.entries[depth..]);
        let is_optimum = self.prunings.predict_optimum && !late;
        if !is_optimum && self.prunings.lower_bound && prefix + unpenalised >= self.best.0 {
            self.stats.lower_bound += 1;
            return;
        }
        let completed = prefix + cost_in_order(now, &self.entries[depth..]);
        if completed < self.best.0 {
            self.best = (completed, self.entries.clone());
        }
        if is_optimum {
            self.stats.predict_optimum += 1;
            return;
        }
        for next in depth..self.entries.len() {
            let entry = self.entries[next];
            if self.prunings.relative_position
                && self.entries[depth..next].iter().any(|earlier| earlier.dominates(&entry))
            {
                self.stats.relative_position += 1;
                continue;
            }
            self.entries[depth..=next].rotate_right(1);
            let end = now + entry.length;
            self.visit(depth + 1, end, prefix + entry.cost(end));
            self.entries[depth..=next].rotate_left(1);
        }
    }
}
