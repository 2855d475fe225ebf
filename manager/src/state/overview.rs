//! The cluster as a whole, as people see it: its status, plan and nodes.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{DeviceView, JobState, NodeState, NodeView, Promise};
use ebbtide_scheduler::energy::{SignalForecast, Status as Freshness};
use ebbtide_scheduler::{Gpus, Instant, SignalKind, Span, Steps};
use itertools::Itertools;

use super::State;
use crate::wire::{interval, timestamp};

/// A warning names this many jobs or nodes, and counts the rest.
const NAMED: usize = 5;
/// With more jobs and nodes than this, a turn of the event loop is too long to wait for.
const LARGE_CLUSTER: usize = 500;
const POSTING_INTERVAL: Span = Span::from_secs(1);

impl State {
    /// On a large cluster, leaves a recent status where calls can read it without waiting.
    pub fn post_status(&mut self) {
        if self.programs.len() + self.cluster.nodes().len() <= LARGE_CLUSTER {
            self.post_status_at = None;
            self.around.posted_status.send_replace(None);
        } else if self.post_status_at.is_none_or(|due| due <= self.now) {
            self.post_status_at = Some(self.now + POSTING_INTERVAL);
            let status = self.status();
            self.around.posted_status.send_replace(Some(status));
        }
    }

    pub fn status(&mut self) -> v1::Status {
        let count = |state| self.cluster.jobs().filter(|job| job.state() == state).count() as u32;
        let limits = self.cluster.limits();
        let mut status = v1::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: timestamp(self.around.started_at),
            nodes: self.cluster.nodes().iter().filter(|n| n.state == NodeState::Up).count() as u32,
            gpus: self.cluster.capacity_ahead(self.now).at(self.now).as_f64(),
            limit_gpus: limits.gpus.at(self.now).map(Gpus::as_f64),
            limit_watts: limits.power.at(self.now).map(|watts| watts.0),
            queued: count(JobState::Queued),
            running: count(JobState::Running),
            paused: count(JobState::Paused),
            signals: self.signal_statuses(),
            warnings: self.warnings(),
            leases: self.shown_leases(),
            ..v1::Status::default()
        };
        let mut in_use = Gpus::ZERO;
        let devices = self.cluster.node_views().flat_map(|node| node.devices);
        for device in devices.filter(|device| device.counts_as_gpu) {
            in_use += device.booked;
            match device.measured {
                Some(watts) => status.measured_watts += watts.0,
                None => status.estimated_watts += device.assumed.0,
            }
        }
        status.gpus_in_use = in_use.as_f64();
        status.budget_gpus = self.cluster.budget(self.now).at(self.now).as_f64();
        status
    }

    fn warnings(&self) -> Vec<String> {
        let outlook = self.cluster.outlook();
        let mut warnings = self.troubles.values().chain(&outlook.warnings).cloned().collect_vec();
        warnings.extend(self.around.config().refusal.clone());
        warnings.extend(self.leases.warnings());
        for kind in [SignalKind::Price, SignalKind::Carbon] {
            if let status @ (Freshness::Estimated | Freshness::Stale { .. }) = outlook.status(kind)
            {
                warnings.push(format!("the {kind} signal: {status}"));
            }
        }
        let rejection = self.cluster.rejection();
        warnings
            .extend(rejection.map(|why| format!("an older plan stays in force, because {why}")));
        warnings.extend(self.restrictions_out_of_reach());
        let jobs = self.cluster.jobs().filter(|job| job.ended.is_none());
        let broken = jobs.filter(|job| job.promise == Some(Promise::Broken)).map(|job| job.id);
        warnings.extend(listed("no plan keeps the promised deadline of job", broken));
        let silent = self.cluster.nodes().iter().filter(|node| node.state == NodeState::Silent);
        warnings.extend(listed("out of touch with node", silent.map(|node| &node.name)));
        let refused = self.folder_files().filter(|file| file.refusal.is_some());
        warnings
            .extend(listed("`ebbtide signal list` says why it refused", refused.map(|f| &f.name)));
        warnings
    }

    pub fn plan(&mut self, until: Option<Instant>) -> v1::Plan {
        let (now, budget) = (self.now, self.cluster.budget(self.now));
        let until = until.unwrap_or(now + self.around.config().day()).max(now);
        let (outlook, limits) = (self.cluster.outlook(), self.cluster.limits());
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
        let price = self.cluster.signals().price.as_ref();
        v1::Plan {
            from: timestamp(now),
            until: timestamp(until),
            price_unit: price.map(|price| price.unit().to_string()).unwrap_or_default(),
            price: course(&outlook.price),
            carbon: course(&outlook.carbon),
            capacity_gpus: intervals(&self.cluster.capacity_ahead(now), now, until, |g| {
                Some(g.as_f64())
            }),
            budget_gpus: intervals(&budget, now, until, |gpus| Some(gpus.as_f64())),
            limit_gpus: intervals(&limits.gpus, now, until, |gpus| gpus.map(Gpus::as_f64)),
            limit_watts: intervals(&limits.power, now, until, |watts| watts.map(|watts| watts.0)),
            stretches: self
                .cluster
                .jobs()
                .flat_map(|job| self.planned_stretches(job, until))
                .collect(),
            jobs: self.live_jobs(),
        }
    }

    /// What a MWh at the GPUs cost, and what a kWh emitted in grams, as usage is charged.
    pub fn charges(&self, kind: SignalKind, from: Instant, until: Instant) -> Vec<v1::Interval> {
        let budget = &self.around.config().budget;
        let charged = |value| match kind {
            SignalKind::Price => budget.cost_per_kwh(value) * 1000.0,
            SignalKind::Carbon => budget.kg_per_kwh(value) * 1000.0,
        };
        let known =
            self.cluster.signals().get(kind).into_iter().flat_map(|s| s.within(from, until));
        known.map(|known| interval(known.start, known.end, charged(known.value))).collect()
    }

    pub fn nodes(&self) -> Vec<v1::Node> {
        let nodes = self.cluster.node_views().map(|view| self.describe_node(view));
        nodes.sorted_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name))).collect()
    }

    fn describe_node(&self, NodeView { node, host, devices }: NodeView) -> v1::Node {
        let reported = self.reported_devices(&node.name);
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
