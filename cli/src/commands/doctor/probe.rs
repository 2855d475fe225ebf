//! Looking at the manager, the state folder and the clock from each node of an allocation.

use std::env;
use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::StateDir;
use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::{Allocation, SlurmJobId};
use serde::{Deserialize, Serialize};

use super::{Check, Finding};
use crate::commands::Global;
use crate::{client, output, time};

const CLOCK_TOLERANCE: Span = Span::from_secs(2);

#[derive(Deserialize, Serialize)]
pub(super) struct Sighting {
    node: String,
    clock: Instant,
    sees_state_folder: bool,
    /// Why the manager cannot be reached.
    obstacle: Option<String>,
}

impl Sighting {
    /// A site's prolog may print lines of its own.
    pub fn all_in(output: &str) -> Vec<Self> {
        output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// What keeps the node from the manager, and the remedy.
    pub fn flaw(&self) -> Option<(String, &'static str)> {
        let (node, obstacle) = (&self.node, self.obstacle.as_ref()?);
        Some(if self.sees_state_folder {
            (
                format!("on {node}, {obstacle}"),
                "in the configuration's [network] table, choose an interface and ports that the \
                 nodes can reach",
            )
        } else {
            let found = format!("{node} does not see the state folder");
            (found, "choose a shared one with --dir or EBBTIDE_DIR")
        })
    }
}

/// `ebbtide doctor-probe`, which runs on a node.
pub fn run(global: &Global) -> anyhow::Result<ExitCode> {
    let sighting = Sighting {
        node: ebbtide_slurm::node_name().unwrap_or_default(),
        clock: time::now(),
        sees_state_folder: global.state_dir()?.certificate().exists(),
        obstacle: client::block_on(global.control()).err().map(|error| error.to_string()),
    };
    output::print(serde_json::to_string(&sighting)?)?;
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn allocation(id: SlurmJobId, dir: &StateDir) -> anyhow::Result<Vec<Finding>> {
    let began = time::now();
    let program = env::current_exe()?;
    let (program, dir) =
        program.to_str().zip(dir.path().to_str()).context("a path is not UTF-8")?;
    let argv = [program, "doctor-probe", "--dir", dir];
    let sightings = Sighting::all_in(&Allocation::query(id).await?.run_everywhere(&argv).await?);
    anyhow::ensure!(!sightings.is_empty(), "no node answered");
    Ok(judge(&sightings, began, time::now()))
}

/// Each clock was read at some time between `began` and `ended`.
fn judge(sightings: &[Sighting], began: Instant, ended: Instant) -> Vec<Finding> {
    let (network, clocks) = (Check("Network"), Check("Clocks"));
    let nodes = output::count(sightings.len(), "node");
    let flaws = sightings.iter().filter_map(Sighting::flaw);
    let unreachable = flaws.map(|(found, remedy)| network.fault(found, remedy));
    let skewed = sightings.iter().filter_map(|Sighting { node, clock, .. }| {
        let skew = (began - *clock).max(*clock - ended);
        (skew > CLOCK_TOLERANCE).then(|| {
            let found = format!("{node} is at least {} off this machine", time::rough(skew));
            clocks.fault(
                found,
                "restrictions and time limits go by the clock: ask the site to fix NTP",
            )
        })
    });
    let or_else =
        |faults: Vec<Finding>, sound| if faults.is_empty() { vec![sound] } else { faults };
    let precision = time::rough(ended - began + CLOCK_TOLERANCE);
    let mut findings =
        or_else(unreachable.collect(), network.ok(format!("the manager answers on {nodes}")));
    findings.extend(or_else(
        skewed.collect(),
        clocks.ok(format!("within {precision} of this machine on {nodes}")),
    ));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blind_node_and_a_wrong_clock_are_each_named() {
        let sighting = |node: &str, seconds, sees_state_folder: bool| Sighting {
            node: node.into(),
            clock: Instant::from_secs(seconds),
            sees_state_folder,
            obstacle: (!sees_state_folder).then(|| "no manager".into()),
        };
        let sightings =
            [sighting("n1", 101, true), sighting("n2", 104, false), sighting("n3", 40, true)];
        let findings = judge(&sightings, Instant::from_secs(100), Instant::from_secs(103));
        let found: Vec<_> = findings.iter().map(|finding| finding.found.as_str()).collect();
        assert_eq!(
            found,
            ["n2 does not see the state folder", "n3 is at least 1m off this machine"]
        );
    }
}
