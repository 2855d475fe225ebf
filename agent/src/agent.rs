//! The agent's loop: obey, watch the clock, report.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use ebbtide_proto::AGENT_PROTOCOL;
use ebbtide_proto::v1::{NodeReport, Orders};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::Options;
use crate::devices::Devices;
use crate::link::Link;
use crate::workforce::Workforce;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
/// How late the agent may be in stopping workers by itself, however seldom it reports.
const CLOCK_CHECK: Duration = Duration::from_millis(500);
/// Orders count as ceased once this many reports have gone unanswered.
const UNANSWERED_REPORTS: u32 = 3;

/// Serves the manager until it says to leave, a newer agent of the same name attaches, or `stop` is
/// cancelled. Returns once no worker is left.
///
/// A missing manager is waited for. Dropping the future kills the workers.
pub async fn run(options: Options, stop: CancellationToken) {
    let devices = tokio::select! {
        devices = Devices::open(&options) => devices,
        () = stop.cancelled() => return,
    };
    let mut agent = Agent::new(options, devices);
    let mut link = Link::open(agent.options.dir.clone(), agent.report().await);
    let mut next_report = Instant::now() + agent.terms.interval;

    while agent.phase == Phase::Serving || agent.workforce.any_running() {
        let worth_reporting = tokio::select! {
            orders = link.orders() => match orders {
                Some(orders) => agent.obey(orders),
                // The manager has written these workers off, and may be starting their successors.
                None => break,
            },
            () = agent.workforce.next_exit() => true,
            () = sleep_until(next_report) => true,
            () = sleep(CLOCK_CHECK), if agent.workforce.any_running() => false,
            () = stop.cancelled(), if agent.phase == Phase::Serving => {
                info!("asked to stop");
                agent.phase = Phase::Withdrawing;
                agent.workforce.dismiss();
                true
            }
        };
        agent.act_if_alone();
        if worth_reporting {
            link.send(agent.report().await);
            next_report = Instant::now() + agent.terms.interval;
        }
        next_report = next_report.min(Instant::now() + agent.terms.interval);
    }
    agent.workforce.kill_all().await;
    link.close().await;
    agent.devices.close().await;
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// The manager has said to leave.
    Dismissed,
    /// Something else has, so the manager must be kept from sending more work.
    Withdrawing,
}

/// What the latest orders said, apart from workers.
struct Terms {
    version: (u64, u64),
    received: Instant,
    grace: Duration,
    interval: Duration,
    power_limits: BTreeMap<String, f64>,
}

impl Terms {
    fn of(orders: &Orders) -> Self {
        let duration = |given: Option<prost_types::Duration>| Duration::try_from(given?).ok();
        Self {
            version: (orders.epoch, orders.sequence),
            received: Instant::now(),
            grace: duration(orders.grace).unwrap_or(Duration::MAX),
            interval: duration(orders.report_interval)
                .unwrap_or(DEFAULT_INTERVAL)
                .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
            power_limits: orders.power_limits.clone(),
        }
    }
}

struct Agent {
    options: Options,
    devices: Devices,
    workforce: Workforce,
    terms: Terms,
    phase: Phase,
    incarnation: u64,
    reports: u64,
}

impl Agent {
    fn new(options: Options, devices: Devices) -> Self {
        Self {
            workforce: Workforce::new(&options, devices.cuda_names()),
            options,
            devices,
            terms: Terms::of(&Orders::default()),
            phase: Phase::Serving,
            incarnation: RandomState::new().hash_one(SystemTime::now()),
            reports: 0,
        }
    }

    /// Returns whether anything changed that the manager should hear of at once.
    fn obey(&mut self, orders: Orders) -> bool {
        let terms = Terms::of(&orders);
        if terms.version < self.terms.version {
            return false;
        }
        let new_limits = terms.power_limits != self.terms.power_limits;
        self.terms = terms;
        if orders.leave && self.phase == Phase::Serving {
            info!("dismissed by the manager");
            self.phase = Phase::Dismissed;
            self.workforce.dismiss();
        }
        self.workforce.obey(orders.workers) || new_limits
    }

    fn act_if_alone(&mut self) {
        let silence = self.terms.received.elapsed();
        let alone = silence >= self.terms.interval * UNANSWERED_REPORTS;
        if silence >= self.terms.grace && self.workforce.stop_all() {
            warn!("no orders for {} s: stopping the workers", silence.as_secs());
        }
        if alone {
            self.workforce.stop_ahead_of_restrictions(SystemTime::now());
        }
        if let Some(allocation) = &self.options.allocation {
            allocation.abandoned.send_replace(alone && !self.workforce.any_running());
        }
    }

    async fn report(&mut self) -> NodeReport {
        let mut survey =
            self.devices.survey(&self.workforce.load(), &self.terms.power_limits).await;
        self.workforce.police_gpu_memory(&survey);
        if self.phase == Phase::Withdrawing {
            for device in &mut survey.devices {
                device.fault = "its agent is stopping".into();
            }
        }
        self.reports += 1;
        let allocation = self.options.allocation.as_ref();
        NodeReport {
            protocol: AGENT_PROTOCOL,
            node: self.options.node.clone(),
            host: self.options.host.clone(),
            incarnation: self.incarnation,
            sequence: self.reports,
            cpus: self.options.cpus,
            memory_mib: self.options.memory_mib,
            devices: survey.devices,
            workers: self.workforce.reports(),
            allocation: allocation.map(|job| job.id.clone()).unwrap_or_default(),
            ends_at: allocation.and_then(|job| *job.ends_at.borrow()).map(Into::into),
        }
    }
}
