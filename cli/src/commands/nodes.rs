//! `ebbtide nodes`

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use ebbtide_proto::Word;
use ebbtide_proto::v1::{
    BookedDevice, Device, DeviceKind, DrainNodeRequest, Lease, ListNodesRequest, ListNodesResponse,
    Node, Readings,
};
use ebbtide_scheduler::Watts;
use itertools::Itertools;
use serde_json::{Value, json};

use super::Global;
use crate::output::{self, Number, Table, or_dash};
use crate::{client, lease, time};

/// Show the leases, the nodes, and each device with its bookings and readings
///
/// A - is a reading that the device does not give, and a ~ marks an estimate.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide nodes\n  ebbtide nodes drain gpu07")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Move work off a node and keep it off
    #[command(after_help = "Example:\n  ebbtide nodes drain gpu07")]
    Drain {
        /// As `ebbtide nodes` lists it
        node: String,
    },
    /// Let a drained node take work again
    #[command(after_help = "Example:\n  ebbtide nodes undrain gpu07")]
    Undrain {
        /// As `ebbtide nodes` lists it
        node: String,
    },
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        match args.action {
            Some(Action::Drain { node }) => drain(&node, true, global).await,
            Some(Action::Undrain { node }) => drain(&node, false, global).await,
            None => list(global).await,
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn drain(name: &str, drained: bool, global: &Global) -> anyhow::Result<()> {
    let request = DrainNodeRequest { name: name.into(), undo: !drained };
    global.control().await?.drain_node(request).await?;
    if global.json {
        return output::json(&json!({ "name": name, "drained": drained }));
    }
    let outcome =
        if drained { "takes no more work, and its jobs move" } else { "takes work again" };
    output::print(format_args!("{} {outcome}.", output::plain(name)))
}

async fn list(global: &Global) -> anyhow::Result<()> {
    let listed = global.control().await?.list_nodes(ListNodesRequest {}).await?;
    let ListNodesResponse { nodes, leases } = listed.into_inner();
    if global.json {
        return output::json(&nodes.iter().map(|node| node_json(node, &leases)).collect_vec());
    }
    let tables = [
        (!leases.is_empty()).then(|| lease::table(&leases)),
        (!nodes.is_empty()).then(|| node_table(&nodes)),
        (!nodes.is_empty()).then(|| device_table(&nodes)),
    ];
    if nodes.is_empty() && leases.is_empty() {
        output::note(
            "No node has joined. A pool's are leased once a job needs them; for others, the output \
             of `ebbtide up` says why.",
        );
        return Ok(());
    }
    output::print(tables.iter().flatten().join("\n\n"))?;
    remarks(&nodes).iter().try_for_each(|remark| output::print(output::plain(remark)))
}

fn node_table(nodes: &[Node]) -> Table {
    let header =
        ["NODE", "STATE", "GPUS BOOKED", "CPUS BOOKED", "RAM BOOKED", "ALLOCATION", "ENDS"];
    let mut table = Table::new(header).numeric([2, 3, 4]);
    for node in nodes {
        let booked = node.devices.iter().fold(0.0, |sum, device| sum + device.booked);
        let has_slots = devices(node).any(|(_, device, _)| device.kind() == DeviceKind::CpuSlot);
        let kind = if has_slots { " CPU slots" } else { "" };
        table.row([
            node.name.clone(),
            state(node),
            format!("{}/{}{kind}", (booked * 1000.0).round() / 1000.0, node.devices.len()),
            format!("{}/{}", node.cpus_booked, node.cpus),
            format!("{}/{} GiB", node.memory_booked_mib.div_ceil(1024), node.memory_mib / 1024),
            or_dash(output::given(&node.allocation)),
            or_dash(node.ends_at.map(time::from_wire).map(time::brief)),
        ]);
    }
    table
}

fn device_table(nodes: &[Node]) -> Table {
    let header = ["NODE", "DEVICE", "TYPE", "BOOKED", "JOBS", "MEMORY", "BUSY", "POWER"];
    let mut table = Table::new(header).numeric([3, 5, 6, 7]);
    for node in nodes {
        for (booking, device, readings) in devices(node) {
            let label = if device.kind() == DeviceKind::Simulated { " (simulated)" } else { "" };
            let used = or_dash(readings.memory_used_mib);
            let assumed = booking.assumed_watts.map(|watts| format!("~{}", Watts(watts)));
            let power = or_dash(readings.watts.map(|watts| Watts(watts).to_string()).or(assumed));
            let cap = readings.power_limit_watts.map(|cap| format!(", capped at {}", Watts(cap)));
            table.row([
                node.name.clone(),
                // Enough of a UUID to find it in `nvidia-smi -L`.
                device.id.chars().take(12).collect(),
                format!("{}{label}", device.gpu_type),
                format!("{:.0}%", booking.booked * 100.0),
                or_dash(output::given(&booking.jobs.iter().join(","))),
                or_dash(device.memory_total_mib.map(|total| format!("{used}/{total} MiB"))),
                or_dash(readings.utilization_percent.map(|busy| format!("{busy:.0}%"))),
                power + &cap.unwrap_or_default(),
            ]);
        }
    }
    table
}

/// Faults, and each reason for absent readings or power limits once.
fn remarks(nodes: &[Node]) -> Vec<String> {
    let mut remarks = Vec::new();
    let mut absent = BTreeMap::<(&str, String), (BTreeSet<String>, BTreeSet<&str>)>::new();
    for node in nodes {
        for (booking, device, readings) in devices(node) {
            let why = output::given(&device.fault).or(output::given(&booking.withheld));
            remarks.extend(
                why.map(|why| format!("{} on {} takes no work: {why}", device.id, node.name)),
            );
            let obstacle = output::given(&device.power_limit_obstacle);
            let limit = obstacle.map(|why| (("", why.to_owned()), "power limit".to_owned()));
            let unread = readings.absent.into_iter().map(|(it, why)| (("reading of ", why), it));
            for (cause, what) in unread.chain(limit) {
                let (lacking, names) = absent.entry(cause).or_default();
                lacking.insert(what);
                names.insert(&node.name);
            }
        }
    }
    remarks.extend(absent.iter().map(|((kind, why), (lacking, names))| {
        let place = names
            .iter()
            .exactly_one()
            .map_or(format!("{} nodes", names.len()), |name| name.to_string());
        format!("No {kind}{} on {place}: {why}", lacking.iter().join(", "))
    }));
    remarks
}

fn devices(node: &Node) -> impl Iterator<Item = (&BookedDevice, &Device, Readings)> {
    node.devices.iter().filter_map(|booking| {
        let device = booking.device.as_ref()?;
        Some((booking, device, device.readings.clone().unwrap_or_default()))
    })
}

fn state(node: &Node) -> String {
    node.state().word()
}

fn node_json(node: &Node, leases: &[Lease]) -> Value {
    let devices = devices(node).map(|(booking, device, readings)| {
        json!({
            "id": device.id,
            "gpu_type": device.gpu_type,
            "model": output::given(&device.model),
            "kind": device.kind().word(),
            "booked": Number(booking.booked),
            "jobs": booking.jobs,
            "memory_total_mib": device.memory_total_mib,
            "memory_used_mib": readings.memory_used_mib,
            "utilization_percent": readings.utilization_percent,
            "watts": readings.watts,
            "assumed_watts": booking.assumed_watts,
            "power_limit_watts": readings.power_limit_watts,
            "rated_watts": device.rated_watts,
            "least_settable_watts": device.least_settable_watts,
            "power_limit_obstacle": output::given(&device.power_limit_obstacle),
            "energy_joules": readings.energy_joules,
            "absent": readings.absent,
            "fault": output::given(&device.fault),
            "withheld": output::given(&booking.withheld),
        })
    });
    json!({
        "name": node.name,
        "state": state(node),
        "allocation": output::given(&node.allocation),
        "lease": leases.iter().find(|it| it.id.to_string() == node.allocation).map(lease::json),
        "ends_at": time::rfc3339(node.ends_at),
        "last_heard": time::rfc3339(node.last_heard),
        "cpus": Number(node.cpus),
        "cpus_booked": Number(node.cpus_booked),
        "memory_mib": node.memory_mib,
        "memory_booked_mib": node.memory_booked_mib,
        "devices": devices.collect_vec(),
    })
}
