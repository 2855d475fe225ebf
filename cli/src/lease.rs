//! Leases, as `status`, `nodes` and `events` show them.

use ebbtide_proto::v1::Lease;
use ebbtide_scheduler::Span;
use serde_json::{Value, json};

use crate::output::{Table, given, or_dash};
use crate::time::{self, rfc3339};

pub fn table<'a>(leases: impl IntoIterator<Item = &'a Lease>) -> Table {
    let header = ["SLURM JOB", "POOL", "GPUS", "STATE", "NODES", "START", "BILLED", "REASON"];
    let mut table = Table::new(header).numeric([6]);
    let brief = |at| time::brief(time::from_wire(at));
    for lease in leases {
        let expected = lease.expected_start.map(|at| format!("~{}", brief(at)));
        let is_unlisted = lease.state == "RUNNING" && lease.started_at.is_none();
        let unlisted = is_unlisted.then_some("Slurm has yet to list its start");
        table.row([
            lease.id.to_string(),
            given(&lease.pool).unwrap_or("(successor)").into(),
            or_dash((lease.gpus > 0).then(|| format!("{} {}", lease.gpus, lease.gpu_type))),
            lease.state.clone(),
            or_dash(given(&lease.nodes.join(","))),
            or_dash(lease.started_at.map(brief).or(expected)),
            or_dash(lease.started_at.map(|_| time::rough(Span::from_secs(billed_s(lease))))),
            or_dash(given(&lease.fault).or(given(&lease.reason)).or(unlisted)),
        ]);
    }
    table
}

pub fn json(lease: &Lease) -> Value {
    json!({
        "id": lease.id,
        "pool": given(&lease.pool),
        "state": lease.state,
        "reason": given(&lease.reason),
        "nodes": lease.nodes,
        "gpus": lease.gpus,
        "gpu_type": given(&lease.gpu_type),
        "submitted_at": rfc3339(lease.submitted_at),
        "expected_start": rfc3339(lease.expected_start),
        "started_at": rfc3339(lease.started_at),
        "ends_at": rfc3339(lease.ends_at),
        "billed_s": billed_s(lease),
        "fault": given(&lease.fault),
    })
}

fn billed_s(lease: &Lease) -> i64 {
    lease.billed.unwrap_or_default().seconds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_lease_without_a_start_says_why_its_row_is_empty() {
        let is_explained = |started_at| {
            let lease = Lease { state: "RUNNING".into(), started_at, ..Lease::default() };
            table([&lease]).to_string().contains("yet to list")
        };
        assert_eq!([None, Some(<_>::default())].map(is_explained), [true, false]);
    }
}
