//! What a running manager can tell.

use ebbtide_proto::ConnectError;
use ebbtide_proto::v1::{
    DeviceKind, GetStatusRequest, ListNodesRequest, ListSignalsRequest, ListSignalsResponse, Node,
    NodeState, SignalStatus,
};
use ebbtide_scheduler::Span;
use ebbtide_slurm::JobId;
use itertools::Itertools;
use tonic::{Code, Status};

use super::{Check, Finding, probe};
use crate::commands::Global;
use crate::{failure, output, time};

/// Day-ahead prices arrive at about 13:00, so a sound feed always reaches further than this.
const LEAST_COVERAGE: Span = Span::from_hours(6);

pub async fn examine(global: &Global) -> anyhow::Result<Vec<Finding>> {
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
            return Ok(vec![check.warning("none is running", remedy)]);
        }
        Err(error) if error.downcast_ref().map(Status::code) == Some(Code::PermissionDenied) => {
            let remedy = "the other checks need an admin's, a submitter's or a viewer's token";
            return Ok(vec![check.warning("it answers, but this token may not see nodes", remedy)]);
        }
        Err(error) => {
            let remedy = "the output of `ebbtide up` may say more";
            return Ok(vec![check.fault(failure::describe(&error), remedy)]);
        }
    };
    let mut findings =
        vec![check.ok(format!("version {} answers", status.version)), agents(&nodes)];
    for id in nodes.iter().filter_map(|node| node.allocation.parse().ok()).unique() {
        findings.extend(probe::allocation(JobId(id), &global.state_dir()?).await);
    }
    findings.extend(readings(&nodes));
    findings.extend(coverage(&signals));
    Ok(findings)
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

fn readings(nodes: &[Node]) -> Vec<Finding> {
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
    findings.extend(listed.files.iter().filter(|file| !file.refusal.is_empty()).map(|file| {
        check.warning(
            format!("{} was refused: {}", file.name, file.refusal),
            "try it with `ebbtide signal show FILE`",
        )
    }));
    findings
}
