//! Jobs' stretches on a timeline.

use std::collections::BTreeMap;
use std::fmt;

use super::Allotment;
use crate::{Instant, JobId};

/// A job's time on one set of devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Stretch {
    pub start: Instant,
    pub end: Instant,
    pub allotment: Allotment,
}

/// Why a job has the size that it has now.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Fastest,
    WaitingForGpus,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fastest => "no other size would finish sooner",
            Self::WaitingForGpus => "the GPUs that it could use are taken",
        })
    }
}

/// Each job's stretches, in order. A job's last stretch ends when its work is done; a job that
/// cannot be finished with the capacity in sight may have stretches that do only part of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    jobs: BTreeMap<JobId, Vec<Stretch>>,
}

impl Plan {
    pub fn stretches(&self, job: JobId) -> &[Stretch] {
        self.jobs.get(&job).map_or(&[], Vec::as_slice)
    }

    pub fn set(&mut self, job: JobId, stretches: Vec<Stretch>) {
        self.jobs.insert(job, stretches);
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &[Stretch])> {
        self.jobs.iter().map(|(&job, stretches)| (job, stretches.as_slice()))
    }

    /// What `job` should hold at `when`.
    pub fn allotment_at(&self, job: JobId, when: Instant) -> Option<&Allotment> {
        let holds = |stretch: &&Stretch| (stretch.start..stretch.end).contains(&when);
        self.stretches(job).iter().find(holds).map(|stretch| &stretch.allotment)
    }

    /// When `job` ends, or `None` if the plan does not do all of its work.
    pub fn finish(&self, job: JobId) -> Option<Instant> {
        self.stretches(job).last().map(|stretch| stretch.end)
    }
}
