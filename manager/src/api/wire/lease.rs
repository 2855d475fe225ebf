//! A lease, as people see it.

use ebbtide_proto::v1;
use ebbtide_scheduler::Instant;

use super::{duration, timestamp};
use crate::engine::State;
use crate::model::Lease;

/// Of the leases that have ended, this many are shown.
const SHOWN_ENDED: usize = 10;

/// The last few that have ended, and those that have not.
pub fn leases(state: &State) -> Vec<v1::Lease> {
    let (ended, live): (Vec<_>, Vec<_>) =
        state.leases.tracker().leases.values().partition(|it| it.has_ended());
    let ended = &ended[ended.len().saturating_sub(SHOWN_ENDED)..];
    ended.iter().chain(&live).map(|it| lease(it, state.core.now)).collect()
}

pub fn lease(lease: &Lease, now: Instant) -> v1::Lease {
    let state = if lease.state.is_empty() { "PENDING" } else { &lease.state };
    // Its agent is often heard from before Slurm's next listing.
    let is_pending = state == "PENDING" && !lease.has_attached;
    v1::Lease {
        id: lease.id,
        pool: Some(lease.pool.clone()).filter(|_| !lease.is_successor()).unwrap_or_default(),
        state: if state == "PENDING" && !is_pending { "RUNNING" } else { state }.into(),
        reason: lease.reason.clone().filter(|_| is_pending).unwrap_or_default(),
        nodes: lease.node_names.clone(),
        gpu_type: lease.gpu_type.clone(),
        gpus: lease.total_gpus(),
        submitted_at: timestamp(lease.asked_at),
        expected_start: lease.expected_start().and_then(timestamp),
        started_at: lease.started().and_then(timestamp),
        ends_at: lease.started().and(lease.end).and_then(timestamp),
        billed: duration(lease.billed(now)),
        fault: lease.fault.clone().or_else(|| lease.blockage()).unwrap_or_default(),
        has_ended: lease.has_ended(),
    }
}
