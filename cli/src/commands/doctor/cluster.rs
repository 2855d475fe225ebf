//! What a running manager can tell.

use ebbtide_proto::ConnectError;
use ebbtide_proto::v1::{
    DeviceKind, GetStatusRequest, Lease, ListNodesRequest, ListSignalsRequest, ListSignalsResponse,
    Node, NodeState, SignalStatus,
};
use ebbtide_scheduler::{Span, Watts};
use ebbtide_slurm::SlurmJobId;
use itertools::Itertools;
use tonic::{Code, Status};

use super::{Check, Finding, probe};
use crate::commands::Global;
use crate::{failure, output, time};

/// Day-ahead prices arrive at about 13:00, so a sound feed always reaches further than this.
const LEAST_COVERAGE: Span = Span::from_hours(6);

/// `has_pools` is `None` without a config. Also returns the leases that are held, if it answers.
pub async fn examine(
    global: &Global,
    has_pools: Option<bool>,
) -> anyhow::Result<(Vec<Finding>, Option<Vec<Lease>>)> {
    let check = Check("Manager");
    let asked = async {
        let mut control = global.control().await?;
        let status = control.get_status(GetStatusRequest {}).await?.into_inner();
        let nodes = control.list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
        anyhow::Ok((status, nodes, control.list_signals(ListSignalsRequest {}).await?.into_inner()))
    };
    let (status, nodes, signals) = match asked.await {
        Ok(answers) => answers,
        Err(error) if matches!(error.downcast_ref(), Some(ConnectError::NotRunning(_))) => {
            let remedy = "start one, and run this again to check nodes, clocks, GPUs and signals";
            return Ok((vec![check.warning("none is running", remedy)], None));
        }
        Err(error) if matches!(error.downcast_ref(), Some(ConnectError::HandingOver)) => {
            return Ok((vec![check.warning(error, "run this again once it has begun")], None));
        }
        Err(error) if error.downcast_ref().map(Status::code) == Some(Code::PermissionDenied) => {
            let remedy = "the other checks need an admin's, a submitter's or a viewer's token";
            return Ok((
                vec![check.warning("it answers, but this token may not see nodes", remedy)],
                None,
            ));
        }
        Err(error) => {
            let remedy = "the output of `ebbtide up` may say more";
            return Ok((vec![check.fault(failure::describe(&error), remedy)], None));
        }
    };
    let mut findings = vec![check.ok(format!("version {} answers", status.version))];
    let is_leasing = has_pools == Some(true) || status.leases.iter().any(|it| !it.pool.is_empty());
    // Such a manager has no GPU between leases, and on a login node no agent either.
    let may_be_bare = is_leasing || has_pools.is_none() && nodes.is_empty();
    findings.extend((!nodes.is_empty() || !may_be_bare).then(|| agents(&nodes)));
    // Leases are probed by pool, since there may be hundreds.
    let allocations = nodes.iter().filter_map(|node| node.allocation.parse().ok()).unique();
    for id in allocations.filter(|&id| status.leases.iter().all(|lease| lease.id != id)) {
        match probe::allocation(SlurmJobId(id), &global.state_dir()?).await {
            Ok(seen) => findings.extend(seen),
            Err(error) => findings.push(Check("Network").fault(
                format!("cannot look at the nodes of job {id}: {}", failure::describe(&error)),
                "run this as the job's owner, from an `ebbtide` in a folder that the nodes share",
            )),
        }
    }
    findings.extend(readings(&nodes, may_be_bare));
    findings.extend(power_limits(&nodes));
    findings.extend(coverage(&signals));
    findings.extend(failed_leases(&status.leases));
    findings.extend(status.warnings.first().map(|first| {
        let count = output::count(status.warnings.len(), "warning");
        Check("Status").warning(first, format!("`ebbtide status` shows {count}"))
    }));
    // A lease's agents may attach before the manager has seen it run.
    let has_agent = |lease: &Lease| nodes.iter().any(|it| it.allocation == lease.id.to_string());
    let held = status.leases.into_iter().filter(|it| it.state == "RUNNING" || has_agent(it));
    Ok((findings, Some(held.collect())))
}

/// The newest lease of each pool, if it cannot start or has failed.
fn failed_leases(leases: &[Lease]) -> impl Iterator<Item = Finding> {
    let newest = leases.iter().sorted_by_key(|it| it.id).rev().unique_by(|lease| &lease.pool);
    newest.filter(|lease| !lease.fault.is_empty()).map(|Lease { id, fault, .. }| {
        Check("Leases").warning(format!("Slurm job {id}: {fault}"), "`ebbtide status` shows more")
    })
}

fn agents(nodes: &[Node]) -> Finding {
    let check = Check("Agents");
    let silent = nodes.iter().filter(|node| node.state() == NodeState::Silent);
    let silent = silent.map(|node| &node.name).join(", ");
    if nodes.is_empty() {
        check.fault(
            "none has joined",
            "the output of `ebbtide up` says why; check [network] and [slurm] in the configuration",
        )
    } else if silent.is_empty() {
        check.ok(format!("in touch with {}", output::count(nodes.len(), "node")))
    } else {
        check.fault(
            format!("out of touch with {silent}"),
            "see with `sinfo -R` whether Slurm has lost them too",
        )
    }
}

fn readings(nodes: &[Node], may_be_bare: bool) -> Vec<Finding> {
    let check = Check("GPUs");
    let mut findings = Vec::new();
    let (mut measured, mut unmeasured, mut why) = (0, 0, String::new());
    for node in nodes {
        let devices = node.devices.iter().filter_map(|booked| booked.device.as_ref());
        for gpu in devices.filter(|device| device.kind() == DeviceKind::Gpu) {
            if !gpu.fault.is_empty() {
                let found = format!("{} on {}: {}", gpu.id, node.name, gpu.fault);
                findings.push(check.fault(found, "it gets no work; tell the site"));
            } else if let Some(reason) = gpu.readings.as_ref().and_then(|it| it.absent.get("power"))
            {
                unmeasured += 1;
                why.clone_from(reason);
            } else {
                measured += 1;
            }
        }
    }
    findings.push(match (measured, unmeasured) {
        (0, 0) if may_be_bare => return findings,
        (0, 0) => check
            .warning("no node has a real GPU that works", "ask Slurm for some with --gres=gpu:N"),
        (_, 0) => {
            check.ok(format!("NVML measures the power of {}", output::count(measured, "GPU")))
        }
        _ => check.warning(
            format!("no power reading for {}: {why}", output::count(unmeasured, "GPU")),
            "their energy is estimated; see whether `nvidia-smi` works inside a job",
        ),
    });
    findings
}

fn power_limits(nodes: &[Node]) -> Option<Finding> {
    let check = Check("Power limits");
    let devices = nodes.iter().flat_map(|node| &node.devices).flat_map(|booked| &booked.device);
    let gpus = devices.filter(|device| device.kind() == DeviceKind::Gpu).collect_vec();
    let obstacles = gpus.iter().flat_map(|gpu| output::given(&gpu.power_limit_obstacle));
    let obstacles = obstacles.collect_vec();
    if let Some(why) = obstacles.first() {
        return Some(check.warning(
            format!("plans do without them on {}: {why}", output::count(obstacles.len(), "GPU")),
            "ask the site for a command that sets them, and name it in `agent.power_limit_command`",
        ));
    }
    gpus.first()?;
    let ranges = gpus.iter().flat_map(|gpu| gpu.least_settable_watts.zip(gpu.rated_watts));
    let ranges = ranges.map(|(least, most)| format!("from {} to {}", Watts(least), Watts(most)));
    let ranges = ranges.collect_vec();
    Some(check.ok(match ranges.len() {
        0 => "plans do without them, since `agent.set_power_limits` is off".into(),
        count => {
            let (gpus, ranges) = (output::count(count, "GPU"), ranges.iter().unique().join(" or "));
            format!("they can be set on {gpus}, {ranges}")
        }
    }))
}

fn coverage(listed: &ListSignalsResponse) -> Vec<Finding> {
    let check = Check("Signals");
    let remedy =
        format!("put a current file in {}, or use `ebbtide signal add FILE`", listed.folder);
    let judge = |SignalStatus { kind, stale, covered_until, .. }: &SignalStatus| {
        let until = covered_until.map_or_else(time::now, time::from_wire);
        let found = format!("{kind} is known until {}", time::local(until));
        if *stale {
            check.fault(format!("no file gives the present {kind}"), &remedy)
        } else if until - time::now() < LEAST_COVERAGE {
            check.warning(found, &remedy)
        } else {
            check.ok(found)
        }
    };
    let mut findings = listed.signals.iter().map(judge).collect_vec();
    if findings.is_empty() {
        findings.push(check.warning("there is no price or carbon signal to follow", &remedy));
    }
    findings.extend(listed.held_back.iter().map(|held| {
        check.warning(
            format!("values of {} are held back: {}", held.file, held.doubt),
            "correct the file, or use `ebbtide signal confirm` or `ebbtide signal remove` on it",
        )
    }));
    findings.extend(listed.files.iter().filter(|file| !file.refusal.is_empty()).map(|file| {
        check.warning(
            format!("{} was refused: {}", file.name, file.refusal),
            "try it with `ebbtide signal show FILE`",
        )
    }));
    findings
}
