//! The cluster's state machine: `handle(now, event) -> effects`.
//!
//! Its driver, the manager or the simulator, feeds it events, stores what the effects name and only
//! then acts on them. An event only records what happened. Planning and starting wait for
//! [`Event::Tick`], which the driver sends once it has no other event and [`Cluster::wake_at`] has
//! come, so that all that happens at one instant is decided together.

mod admission;
mod dispatch;
mod event;
mod fleet;
mod group;
mod job;
mod leasing;
mod metering;
mod node;
mod replan;
mod reports;
mod settings;
mod snapshot;
mod supply;
mod throttle;
mod tick;
mod time_limits;
mod training;
mod view;
mod worker;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

pub use admission::{Admission, Quote};
pub use event::{Closing, Effects, Event, Refusal, SizeChange, Submission, TrainingReport};
pub use group::{Generation, WorkerGroup};
pub use job::{Failures, Job, JobSpec, JobState, Lifecycle, Outcome, Promise, Run};
pub use leasing::{LeaseMove, LeaseNeed};
pub use node::{Device, Exit, Inventory, Node, NodeReport, NodeState, Reading, WorkerReport};
pub use settings::{Liveness, Rating, Settings};
pub use supply::{Lease, LeaseParameters, LeasePool, LeaseStage, Resources, Supply};
pub use view::{DeviceView, Doubt, NodeView, Why};
pub use worker::{Position, Worker, WorkerId, WorkerState};

use crate::energy::{Ledger, Outlook, Restriction, Signals};
use crate::placement::{self, Placer};
use crate::planning::{Arrival, Limits, Plan, Policy};
use crate::{GpuType, Instant, JobId, Span};
use fleet::Fleet;
use replan::{Replanning, Staleness};

/// Two instants this close are one, as far as following a plan goes.
const ON_TIME: Span = Span::from_millis(5);

pub struct Cluster {
    settings: Settings,
    policy: Arc<dyn Policy>,
    placer: Placer,
    /// Those that have not ended, or still have workers.
    jobs: BTreeMap<JobId, Job>,
    fleet: Fleet,
    signals: Signals,
    restrictions: Vec<Restriction>,
    /// Of any job so far.
    last_deadline: Option<Instant>,
    arrivals: Arc<Vec<Arrival>>,
    ledger: Ledger,
    /// The GPU seconds in `ledger`, by allocation.
    metered: BTreeMap<String, f64>,
    supply: Supply,

    outlook: Outlook,
    limits: Limits,
    plan: Arc<Plan>,
    replanning: Replanning,
    /// From when the plan needs nodes of each type that are not held yet.
    shortfalls: BTreeMap<GpuType, Instant>,
    /// Jobs that the plan starts but that found no seats, and when to try again.
    unseated: BTreeMap<JobId, (Instant, placement::Misfit)>,
    caps: throttle::Caps,
    closing: Option<Closing>,
    wake_at: Instant,
    effects: Effects,
}

/// What a driver has stored. The plan is not among it: it is searched for anew.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub jobs: Vec<Job>,
    pub nodes: Vec<Node>,
    /// From [`Job::arrival`], oldest first.
    pub arrivals: Vec<Arrival>,
}

impl Cluster {
    /// Signals and restrictions follow as events.
    pub fn new(now: Instant, settings: Settings, policy: Arc<dyn Policy>, saved: Saved) -> Self {
        let mut jobs = BTreeMap::new();
        let mut fleet = Fleet::restore(now, saved.nodes);
        for mut job in saved.jobs {
            job.restore();
            for worker in job.workers() {
                fleet.bind(now, worker, &job.spec.demand);
            }
            jobs.insert(job.id, job);
        }
        let effects = Effects { jobs: jobs.keys().copied().collect(), ..Effects::default() };
        Self {
            placer: Placer::new(settings.placement),
            settings,
            policy,
            last_deadline: jobs.values().filter_map(|job| job.spec.deadline).max(),
            jobs,
            fleet,
            signals: Signals::default(),
            restrictions: Vec::new(),
            arrivals: Arc::new(saved.arrivals),
            ledger: Ledger::default(),
            metered: BTreeMap::new(),
            supply: Supply::default(),
            shortfalls: BTreeMap::new(),
            outlook: Outlook::default(),
            limits: Limits::default(),
            plan: Arc::default(),
            replanning: Replanning::default(),
            unseated: BTreeMap::new(),
            caps: throttle::Caps::default(),
            closing: None,
            wake_at: now,
            effects,
        }
    }

    /// A refused event changes nothing.
    pub fn handle(&mut self, now: Instant, event: Event) -> Result<Effects, Refusal> {
        match event {
            Event::Submit(submission) => self.submit(now, *submission)?,
            Event::Cancel(job) => self.cancel(now, job)?,
            Event::Resize { job, sizes } => self.resize(now, job, sizes)?,
            Event::Signals(signals) => {
                self.signals = signals;
                self.replanning.outlook_is_current = false;
                self.unsettle(now, Staleness::Disturbed);
            }
            Event::Restrictions(restrictions) => {
                self.restrictions = restrictions;
                self.unsettle(now, Staleness::Disturbed);
            }
            Event::Supply(supply) => self.take_supply(now, supply),
            Event::Report(report) => self.take_report(now, *report)?,
            Event::LastReport { report, at } => self.take_last_report(now, *report, at),
            Event::Unmetered { gpu_type, gpus, from, until } => {
                self.book_unmetered(gpu_type, gpus, from, until);
            }
            Event::NodeGone(node) => self.lose_node(now, &node),
            Event::Drain { node, drained } => self.drain(now, &node, drained)?,
            Event::Join { worker, most_ranks } => self.join(now, worker, most_ranks)?,
            Event::Progress(report) => self.take_progress(now, *report)?,
            Event::Regroup { worker, generation, patience } => {
                self.regroup(now, worker, generation, patience)?;
            }
            Event::Planned(plan) => self.take_search_result(now, plan),
            Event::Close(closing) => {
                self.closing = Some(closing);
                self.wake(now);
            }
            Event::Tick => self.tick(now),
        }
        Ok(mem::take(&mut self.effects))
    }

    pub fn reconfigure(&mut self, now: Instant, settings: Settings, policy: Arc<dyn Policy>) {
        if settings.placement != self.settings.placement {
            self.placer = Placer::new(settings.placement);
        }
        (self.settings, self.policy) = (settings, policy);
        self.capacity_changed(now);
    }

    /// When the next [`Event::Tick`] is due; [`Instant::NEVER`] if only another event can matter.
    pub fn wake_at(&self) -> Instant {
        self.wake_at
    }

    fn wake(&mut self, when: Instant) {
        self.wake_at = self.wake_at.min(when);
    }

    fn live_job(&mut self, id: JobId) -> Result<&mut Job, Refusal> {
        self.jobs.get_mut(&id).filter(|job| job.is_live()).ok_or(Refusal::NotLive(id))
    }

    /// Draws the consequences of any change to a job, and names them in the effects.
    fn settle(&mut self, now: Instant, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let restart = self.settings.restart_cost(job.spec.resize);
        if job.advance(now, restart) {
            let working = job.working().cloned();
            let gpus = working.as_ref().map(|held| self.fleet.gpus_taken(&job.spec.demand, held));
            let gpus = gpus.unwrap_or_default();
            self.effects.size_changes.push(SizeChange { job: id, at: now, working, gpus });
        }
        self.effects.orders.extend(job.workers().iter().map(|worker| worker.node.clone()));
        self.effects.jobs.insert(id);
        if !job.is_live() && job.workers().is_empty() {
            self.effects.jobs.remove(&id);
            self.effects.retired.extend(self.jobs.remove(&id));
            self.unseated.remove(&id);
        }
        self.wake(now);
    }
}
