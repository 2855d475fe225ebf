//! Jobs' segments on a timeline.

use std::collections::BTreeMap;

use super::search::WarmStart;
use super::{Allotment, SearchStats};
use crate::{Instant, JobId};

/// A job's time on one set of devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub start: Instant,
    pub end: Instant,
    pub allotment: Allotment,
}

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
    finishes: bool,
}

impl Plan {
    /// From each job's segments, and whether they do all of its work.
    pub(super) fn from_jobs(
        jobs: impl Iterator<Item = (JobId, Vec<Segment>, bool)>,
        warm_start: WarmStart,
    ) -> Self {
        let entries =
            jobs.map(|(job, segments, finishes)| (job, PlannedJob { segments, finishes }));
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
        self.jobs.insert(job, PlannedJob { segments, finishes: true });
    }

    /// Gives `job` segments that leave some of its work undone.
    pub fn set_unfinished(&mut self, job: JobId, segments: Vec<Segment>) {
        self.jobs.insert(job, PlannedJob { segments, finishes: false });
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
