//! Why the plan in force is as it is, worked out when somebody asks.

use std::fmt;

use super::Snapshot;
use super::check::replay;
use crate::{Gpus, Instant, JobId, Steps};

/// Why a job has the size that it has now.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Fastest,
    WaitingForGpus { until: Option<Instant> },
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fastest => "no other size would finish sooner",
            Self::WaitingForGpus { .. } => "the GPUs that it could use are taken",
        })
    }
}

/// Why the snapshot's plan gives `job` what it does now.
pub fn reason(snapshot: &Snapshot, job: JobId) -> Reason {
    match snapshot.plan.allotment_at(job, snapshot.now) {
        Some(_) => Reason::Fastest,
        None => {
            let mut starts = snapshot.plan.stretches(job).iter().map(|stretch| stretch.start);
            Reason::WaitingForGpus { until: starts.find(|&start| start > snapshot.now) }
        }
    }
}

/// The capacity worth using over time.
pub fn budget(snapshot: &Snapshot) -> Steps<Gpus> {
    let mut budget = Steps::default();
    let replays = snapshot.tasks.iter().flat_map(|task| replay(snapshot.now, task, &snapshot.plan));
    for used in replays.flat_map(|replay| replay.uses) {
        budget.update(used.start, used.end, |gpus| gpus + used.way.gpus);
    }
    budget
}
