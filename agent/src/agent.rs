//! The agent's loop: obey, watch the clock, report.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use ebbtide_proto::AGENT_PROTOCOL;
use ebbtide_proto::v1::{NodeReport, Orders};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::Options;
use crate::devices::Devices;
use crate::lease::Lease;
use crate::link::{Link, Outage};
use crate::terms::Terms;
use crate::workforce::Workforce;

/// How late the agent may be in stopping workers by itself, however seldom it reports.
const CLOCK_CHECK: Duration = Duration::from_millis(500);

/// The agent of a lease has found no manager, for this reason.
#[derive(Debug, thiserror::Error)]
#[error("ending the lease: {0}")]
pub struct GaveUp(String);

/// Serves the manager until it says to leave, a newer agent of the same name attaches, or `stop` is
/// cancelled. Returns once no worker is left.
///
/// A missing manager is waited for, on a lease only for a while. Dropping the future kills the workers.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), GaveUp> {
    let devices = tokio::select! {
        devices = Devices::open(&options) => devices,
        () = stop.cancelled() => return Ok(()),
    };
    let mut agent = Agent::new(options, devices);
    let mut link = Link::open(agent.options.dir.clone(), agent.report().await);
    let mut next_report = Instant::now() + agent.terms.interval;
    let mut fault = None;

    while fault.is_none() && (agent.phase == Phase::Serving || agent.workforce.any_running()) {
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
        fault = agent.act_if_alone(&link.outage());
        if worth_reporting {
            link.send(agent.report().await);
            next_report = Instant::now() + agent.terms.interval;
        }
        next_report = next_report.min(Instant::now() + agent.terms.interval);
    }
    agent.workforce.kill_all().await;
    let last_report = agent.report().await;
    link.close().await;
    if let Some(lease) = &agent.lease
        && let Err(error) = lease.bid_farewell(
            &agent.options.dir,
            last_report,
            fault.as_deref().unwrap_or_default(),
        )
    {
        warn!("cannot write in {}: {error}", agent.options.dir.farewells().display());
    }
    agent.devices.close().await;
    fault.map_or(Ok(()), |fault| Err(GaveUp(fault)))
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// The manager has said to leave.
    Dismissed,
    /// Something else has, so the manager must be kept from sending more work.
    Withdrawing,
}

struct Agent {
    options: Options,
    devices: Devices,
    workforce: Workforce,
    terms: Terms,
    lease: Option<Lease>,
    phase: Phase,
    incarnation: u64,
}

impl Agent {
    fn new(options: Options, devices: Devices) -> Self {
        Self {
            workforce: Workforce::new(&options, devices.cuda_names()),
            lease: options.allocation.as_ref().filter(|job| job.is_lease).map(|_| Lease::begin()),
            options,
            devices,
            terms: Terms::new(),
            phase: Phase::Serving,
            incarnation: RandomState::new().hash_one(SystemTime::now()),
        }
    }

    /// Returns whether anything changed that the manager should hear of at once.
    fn obey(&mut self, orders: Orders) -> bool {
        let new_limits = orders.power_limits != self.terms.power_limits;
        if !self.terms.accept(&orders) {
            return false;
        }
        self.lease.iter_mut().for_each(Lease::note_orders);
        if orders.leave && self.phase == Phase::Serving {
            info!("dismissed by the manager");
            self.phase = Phase::Dismissed;
            self.workforce.dismiss();
        }
        self.workforce.obey(orders.workers) || new_limits
    }

    /// Returns why it gives up, if it does.
    fn act_if_alone(&mut self, outage: &Outage) -> Option<String> {
        if let (Some(_), &Outage::Handover { seen_at }) = (&self.lease, outage) {
            self.terms.note_handover(seen_at);
        }
        self.workforce.let_run_until(self.terms.grace_ends_at());
        if self.terms.grace_is_over() && self.workforce.stop_all() {
            warn!("the grace period is over without orders: stopping the workers");
        }
        let alone = self.terms.orders_have_ceased();
        if alone {
            self.workforce.stop_ahead_of_restrictions(SystemTime::now());
        }
        let is_abandoned = alone && !self.workforce.any_running();
        if let Some(allocation) = &self.options.allocation {
            allocation.abandoned.send_replace(is_abandoned);
        }
        self.lease.as_mut()?.reason_to_give_up(is_abandoned, outage)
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
        let allocation = self.options.allocation.as_ref();
        NodeReport {
            protocol: AGENT_PROTOCOL,
            node: self.options.node.clone(),
            host: self.options.host.clone(),
            incarnation: self.incarnation,
            sequence: self.terms.note_report(),
            cpus: self.options.cpus,
            memory_mib: self.options.memory_mib,
            devices: survey.devices,
            workers: self.workforce.reports(),
            allocation: allocation.map(|job| job.id.clone()).unwrap_or_default(),
            ends_at: allocation.and_then(|job| *job.ends_at.borrow()).map(Into::into),
            stopping: self.phase == Phase::Withdrawing,
        }
    }
}
