//! Jobs' stretches on a timeline.

use std::collections::BTreeMap;

use super::search::Memory;
use super::{Allotment, Tally};
use crate::{Instant, JobId};

/// A job's time on one set of devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub start: Instant,
    pub end: Instant,
    pub allotment: Allotment,
}

/// Each job's stretches, in order. A job's last stretch ends when its work is done; a job that
/// cannot be finished with the capacity in sight may have stretches that do only part of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    jobs: BTreeMap<JobId, Entry>,
    memory: Memory,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    stretches: Vec<Segment>,
    finishes: bool,
}

impl Plan {
    /// From each job's stretches, and whether they do all of its work.
    pub(super) fn from_jobs(
        jobs: impl Iterator<Item = (JobId, Vec<Segment>, bool)>,
        memory: Memory,
    ) -> Self {
        let entries = jobs.map(|(job, stretches, finishes)| (job, Entry { stretches, finishes }));
        Self { jobs: entries.collect(), memory }
    }

    pub(super) fn is_unfinished(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|entry| !entry.finishes)
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(super) fn remembering(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    /// What the branch and bound did in the last search that this plan comes from.
    pub fn tally(&self) -> Tally {
        self.memory.tally
    }

    pub fn stretches(&self, job: JobId) -> &[Segment] {
        self.jobs.get(&job).map_or(&[], |entry| &entry.stretches)
    }

    /// Gives `job` stretches that do all of its work.
    pub fn set(&mut self, job: JobId, stretches: Vec<Segment>) {
        self.jobs.insert(job, Entry { stretches, finishes: true });
    }

    /// Gives `job` stretches that leave some of its work undone.
    pub fn set_unfinished(&mut self, job: JobId, stretches: Vec<Segment>) {
        self.jobs.insert(job, Entry { stretches, finishes: false });
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &[Segment])> {
        self.jobs.iter().map(|(&job, entry)| (job, entry.stretches.as_slice()))
    }

    /// What `job` should hold at `when`.
    pub fn allotment_at(&self, job: JobId, when: Instant) -> Option<&Allotment> {
        let holds = |stretch: &&Segment| (stretch.start..stretch.end).contains(&when);
        self.stretches(job).iter().find(holds).map(|stretch| &stretch.allotment)
    }

    /// When `job` ends, or `None` if the plan does not do all of its work.
    pub fn finish(&self, job: JobId) -> Option<Instant> {
        let entry = self.jobs.get(&job).filter(|entry| entry.finishes)?;
        entry.stretches.last().map(|stretch| stretch.end)
    }
}
