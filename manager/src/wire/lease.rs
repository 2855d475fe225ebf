//! A lease, as people see it.

use ebbtide_proto::v1;
use ebbtide_scheduler::Instant;

use super::{duration, timestamp};
use crate::leases::Lease;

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
