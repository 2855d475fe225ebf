//! What the state machine asks of a scheduler.

use super::{Plan, Reason, Settings, Snapshot, reason};
use crate::{Instant, JobId};

/// The soonest finish that could be promised instead; `None` if no capacity is in sight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EarliestFinish(pub Option<Instant>);

/// Pure functions of a snapshot. The manager uses the cost search; the simulator adds baselines.
pub trait Policy: Send + Sync {
    /// Returns a plan that meets `job`'s deadline and every promise that the plan in force keeps.
    /// `job` is among the snapshot's tasks, marked as promised.
    fn admit(&self, snapshot: &Snapshot, job: JobId) -> Result<Plan, EarliestFinish>;

    /// The same for several jobs, in the order of their ids: all of them or none.
    fn admit_all(&self, _: &Snapshot, _: &[JobId]) -> Option<Plan> {
        None
    }

    /// Makes the plan in force valid for the snapshot, cheaply: this runs on the event loop.
    fn repair(&self, snapshot: &Snapshot) -> Plan;

    /// Why the snapshot's plan gives `job` what it does now.
    fn explain(&self, snapshot: &Snapshot, job: JobId) -> Reason {
        reason(snapshot, &Settings::default(), job)
    }

    /// The full search, which runs off the event loop. The snapshot's plan is valid.
    fn search(&self, snapshot: &Snapshot) -> Plan;
}
