//! The devices' readings at each start and end of a worker, kept until the manager has them.

use std::collections::VecDeque;
use std::time::SystemTime;

use ebbtide_proto::v1::{Device, NodeReport, Readings, WorkerChange};

/// Without orders no worker starts, so there is one change at most for each that ran.
const MAX_KEPT: usize = 256;

#[derive(Default)]
pub struct Changes {
    running: Vec<u64>,
    unacknowledged: VecDeque<WorkerChange>,
}

impl Changes {
    /// Notes whether other workers run than at the last report, and fills in `report.changes`.
    pub fn complete(&mut self, mut report: NodeReport) -> NodeReport {
        let running = report.workers.iter().filter(|worker| worker.exit.is_none());
        let running: Vec<_> = running.map(|worker| worker.id).collect();
        if running != self.running {
            self.running.clone_from(&running);
            if self.unacknowledged.len() == MAX_KEPT {
                self.unacknowledged.pop_front();
            }
            self.unacknowledged.push_back(WorkerChange {
                sequence: report.sequence,
                at: Some(SystemTime::now().into()),
                running,
                readings: report.devices.iter().map(power).collect(),
            });
        }
        report.changes = self.unacknowledged.iter().cloned().collect();
        report
    }

    pub fn acknowledge(&mut self, last_report: u64) {
        self.unacknowledged.retain(|change| change.sequence > last_report);
    }
}

fn power(device: &Device) -> Readings {
    let readings = device.readings.as_ref();
    Readings {
        watts: readings.and_then(|readings| readings.watts),
        energy_joules: readings.and_then(|readings| readings.energy_joules),
        ..Readings::default()
    }
}
