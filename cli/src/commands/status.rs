//! `ebbtide status`

use std::process::ExitCode;

use ebbtide_proto::v1::{GetStatusRequest, SignalStatus, Status};
use ebbtide_scheduler::Watts;
use itertools::Itertools;
use serde_json::{Value, json};

use super::Global;
use crate::output::{self, Facts, Number};
use crate::time::{self, rfc3339};
use crate::{client, lease};

/// Show what the cluster is doing now, and what needs attention
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide status")]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let status = client::block_on(async {
        Ok(global.control().await?.get_status(GetStatusRequest {}).await?.into_inner())
    })?;
    if global.json {
        output::json(&as_json(&status))?;
    } else {
        output::print(facts(&status))?;
        let live = status.leases.iter().filter(|lease| !lease.has_ended).collect_vec();
        if !live.is_empty() {
            output::print(format_args!("\n{}", lease::table(live)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn facts(status: &Status) -> Facts {
    let Status { version, gpus, gpus_in_use, budget_gpus, running, queued, paused, .. } = status;
    let uptime = status.started_at.map(|start| time::rough(time::now() - time::from_wire(start)));
    let of_gpus = status.limit_watts.map(|watts| format!("{} for GPUs", Watts(watts)));
    let (given, left) = match of_gpus {
        Some(text) if status.limit_watts_is_derived => (None, format!(", which leaves {text}")),
        given => (given, String::new()),
    };
    let limits = [
        status.limit_gpus.map(|gpus| output::count(gpus, "GPU")),
        given,
        status.limit_site_watts.map(|watts| format!("{} for whole nodes{left}", Watts(watts))),
    ];
    let power = [
        (status.measured_watts, if status.simulated { "simulated" } else { "measured" }),
        (status.estimated_watts, "estimated"),
        (status.measured_host_watts, "for hosts, measured"),
        (status.estimated_host_watts, "for hosts, estimated"),
    ]
    .into_iter()
    .filter(|&(watts, _)| watts > 0.0)
    .map(|(watts, how)| format!("{} {how}", Watts(watts)));

    let mut facts = Facts::default();
    facts.add("Manager", format!("version {version}, up for {}", output::or_dash(uptime)));
    facts.add("Jobs", format!("{running} running, {queued} queued, {paused} paused"));
    facts.add("Nodes", format!("{} up", status.nodes));
    facts.add("GPUs", format!("{gpus_in_use} of {gpus} in use"));
    if [running, queued, paused].iter().any(|&&jobs| jobs > 0) {
        let budget = output::count((budget_gpus * 10.0).round() / 10.0, "GPU");
        facts.add("Budget", format!("{budget} worth using now"));
    }
    facts.add("Restricted to", limits.into_iter().flatten().join(" and "));
    facts.add("Power", power.format(" and "));
    for signal in &status.signals {
        facts.add(if signal.kind == "price" { "Price" } else { "Carbon" }, reading(signal));
    }
    if status.signals.is_empty() {
        facts.add("Signals", "none; add prices or carbon with `ebbtide signal add FILE`");
    }
    for warning in &status.warnings {
        facts.add("Warning", warning);
    }
    facts
}

fn reading(signal: &SignalStatus) -> String {
    let value =
        signal.value_now.map_or("unknown".into(), |now| format!("{now:.2} {}", signal.unit));
    let until = output::or_dash(signal.covered_until.map(time::from_wire).map(time::brief));
    if signal.stale {
        format!("{value}, an estimate: no file covers the present")
    } else {
        format!("{value}, known until {until}")
    }
}

fn as_json(status: &Status) -> Value {
    let signals = status.signals.iter().map(super::signal::status_json);
    json!({
        "version": status.version,
        "started_at": rfc3339(status.started_at),
        "nodes": status.nodes,
        "gpus": Number(status.gpus),
        "gpus_in_use": Number(status.gpus_in_use),
        "budget_gpus": Number(status.budget_gpus),
        "limit_gpus": status.limit_gpus.map(Number),
        "limit_watts": status.limit_watts,
        "measured_watts": (status.measured_watts > 0.0).then_some(status.measured_watts),
        "estimated_watts": status.estimated_watts,
        "measured_host_watts": (status.measured_host_watts > 0.0).then_some(status.measured_host_watts),
        "estimated_host_watts": status.estimated_host_watts,
        "limit_site_watts": status.limit_site_watts,
        "queued": status.queued,
        "running": status.running,
        "paused": status.paused,
        "signals": signals.collect_vec(),
        "warnings": status.warnings,
        "leases": status.leases.iter().map(lease::json).collect_vec(),
    })
}
