//! Runs the manager's placement on a table of nodes and a table of requests. No request leaves.

mod files;
mod summary;
#[cfg(test)]
mod tests;

use std::io;
use std::num::NonZeroUsize;

use ebbtide_report::as_text;
use ebbtide_scheduler::Gpus;
use ebbtide_scheduler::placement::{Host, Misfit, Placer, Request, Slot, imbalance};
use itertools::Itertools;

pub use files::PlacementInputError;
pub use summary::{Allocated, PlacementSummary, TurnedAway};

/// Nodes and requests, each with its name.
#[derive(Debug)]
pub struct PlacementInput {
    node_names: Vec<String>,
    hosts: Vec<Host>,
    request_names: Vec<String>,
    requests: Vec<Request>,
    pub warnings: Vec<String>,
}

/// What became of a workload.
pub struct Placement<'a> {
    input: &'a PlacementInput,
    hosts: Vec<Host>,
    answers: Vec<Result<Vec<Slot>, Misfit>>,
    imbalance: f64,
    imbalance_at_half: Option<f64>,
}

impl PlacementInput {
    /// Offers the requests in their order, `batch` at a time.
    pub fn place(&self, mut placer: Placer, batch: NonZeroUsize) -> Placement<'_> {
        let weights = placer.weights();
        let (mut hosts, mut answers) = (self.hosts.clone(), Vec::new());
        let (capacity, mut asked) = (self.gpus(), Gpus::ZERO);
        let mut imbalance_at_half = None;
        for requests in self.requests.chunks(batch.get()) {
            for (request, answer) in requests.iter().zip(placer.place(&hosts, requests)) {
                request.book(&mut hosts, answer.as_deref().unwrap_or_default());
                asked += request.gpus(&hosts);
                answers.push(answer);
            }
            if imbalance_at_half.is_none() && asked * 2 >= capacity {
                imbalance_at_half = Some(imbalance(&hosts, weights));
            }
        }
        let imbalance = imbalance(&hosts, weights);
        Placement { input: self, hosts, answers, imbalance, imbalance_at_half }
    }

    fn gpus(&self) -> Gpus {
        self.hosts.iter().map(Host::gpus).sum()
    }
}

impl Placement<'_> {
    /// Writes `request, node, devices` for each request that was placed.
    pub fn write_csv(&self, out: impl io::Write) -> io::Result<()> {
        let PlacementInput { request_names, node_names, .. } = self.input;
        let mut csv = csv::Writer::from_writer(out);
        csv.write_record(["request", "node", "devices"])?;
        for (name, answer) in request_names.iter().zip(&self.answers) {
            if let Ok(slots @ [first, ..]) = answer.as_deref() {
                let devices = slots.iter().filter_map(|slot| slot.device).sorted().join(";");
                csv.write_record([&*as_text(name), &as_text(&node_names[first.host]), &devices])?;
            }
        }
        csv.flush()
    }
}
