//! A snapshot, prepared for searching.

use std::cell::Cell;
use std::cmp::Reverse;

use itertools::Itertools;

use super::cost::Duty;
use super::job::Job;
use super::tariff::Tariff;
use super::timeline::{Reach, Timeline};
use super::work::{Leg, length_of};
use crate::planning::{Settings, Snapshot};
use crate::{Gpus, Instant, Span};

/// How much more each level of priority weighs than the next lower one that is present.
const PRIORITY_STEP: f64 = 1e3;
/// Beyond this, sums of floats would lose sight of the lowest level.
const PRIORITY_RANGE: f64 = 1e9;

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub settings: &'a Settings,
    pub now: Instant,
    /// In the order of the snapshot's tasks.
    pub jobs: Vec<Job<'a>>,
    /// What the running rigid jobs leave.
    pub room: Timeline,
    pub tariff: Option<Tariff>,
    /// The last change of capacity or limits that is known.
    pub sight: Instant,
    /// Later than any job that can be finished need end, even if all of them go before it.
    pub beyond: Instant,
    /// Whether a restriction is in force now.
    pub restricted: bool,
    /// The GPUs of all gpu_groups at their largest.
    pub gpus: f64,
    /// Work done so far, in units of a few nanoseconds. It bounds searches in place of a clock.
    spent: Cell<u64>,
}

impl<'a> Problem<'a> {
    pub fn new(snapshot: &'a Snapshot, settings: &'a Settings) -> Self {
        let now = snapshot.now;
        let peaks: Vec<Gpus> = (snapshot.gpu_groups.iter())
            .map(|pool| pool.capacity.pieces(now, Instant::NEVER).map(|piece| piece.2).max())
            .map(Option::unwrap_or_default)
            .collect();
        let levels = snapshot.tasks.iter().map(|task| task.priority).dedup();
        let levels: Vec<_> = levels.sorted_unstable().dedup().collect();
        let step = PRIORITY_STEP.min(PRIORITY_RANGE.powf(1.0 / levels.len() as f64));
        let jobs = snapshot.tasks.iter().map(|task| {
            let level = levels.partition_point(|&level| level < task.priority);
            Job::new(task, snapshot, settings, &peaks, step.powi(level as i32))
        });
        let mut jobs: Vec<_> = jobs.collect();

        let mut room = Timeline::of(snapshot);
        let sight = room.span(room.segment_count() - 1).start;
        pin_rigid_jobs(&mut jobs, &mut room);
        let limits = &snapshot.restrictions;
        Self {
            snapshot,
            settings,
            now,
            tariff: Tariff::new(snapshot, &jobs, &room),
            beyond: after_all(&jobs, sight),
            jobs,
            room,
            sight,
            restricted: limits.gpus.at(now).is_some() || limits.power.at(now).is_some(),
            gpus: peaks.into_iter().sum::<Gpus>().as_f64().max(1.0),
            spent: Cell::new(0),
        }
    }

    /// The jobs that the search has something to decide about.
    pub fn open_jobs(&self) -> impl Iterator<Item = usize> {
        self.jobs.iter().positions(Job::is_open)
    }

    /// Puts first the jobs that must be served first: by kind of duty, then the earliest due.
    pub fn sort_by_urgency(&self, jobs: &mut [usize]) {
        jobs.sort_by_key(|&index| {
            let job = &self.jobs[index];
            let (kind, priority) = match job.duty {
                Duty::Promise => (0, 0),
                Duty::AtOnce(_) => (1, job.task.priority),
                Duty::Deadline(_) => (2, job.task.priority),
                Duty::Slowdown | Duty::None => (3, job.task.priority),
            };
            let length = (job.fastest_s / job.weight).to_bits();
            (kind, Reverse(priority), job.due, job.task.deadline, length)
        });
    }

    /// Puts first the jobs with the least remaining time for their weight.
    pub fn sort_shortest_first(&self, jobs: &mut [usize]) {
        let length = |index: usize| self.jobs[index].fastest_s / self.jobs[index].weight;
        jobs.sort_by(|&a, &b| length(a).total_cmp(&length(b)));
    }

    pub fn spend(&self, work: usize) {
        self.spent.set(self.spent.get() + work as u64);
    }

    pub fn spent(&self) -> u64 {
        self.spent.get()
    }

    /// Allows `work` more, scaled by the configured effort.
    pub fn allow(&self, work: f64) -> Allowance<'_> {
        self.allow_exactly(work * self.settings.effort)
    }

    /// Allows `work` more for something that has to be done whatever the effort.
    pub fn allow_exactly(&self, work: f64) -> Allowance<'_> {
        Allowance { spent: &self.spent, until: self.spent.get().saturating_add(work as u64) }
    }
}

/// A bound on the work of one part of a search.
#[derive(Clone, Copy)]
pub struct Allowance<'a> {
    spent: &'a Cell<u64>,
    until: u64,
}

impl Allowance<'_> {
    pub fn is_spent(self) -> bool {
        self.left() == 0
    }

    pub fn left(self) -> u64 {
        self.until.saturating_sub(self.spent.get())
    }
}

fn after_all(jobs: &[Job], sight: Instant) -> Instant {
    let dues = jobs.iter().map(|job| job.due).filter(|&due| due < Instant::NEVER);
    let start = jobs.iter().map(|job| job.release).chain(dues).fold(sight, Instant::max);
    let stages = jobs.iter().flat_map(|job| &job.work.stages);
    let slowest = stages.filter_map(|stage| {
        stage.paces.iter().map(|pace| pace.restart + length_of(stage.steps, pace)).max()
    });
    slowest.fold(start, |end, length| end + length)
}

/// Lets each running rigid job go on. Where they alone are too many, the job that matters least
/// and has run the shortest is stopped first.
fn pin_rigid_jobs(jobs: &mut [Job], room: &mut Timeline) {
    let mut held: Vec<_> = (jobs.iter_mut())
        .filter(|job| job.task.rigid)
        .filter_map(|job| {
            let (mut cursor, (shape, _)) = (job.origin, job.origin.held?);
            let leg = Leg { start: cursor.at, end: Instant::NEVER, shape };
            let end = job.work.run(&mut cursor, leg, |_, _| ());
            Some((job, Leg { end, ..leg }))
        })
        .collect();
    room.book_all(held.iter().map(|(job, leg)| (leg.time(), job.work.need(leg.shape))));

    held.sort_by_key(|(job, _)| {
        (job.task.promised, job.task.priority, Reverse(job.origin.held.map(|held| held.1)))
    });
    while let Some(overbooked) = room.overbooked(Reach::Limits) {
        let at = overbooked.start;
        let moment = at..at + Span::from_millis(1);
        let mut stopped = Vec::new();
        for (job, leg) in held.iter_mut().filter(|(_, leg)| leg.end > at) {
            let need = job.work.need(leg.shape);
            if room.overbooked_at(&moment, need, Reach::Limits).is_some() {
                room.release(&(at..leg.end), need);
                stopped.push((leg, need));
            }
        }
        // A wide job that had to stop may have made room for narrow ones that went before it.
        for (leg, need) in stopped.into_iter().rev() {
            if room.blocked_at(&moment, need, Reach::Limits).is_none() {
                room.book(&(at..leg.end), need);
            } else {
                leg.end = at;
            }
        }
    }
    for (job, leg) in held {
        job.pin(leg.shape, leg.end);
    }
}
