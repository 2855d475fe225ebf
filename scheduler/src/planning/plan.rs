//! Jobs' segments on a timeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::search::WarmStart;
use super::{Allotment, SearchStats};
use crate::{Instant, JobId, NodeName};

/// A job's time on one set of devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub start: Instant,
    pub end: Instant,
    pub allotment: Allotment,
}

/// One segment of the plan that keeps a promise.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub segment: Segment,
    pub slots: Option<Slots>,
}

/// Where one rank runs. The device is an index into its node's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeSlot {
    pub node: NodeName,
    pub device: Option<usize>,
}

/// One for each rank of a segment, in order.
pub type Slots = Arc<[NodeSlot]>;

/// Each job's segments, in order. A job's last segment ends when its work is done; a job that
/// cannot be finished with the capacity in sight may have segments that do only part of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    jobs: BTreeMap<JobId, PlannedJob>,
    warm_start: WarmStart,
}

#[derive(Clone, Debug, PartialEq)]
struct PlannedJob {
    segments: Vec<Segment>,
    /// For each segment, or empty in a plan that only counts GPUs.
    slots: Vec<Option<Slots>>,
    finishes: bool,
}

impl Plan {
    /// From each job's segments, and whether they do all of its work.
    pub(super) fn from_jobs(
        jobs: impl Iterator<Item = (JobId, Vec<Segment>, bool)>,
        warm_start: WarmStart,
    ) -> Self {
        let entries = jobs.map(|(job, segments, finishes)| {
            (job, PlannedJob { segments, slots: Vec::new(), finishes })
        });
        Self { jobs: entries.collect(), warm_start }
    }

    pub(super) fn is_unfinished(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|entry| !entry.finishes)
    }

    pub(super) fn warm_start(&self) -> &WarmStart {
        &self.warm_start
    }

    pub(super) fn with_warm_start(self, warm_start: WarmStart) -> Self {
        Self { warm_start, ..self }
    }

    /// What the branch and bound did in the last search that this plan comes from.
    pub fn stats(&self) -> SearchStats {
        self.warm_start.stats
    }

    pub fn segments(&self, job: JobId) -> &[Segment] {
        self.jobs.get(&job).map_or(&[], |entry| &entry.segments)
    }

    /// Gives `job` segments that do all of its work.
    pub fn set(&mut self, job: JobId, segments: Vec<Segment>) {
        self.jobs.insert(job, PlannedJob { segments, slots: Vec::new(), finishes: true });
    }

    /// What a new manager needs to restore the job's part of this plan.
    pub fn reservations(&self, job: JobId) -> Vec<Reservation> {
        let all = self.segments(job).iter().cloned().zip(self.slots(job));
        all.map(|(segment, slots)| Reservation { segment, slots: slots.cloned() }).collect()
    }

    /// Whether those would still be `kept`. How far the running segment has come, and when exactly
    /// the last one ends, follow from the job's progress.
    pub fn has_reservations(&self, job: JobId, kept: &[Reservation], now: Instant) -> bool {
        let segments = self.segments(job);
        let is_kept = |(index, (new, old)): (usize, (&Segment, &Reservation))| {
            new.allotment == old.segment.allotment
                && new.start.max(now) == old.segment.start.max(now)
                && (new.end == old.segment.end || index + 1 == kept.len())
        };
        segments.len() == kept.len()
            && self.slots(job).eq(kept.iter().map(|it| it.slots.as_ref()))
            && segments.iter().zip(kept).enumerate().all(is_kept)
    }

    pub fn restore(&mut self, job: JobId, kept: &[Reservation]) {
        self.set(job, kept.iter().map(|it| it.segment.clone()).collect());
        if kept.iter().any(|it| it.slots.is_some()) {
            self.set_slots(job, kept.iter().map(|it| it.slots.clone()).collect());
        }
    }

    pub(super) fn set_slots(&mut self, job: JobId, slots: Vec<Option<Slots>>) {
        self.jobs.entry(job).and_modify(|entry| entry.slots = slots);
    }

    /// One for each of the job's segments.
    pub fn slots(&self, job: JobId) -> impl Iterator<Item = Option<&Slots>> {
        let entry = self.jobs.get(&job).into_iter();
        entry.flat_map(|it| (0..it.segments.len()).map(|index| it.slots.get(index)?.as_ref()))
    }

    /// The job's segment at `when`, if it has slots.
    pub fn slots_at(&self, job: JobId, when: Instant) -> Option<(&Segment, &Slots)> {
        let mut all = self.segments(job).iter().zip(self.slots(job));
        let (segment, slots) = all.find(|(it, _)| (it.start..it.end).contains(&when))?;
        Some((segment, slots?))
    }

    /// Whether the job needs slots, and the held nodes had none for some segment.
    pub fn lacks_slots(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|entry| entry.slots.contains(&None))
    }

    /// Gives `job` segments that leave some of its work undone.
    pub fn set_unfinished(&mut self, job: JobId, segments: Vec<Segment>) {
        self.jobs.insert(job, PlannedJob { segments, slots: Vec::new(), finishes: false });
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &[Segment])> {
        self.jobs.iter().map(|(&job, entry)| (job, entry.segments.as_slice()))
    }

    /// What `job` should hold at `when`.
    pub fn allotment_at(&self, job: JobId, when: Instant) -> Option<&Allotment> {
        let holds = |segment: &&Segment| (segment.start..segment.end).contains(&when);
        self.segments(job).iter().find(holds).map(|segment| &segment.allotment)
    }

    /// The first instant, from `now` on, at which `job` holds anything.
    pub fn next_start(&self, job: JobId, now: Instant) -> Option<Instant> {
        let next = self.segments(job).iter().find(|segment| segment.end > now)?;
        Some(next.start.max(now))
    }

    /// When `job` ends, or `None` if the plan does not do all of its work.
    pub fn finish(&self, job: JobId) -> Option<Instant> {
        let entry = self.jobs.get(&job).filter(|entry| entry.finishes)?;
        entry.segments.last().map(|segment| segment.end)
    }
}
