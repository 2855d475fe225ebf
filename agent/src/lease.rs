//! What only the agent of a lease does: Slurm bills its node for as long as it runs, and the node
//! outlasts a manager that hands over.

use std::time::{Duration, SystemTime};
use std::{fs, io};

use ebbtide_proto::StateDir;
use ebbtide_proto::v1::{Farewell, NodeReport};
use prost::Message;
use tokio::time::Instant;

use crate::link::Outage;

/// How long an agent without work waits for a manager that it has never reached, though one runs.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a crashed manager to be replaced.
const ABSENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for a successor to get a node without GPUs.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Lease {
    started_at: SystemTime,
    /// Since when it has had neither a manager nor a worker.
    abandoned_since: Option<Instant>,
    has_had_orders: bool,
    saw_handover: bool,
}

impl Lease {
    pub fn begin() -> Self {
        Self {
            started_at: SystemTime::now(),
            abandoned_since: None,
            has_had_orders: false,
            saw_handover: false,
        }
    }

    pub fn note_orders(&mut self) {
        self.has_had_orders = true;
    }

    /// Why the lease should end, if its node has only cost money for too long.
    pub fn reason_to_give_up(&mut self, is_abandoned: bool, outage: &Outage) -> Option<String> {
        // The successor that has ended it needs a moment to answer.
        let is_handover = matches!(outage, Outage::Handover { .. });
        if std::mem::replace(&mut self.saw_handover, is_handover) && !is_handover {
            self.abandoned_since = None;
        }
        self.abandoned_since =
            self.abandoned_since.or(Some(Instant::now())).filter(|_| is_abandoned);
        let (timeout, cause) = match outage {
            Outage::Handover { .. } => (HANDOVER_TIMEOUT, "no successor has taken over"),
            Outage::NoManager => (ABSENCE_TIMEOUT, "no manager is running"),
            Outage::Unreachable(cause) if self.has_had_orders => (ABSENCE_TIMEOUT, &**cause),
            Outage::Unreachable(cause) => (FIRST_CONTACT_TIMEOUT, &**cause),
            Outage::None => (ABSENCE_TIMEOUT, "the manager sends no orders"),
        };
        (self.abandoned_since?.elapsed() >= timeout).then(|| cause.into())
    }

    pub fn write_final_report(
        &self,
        dir: &StateDir,
        report: NodeReport,
        fault: &str,
    ) -> io::Result<()> {
        let file = dir.farewells().join(format!("{}.pb", report.incarnation));
        let last = Farewell {
            report: Some(report),
            fault: fault.into(),
            started_at: Some(self.started_at.into()),
            ended_at: Some(SystemTime::now().into()),
        };
        // Not the folders above it: a node that lacks them does not share the state folder.
        fs::create_dir(dir.farewells()).ok();
        let draft = file.with_added_extension("new");
        fs::write(&draft, last.encode_to_vec())?;
        fs::rename(draft, file)
    }
}
