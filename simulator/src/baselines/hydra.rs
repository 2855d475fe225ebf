//! Hydra's min-cost search (IEEE Transactions on Computers, 2023), for jobs of one GPU.
//!
//! Each GPU has a queue. Each round tries every unplaced job on every GPU, and commits the pair
//! whose best-ordered queue costs least.

use ebbtide_scheduler::planning::{EarliestFinish, Plan, Policy, Snapshot, Task, check};
use ebbtide_scheduler::{Instant, JobId, Span};

use super::UnbrokenRun;

/// The prefixes that are tried in ordering one queue. Only long queues of late jobs need more.
const MAX_PREFIXES: u32 = 20_000;

pub(crate) struct Hydra;

impl Policy for Hydra {
    fn admit(&self, _: &Snapshot, _: JobId) -> Result<Plan, EarliestFinish> {
        Err(EarliestFinish(None))
    }

    fn repair(&self, snapshot: &Snapshot) -> Plan {
        match check(snapshot, &snapshot.plan) {
            Ok(()) => Plan::clone(&snapshot.plan),
            Err(_) => rounds(snapshot),
        }
    }

    fn search(&self, snapshot: &Snapshot) -> Plan {
        let all_placed = snapshot.tasks.iter().all(|task| snapshot.plan.finish(task.id).is_some());
        if all_placed { Plan::clone(&snapshot.plan) } else { rounds(snapshot) }
    }
}

/// A waiting job, as one type of GPU would run it.
#[derive(Clone, Copy)]
struct WaitingJob<'a> {
    index: usize,
    task: &'a Task,
    run: UnbrokenRun<'a>,
}

/// Tardiness comes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct QueueCost {
    tardiness: Span,
    completion: Span,
}

/// The first jobs of a queue.
#[derive(Clone, Copy)]
struct Prefix {
    end: Instant,
    cost: QueueCost,
}

impl Prefix {
    fn then(self, item: &WaitingJob) -> Self {
        let end = self.end.max(item.task.not_before) + item.run.length();
        let late = item.task.deadline.map_or(Span::ZERO, |due| (end - due).max(Span::ZERO));
        let completion = self.cost.completion + (end - item.task.submitted);
        Self { end, cost: QueueCost { tardiness: self.cost.tardiness + late, completion } }
    }
}

struct HydraGpu<'a> {
    group: usize,
    free_from: Instant,
    queue: Vec<WaitingJob<'a>>,
    /// The best queue with one more job, and that job.
    best: Option<(Ordering<'a>, usize)>,
}

fn rounds(snapshot: &Snapshot) -> Plan {
    let mut plan = Plan::default();
    let mut gpus = Vec::new();
    // For each GPU group, shortest first.
    let mut unplaced = Vec::new();
    for (index, group) in snapshot.gpu_groups.iter().enumerate() {
        let in_group = |run: &UnbrokenRun| run.configuration.allotment.gpu_type == group.gpu_type;
        let (mut busy_until, mut items) = (Vec::new(), Vec::new());
        for (index, task) in snapshot.tasks.iter().enumerate() {
            match UnbrokenRun::current(task, snapshot.now) {
                Some((run, end)) if in_group(&run) => {
                    plan.set(task.id, run.segment(snapshot.now, end));
                    busy_until.push(end);
                }
                Some(_) => {}
                None => items.extend(UnbrokenRun::all(task).find(in_group).map(|run| WaitingJob {
                    index,
                    task,
                    run,
                })),
            }
        }
        busy_until.resize(group.capacity.at(snapshot.now).as_f64() as usize, snapshot.now);
        let gpu = |free_from| HydraGpu { group: index, free_from, queue: Vec::new(), best: None };
        gpus.extend(busy_until.into_iter().map(gpu));
        items.sort_by_key(|item| item.run.length());
        unplaced.push(items);
    }

    loop {
        for gpu in gpus.iter_mut().filter(|gpu| gpu.best.is_none()) {
            gpu.best = gpu.best_addition(&unplaced[gpu.group], snapshot.now);
        }
        let bests =
            gpus.iter().enumerate().filter_map(|(i, gpu)| Some((gpu.best.as_ref()?.0.cost, i)));
        let Some((_, winner)) = bests.min() else { break };
        let Some((ordering, job)) = gpus[winner].best.take() else { break };
        gpus[winner].queue = ordering.items;
        unplaced.iter_mut().for_each(|items| items.retain(|item| item.index != job));
        gpus.iter_mut().for_each(|gpu| _ = gpu.best.take_if(|(_, wanted)| *wanted == job));
    }

    for gpu in gpus {
        let mut prefix = gpu.empty();
        for item in gpu.queue {
            prefix = prefix.then(&item);
            plan.set(item.task.id, item.run.segment(prefix.end - item.run.length(), prefix.end));
        }
    }
    plan
}

impl<'a> HydraGpu<'a> {
    fn empty(&self) -> Prefix {
        Prefix { end: self.free_from, cost: QueueCost::default() }
    }

    fn best_addition(
        &self,
        candidates: &[WaitingJob<'a>],
        now: Instant,
    ) -> Option<(Ordering<'a>, usize)> {
        let mut best: Option<(Ordering, usize)> = None;
        let mut items = self.queue.clone();
        items.sort_by_key(|item| item.run.length());
        let least_tardiness = self.queue.iter().fold(self.empty(), Prefix::then).cost.tardiness;
        for &candidate in candidates {
            let place = items.partition_point(|item| item.run.length() <= candidate.run.length());
            items.insert(place, candidate);
            let completion = items.iter().fold(self.empty(), Prefix::then).cost.completion;
            // Without the time that it has waited, this also bounds every longer candidate.
            let completion = completion - (now - candidate.task.submitted);
            let bound = QueueCost { tardiness: least_tardiness, completion };
            if best.as_ref().is_some_and(|(best, _)| bound >= best.cost) {
                break;
            }
            let ordering = Ordering::best(self.empty(), &mut items);
            if best.as_ref().is_none_or(|(best, _)| ordering.cost < best.cost) {
                best = Some((ordering, candidate.index));
            }
            items.remove(place);
        }
        best
    }
}

/// The best order of a queue that the branch and bound has found.
struct Ordering<'a> {
    items: Vec<WaitingJob<'a>>,
    cost: QueueCost,
    prefixes: u32,
}

impl<'a> Ordering<'a> {
    /// `items` are shortest first, and are left so.
    fn best(empty: Prefix, items: &mut [WaitingJob<'a>]) -> Self {
        let cost = items.iter().fold(empty, Prefix::then).cost;
        let mut best = Self { items: items.to_vec(), cost, prefixes: 0 };
        best.branch(empty, items, 0);
        best
    }

    /// `prefix` stands for the first `fixed` of the `items`; the rest are shortest first.
    fn branch(&mut self, prefix: Prefix, items: &mut [WaitingJob<'a>], fixed: usize) {
        self.prefixes += 1;
        let completed = items[fixed..].iter().fold(prefix, Prefix::then).cost;
        if completed < self.cost {
            self.cost = completed;
            self.items.copy_from_slice(items);
        }
        // Shortest first gives the least completion time, so this bound is met if it makes no
        // further job late, and it is never below the prefix's own cost.
        let bound = QueueCost { tardiness: prefix.cost.tardiness, ..completed };
        let first_without_deadline =
            (fixed..items.len()).find(|&i| items[i].task.deadline.is_none());
        for next in fixed..items.len() {
            if bound >= self.cost || self.prefixes >= MAX_PREFIXES {
                return;
            } else if items[next].task.deadline.is_some() || Some(next) == first_without_deadline {
                items[fixed..=next].rotate_right(1);
                self.branch(prefix.then(&items[fixed]), items, fixed + 1);
                items[fixed..=next].rotate_left(1);
            }
        }
    }
}
