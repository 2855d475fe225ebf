//! The cluster as a whole, as people see it: its status, plan and nodes.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Device, DeviceView, JobState, NodeState, NodeView, Promise};
use ebbtide_scheduler::energy::{SignalForecast, Status as Freshness};
use ebbtide_scheduler::{Gpus, Instant, SignalKind, Steps};
use itertools::Itertools;

use super::{
    interval, leases, live_jobs, out_of_reach, planned_segments, signal_statuses, timestamp,
};
use crate::api::Links;
use crate::engine::{State, held_back};

/// A warning names this many jobs or nodes, and counts the rest.
const NAMED: usize = 5;

pub fn status(state: &State) -> v1::Status {
    let (core, sample) = (&state.core, state.sample());
    let count = |state| core.cluster.jobs().filter(|job| job.state() == state).count() as u32;
    v1::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        started_at: timestamp(core.context.started_at),
        nodes: core.cluster.nodes().iter().filter(|n| n.state == NodeState::Up).count() as u32,
        gpus: sample.gpus,
        gpus_in_use: sample.gpus_in_use,
        budget_gpus: sample.budget_gpus,
        limit_gpus: sample.limit_gpus,
        limit_watts: sample.limit_watts,
        measured_watts: sample.measured_watts,
        estimated_watts: sample.estimated_watts,
        measured_host_watts: sample.measured_host_watts,
        estimated_host_watts: sample.estimated_host_watts,
        limit_site_watts: sample.limit_site_watts,
        limit_watts_is_derived: core.cluster.is_power_limit_derived(core.now),
        simulated: sample.is_simulated,
        queued: count(JobState::Queued),
        running: count(JobState::Running),
        paused: count(JobState::Paused),
        signals: signal_statuses(core),
        warnings: warnings(state).into_iter().chain(state.agents.power_warning(core)).collect(),
        leases: leases(state),
    }
}

fn warnings(State { core, agents, leases, signals, restrictions, .. }: &State) -> Vec<String> {
    let outlook = core.cluster.outlook();
    let mut warnings = core.troubles().chain(&outlook.warnings).cloned().collect_vec();
    warnings.extend(core.config().refusal.clone());
    warnings.extend(leases.tracker().warnings());
    for kind in [SignalKind::Price, SignalKind::Carbon] {
        if let status @ (Freshness::Estimated | Freshness::Stale { .. }) = outlook.status(kind) {
            warnings.push(format!("the {kind} signal: {status}"));
        }
    }
    let rejection = core.cluster.rejection();
    warnings.extend(rejection.map(|why| format!("an older plan stays in force, because {why}")));
    warnings.extend(restrictions.current(core.now).filter_map(|entry| out_of_reach(core, entry)));
    let jobs = core.cluster.jobs().filter(|job| job.is_live());
    let broken = jobs.filter(|job| job.promise == Some(Promise::Broken)).map(|job| job.id);
    warnings.extend(listed("no plan keeps the promised deadline of job", broken));
    let silent = core.cluster.nodes().iter().filter(|node| node.state == NodeState::Silent);
    let away = agents.drained().iter().filter(|name| core.cluster.node(name).is_none());
    warnings.extend(listed("until `ebbtide nodes undrain`, no work goes to host", away));
    warnings.extend(listed("out of touch with node", silent.map(|node| &node.name)));
    let has_fixed_limit = |it: &Device| !it.gpu_type.is_cpu_slot() && it.min_power_limit.is_none();
    let fixed = core.cluster.nodes().iter().filter(|node| {
        core.config().agent.sets_power_limits()
            && node.inventory.devices.iter().any(has_fixed_limit)
    });
    let lead = "`ebbtide nodes` says why plans do without GPU power limits on node";
    warnings.extend(listed(lead, fixed.map(|node| &node.name)));
    let doubts = signals.layers().held_back().rev().take(NAMED);
    warnings.extend(doubts.map(|(values, doubt)| held_back(&values.file, doubt)));
    let refused = signals.folder_files().filter(|file| file.refusal.is_some());
    warnings.extend(listed("`ebbtide signal list` says why it refused", refused.map(|f| &f.name)));
    warnings
}

pub fn plan(state: &State, until: Option<Instant>) -> v1::Plan {
    let core = &state.core;
    let (now, budget) = (core.now, core.cluster.budget(core.now));
    let until = until.unwrap_or(now + core.config().day()).max(now);
    let (outlook, limits) = (core.cluster.outlook(), core.cluster.limits());
    let course = |course: &Option<SignalForecast>| {
        let pieces = course.iter().flat_map(|course| {
            course.estimated.pieces(now, until).flat_map(|(start, end, estimated)| {
                let values = course.values.pieces(start, end);
                values.map(move |(start, end, value)| v1::Interval {
                    estimated,
                    ..interval(start, end, value)
                })
            })
        });
        pieces.collect()
    };
    let price = core.cluster.signals().price.as_ref();
    v1::Plan {
        from: timestamp(now),
        until: timestamp(until),
        price_unit: price.map(|price| price.unit().to_string()).unwrap_or_default(),
        price: course(&outlook.price),
        carbon: course(&outlook.carbon),
        capacity_gpus: intervals(&core.cluster.capacity_ahead(now), now, until, |g| {
            Some(g.as_f64())
        }),
        budget_gpus: intervals(&budget, now, until, |gpus| Some(gpus.as_f64())),
        limit_gpus: intervals(&limits.gpus, now, until, |gpus| gpus.map(Gpus::as_f64)),
        limit_watts: intervals(&limits.power, now, until, |watts| watts.map(|watts| watts.0)),
        stretches: core.cluster.jobs().flat_map(|job| planned_segments(core, job, until)).collect(),
        jobs: live_jobs(state),
    }
}

pub fn nodes(State { core, .. }: &State, links: &Links) -> Vec<v1::Node> {
    let nodes = core.cluster.node_views().map(|view| node(view, links));
    nodes.sorted_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name))).collect()
}

fn node(NodeView { node, host, devices }: NodeView, links: &Links) -> v1::Node {
    let reported = links.devices(&node.name);
    let describe = |view: DeviceView| {
        let (id, gpu_type) = (view.device.id.to_string(), view.device.gpu_type.to_string());
        let device = reported.iter().find(|device| device.id == id).cloned();
        let withheld = match view.unclean {
            true => "its memory is not free",
            false if node.ending => "its allocation is about to end",
            false => "",
        };
        v1::BookedDevice {
            device: device.or(Some(v1::Device { id, gpu_type, ..v1::Device::default() })),
            booked: view.booked.as_f64(),
            jobs: view.jobs.iter().map(|job| job.0).collect(),
            assumed_watts: view.measured.is_none().then_some(view.assumed.0),
            withheld: withheld.into(),
        }
    };
    let state = match node.state {
        NodeState::Up if node.drained => v1::NodeState::Drained,
        NodeState::Up => v1::NodeState::Up,
        NodeState::Awaited | NodeState::Silent => v1::NodeState::Silent,
    };
    v1::Node {
        name: node.name.to_string(),
        state: state.into(),
        allocation: node.inventory.allocation.clone().unwrap_or_default(),
        ends_at: node.inventory.ends_at.and_then(timestamp),
        last_heard: timestamp(node.read_at),
        cpus: host.cpus.as_f64(),
        cpus_booked: host.booked_cpus().as_f64(),
        memory_mib: host.memory.0,
        memory_booked_mib: host.booked_memory().0,
        devices: devices.into_iter().map(describe).collect(),
    }
}

fn intervals<T: Copy + PartialEq>(
    steps: &Steps<T>,
    from: Instant,
    until: Instant,
    value: impl Fn(T) -> Option<f64>,
) -> Vec<v1::Interval> {
    let pieces = steps.pieces(from, until);
    pieces.filter_map(|(start, end, step)| Some(interval(start, end, value(step)?))).collect()
}

fn listed(lead: &str, mut items: impl Iterator<Item: std::fmt::Display>) -> Option<String> {
    let named = items.by_ref().take(NAMED).join(", ");
    match items.count() {
        _ if named.is_empty() => None,
        0 => Some(format!("{lead} {named}")),
        more => Some(format!("{lead} {named} and {more} more")),
    }
}
