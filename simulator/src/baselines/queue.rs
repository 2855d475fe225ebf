//! A plain queue: the job at its head starts as soon as it fits, on the fastest type that is free,
//! and nothing overtakes it.

use std::collections::{BTreeMap, VecDeque};

use ebbtide_scheduler::planning::{Configuration, EarliestFinish, Plan, Policy, Snapshot, Task};
use ebbtide_scheduler::{Gpus, Instant, JobId, Span, Watts};
use itertools::Itertools;

use super::Run;

#[derive(Clone, Copy)]
pub(crate) enum Queue {
    FirstCome,
    EarliestDeadline,
    Shortest,
}

impl Queue {
    fn rank(self, task: &Task) -> i64 {
        match self {
            Self::FirstCome => task.submitted.millis(),
            Self::EarliestDeadline => task.deadline.unwrap_or(Instant::NEVER).millis(),
            Self::Shortest => Run::all(task).map(|run| run.length()).min().map_or(0, Span::millis),
        }
    }
}

impl Policy for Queue {
    fn admit(&self, _: &Snapshot, _: JobId) -> Result<Plan, EarliestFinish> {
        Err(EarliestFinish(None))
    }

    fn repair(&self, snapshot: &Snapshot) -> Plan {
        let mut usage = Usage::of(snapshot);
        let mut plan = Plan::default();
        let mut waiting = Vec::new();
        for task in snapshot.tasks.iter().sorted_by_key(|task| !task.rigid) {
            let current = Run::current(task, snapshot.now);
            let cut = current.and_then(|(run, end)| usage.first_lack(run.way, end));
            let Some((run, end)) = current.filter(|_| cut != Some(snapshot.now)) else {
                waiting.push(task);
                continue;
            };
            usage.take(run.way, cut.unwrap_or(end));
            match cut {
                Some(cut) => plan.set_unfinished(task.id, run.stretch(snapshot.now, cut)),
                None => plan.set(task.id, run.stretch(snapshot.now, end)),
            }
        }

        waiting.sort_by_cached_key(|task| (self.rank(task), task.id));
        for task in waiting {
            if let Some(run) = usage.wait_for_room(task) {
                let end = usage.at + run.length();
                usage.take(run.way, end);
                plan.set(task.id, run.stretch(usage.at, end));
            }
        }
        plan
    }

    fn search(&self, snapshot: &Snapshot) -> Plan {
        Plan::clone(&snapshot.plan)
    }
}

/// The capacity of each pool, and the draw above idle, that some jobs take.
#[derive(Clone)]
struct Load {
    gpus: Vec<Gpus>,
    watts: Watts,
}

/// What is taken, at an instant that only moves on. No job starts after it, so from then on room
/// can be lacking only where a limit changes.
struct Usage<'a> {
    snapshot: &'a Snapshot,
    at: Instant,
    load: Load,
    ends: BTreeMap<Instant, Vec<&'a Configuration>>,
    at_changes: VecDeque<(Instant, Load)>,
}

impl<'a> Usage<'a> {
    fn of(snapshot: &'a Snapshot) -> Self {
        let next_change = |&at: &Instant| {
            let limits = &snapshot.restrictions;
            let limits = [limits.gpus.next_change(at), limits.power.next_change(at)];
            let capacities = snapshot.gpu_groups.iter().map(|pool| pool.capacity.next_change(at));
            capacities.chain(limits).flatten().min()
        };
        let load = Load { gpus: vec![Gpus::ZERO; snapshot.gpu_groups.len()], watts: Watts(0.0) };
        let changes = std::iter::successors(next_change(&snapshot.now), next_change);
        let at_changes = changes.map(|at| (at, load.clone())).collect();
        Self { snapshot, at: snapshot.now, load, ends: BTreeMap::new(), at_changes }
    }

    /// Moves on until `task` fits. One that would not fit even an idle cluster blocks nobody.
    fn wait_for_room(&mut self, task: &'a Task) -> Option<Run<'a>> {
        let runs = Run::all(task).sorted_by_key(Run::length).collect_vec();
        let could_fit = |run: &Run| {
            let pool = self.demand(run.way).map(|(pool, _)| &self.snapshot.gpu_groups[pool]);
            pool.is_some_and(|pool| pool.capacity.at(self.at) >= run.way.gpus)
        };
        runs.iter().any(could_fit).then_some(())?;
        self.move_to(self.at.max(task.not_before));
        loop {
            let fits = |run: &&Run| self.first_lack(run.way, self.at + run.length()).is_none();
            if let Some(&fastest) = runs.iter().find(fits) {
                return Some(fastest);
            }
            let next_change = self.at_changes.front().map(|(at, _)| at);
            self.move_to(*self.ends.keys().take(1).chain(next_change).min()?);
        }
    }

    fn move_to(&mut self, at: Instant) {
        self.at = at;
        self.at_changes.retain(|&(change, _)| change > at);
        while let Some(ended) = self.ends.first_entry().filter(|ended| *ended.key() <= at) {
            for way in ended.remove() {
                let Some((pool, watts)) = self.demand(way) else { continue };
                self.load.gpus[pool] -= way.gpus;
                self.load.watts -= watts;
            }
        }
    }

    /// The way's pool, and its draw above idle.
    fn demand(&self, way: &Configuration) -> Option<(usize, Watts)> {
        let gpu_groups = &self.snapshot.gpu_groups;
        let pool = gpu_groups.iter().position(|pool| pool.gpu_type == way.allotment.gpu_type)?;
        Some((pool, way.watts - gpu_groups[pool].idle * way.gpus.as_f64()))
    }

    /// When `way` first does not fit, from now until `end`.
    fn first_lack(&self, way: &Configuration, end: Instant) -> Option<Instant> {
        let Some((pool, watts)) = self.demand(way) else { return Some(self.at) };
        let Snapshot { gpu_groups, restrictions, .. } = self.snapshot;
        let lacks = |&(at, load): &(Instant, &Load)| {
            let idle =
                || gpu_groups.iter().map(|pool| pool.idle * pool.capacity.at(at).as_f64()).sum();
            let all_gpus = || load.gpus.iter().copied().sum::<Gpus>() + way.gpus;
            load.gpus[pool] + way.gpus > gpu_groups[pool].capacity.at(at)
                || restrictions.gpus.at(at).is_some_and(|most| all_gpus() > most)
                || restrictions.power.at(at).is_some_and(|most| load.watts + watts + idle() > most)
        };
        let later = self.at_changes.iter().map(|(at, load)| (*at, load));
        let loads =
            [(self.at, &self.load)].into_iter().chain(later.take_while(|&(at, _)| at < end));
        loads.into_iter().find(lacks).map(|(at, _)| at)
    }

    fn take(&mut self, way: &'a Configuration, end: Instant) {
        let Some((pool, watts)) = self.demand(way) else { return };
        let later = self.at_changes.iter_mut().take_while(|(at, _)| *at < end);
        for load in later.map(|(_, load)| load).chain([&mut self.load]) {
            load.gpus[pool] += way.gpus;
            load.watts += watts;
        }
        self.ends.entry(end).or_default().push(way);
    }
}
