//! Describing the cluster to the planner.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::fleet::Fleet;
use super::throttle::Caps;
use super::{Cluster, Job, Node, NodeState, Promise, Settings, Worker};
use crate::energy::{self, Outlook};
use crate::planning::{Forecast, GpuGroup, Phase, Running, Snapshot, Task};
use crate::{GpuType, Gpus, Instant, Resize, Sizes, Span, Steps, Watts};

/// Recurring restrictions are spelled out until the last deadline, within these bounds.
const LEAST_RESTRICTION_HORIZON: Span = Span::from_hours(30 * 24);
const MAX_RESTRICTION_HORIZON: Span = Span::from_hours(366 * 24);
/// What a job that does not resize in place is taken to lose in a failure: a checkpoint interval.
const LOST_WORK: Span = Span::from_mins(10);
/// A device whose memory stays taken for this long is not about to come free.
pub(super) const CLEANUP_TIMEOUT: Span = Span::from_secs(30);
/// Slack for a failure never takes more than this part of the time until a deadline.
const MAX_SLACK: f64 = 0.05;

impl Cluster {
    /// Renews the caches, and puts into force the limits and power caps of a new snapshot.
    pub(super) fn refresh(&mut self, now: Instant) -> Snapshot {
        if let Cow::Owned(outlook) = self.outlook_at(now) {
            (self.outlook, self.replanning.outlook_is_current) = (outlook, true);
            self.unsettle(now, super::replan::Staleness::Disturbed);
        }
        for job in self.jobs.values_mut().filter(|job| job.transient.forecast.is_none()) {
            self.fleet.cache_offers(&job.spec.demand, &self.settings);
            job.transient.forecast = Some(draw_forecast(job, &self.fleet, &self.settings));
        }
        let (snapshot, caps) = self.snapshot(now, None);
        self.limits = snapshot.restrictions.clone();
        self.set_caps(caps);
        snapshot
    }

    /// `deadline` is that of a job about to be added.
    pub(super) fn snapshot(&self, now: Instant, deadline: Option<Instant>) -> (Snapshot, Caps) {
        let horizon = self.last_deadline.max(deadline).map_or(Span::ZERO, |last| last - now);
        let horizon = horizon.clamp(LEAST_RESTRICTION_HORIZON, MAX_RESTRICTION_HORIZON);
        let (outlook, lead) = (self.outlook_at(now), self.settings.restriction_lead);
        let has_silent = self.fleet.nodes().iter().any(|node| node.state == NodeState::Silent);
        let live = self.jobs.values().filter(|job| job.is_live());
        let mut snapshot = Snapshot {
            now,
            gpu_groups: self.pools(now),
            restrictions: energy::limits(&self.restrictions, now, horizon, lead),
            ceiling: outlook.ceiling.clone(),
            rate: outlook.rate.clone(),
            rate_known_until: outlook.rate_known_until,
            tasks: live.map(|job| self.task(now, job, has_silent)).collect(),
            arrivals: self.arrivals.clone(),
            plan: self.plan.clone(),
        };
        let caps = self.throttle(&mut snapshot);
        (snapshot, caps)
    }

    /// Adds a job that is not, or not yet, part of the cluster.
    pub(super) fn add_task(&self, snapshot: &mut Snapshot, newcomer: &Job) {
        let place = snapshot.tasks.partition_point(|task| task.id < newcomer.id);
        snapshot.tasks.insert(place, self.task(snapshot.now, newcomer, false));
    }

    pub(super) fn forecast(&self, job: &Job) -> Arc<Forecast> {
        job.transient
            .forecast
            .clone()
            .unwrap_or_else(|| draw_forecast(job, &self.fleet, &self.settings))
    }

    fn outlook_at(&self, now: Instant) -> Cow<'_, Outlook> {
        if self.replanning.outlook_is_current && now < self.outlook.refresh_at {
            return Cow::Borrowed(&self.outlook);
        }
        let devices = || self.fleet.gpus();
        let fleet = energy::ClusterTotals {
            gpus: Gpus::whole(devices().count() as u32),
            idle: devices().map(|device| self.settings.idle_watts(device)).sum(),
            busy: devices().map(|device| self.settings.busy_watts(device)).sum(),
        };
        let Settings { budget, day, .. } = &self.settings;
        Cow::Owned(Outlook::new(now, &self.signals, budget, *day, fleet))
    }

    fn task(&self, now: Instant, job: &Job, has_silent: bool) -> Task {
        let out_of_touch = |worker: &&Worker| self.fleet.is_silent(&worker.node);
        let mut not_before = self.unseated.get(&job.id).map_or(now, |&(retry, _)| retry.max(now));
        if has_silent && job.allotment().is_none() && job.group.is_winding_down() {
            let nodes = job.workers().iter().filter(out_of_touch);
            let nodes = nodes.filter_map(|worker| self.fleet.get(&worker.node));
            not_before = nodes.filter_map(|node| self.lost_at(node)).fold(not_before, Instant::max);
        }
        let forecast = self.forecast(job);
        let forecast = self.within_time_limits(now, job, forecast.clone()).unwrap_or_else(|_| {
            let phases =
                forecast.phases.iter().map(|it| Phase { steps: it.steps, configurations: vec![] });
            Arc::new(Forecast { phases: phases.collect(), ..*forecast })
        });
        Task {
            id: job.id,
            submitted: job.submitted,
            deadline: job.spec.deadline,
            promised: job.promise.is_some_and(|promise| promise != Promise::NotMade),
            priority: job.spec.priority,
            rigid: job.spec.resize == Resize::Never
                || job.never_joined
                || job.is_pinned()
                || has_silent && is_stranded(job, &self.fleet),
            forecast,
            steps_done: job.workload.steps_done(now),
            not_before,
            slack: self.slack(job, job.spec.deadline),
            running: job.allotment().cloned().map(|allotment| Running {
                allotment,
                working_from: job.workload.working_from().unwrap_or(now),
            }),
        }
    }

    /// Time to notice a failure, and to start again both after it and after a late hand-over.
    pub(super) fn slack(&self, job: &Job, deadline: Option<Instant>) -> Span {
        let (Some(liveness), Some(deadline)) = (self.settings.liveness, deadline) else {
            return Span::ZERO;
        };
        let restart = self.settings.restart_cost(job.spec.resize);
        let noticing = liveness.silence + liveness.grace + job.spec.stop_grace;
        let lost = if job.spec.resize == Resize::InPlace { Span::ZERO } else { LOST_WORK };
        restart + (restart + noticing + lost).min((deadline - job.submitted) * MAX_SLACK)
    }

    pub(super) fn pools(&self, now: Instant) -> Vec<GpuGroup> {
        let mut tallies = BTreeMap::<&GpuType, Tally>::new();
        for node in self.fleet.held_or_in_reserve() {
            for (index, device) in node.inventory.devices.iter().enumerate() {
                let tally = tallies.entry(&device.gpu_type).or_default();
                if !self.fleet.counts(device) {
                    continue;
                }
                let assumed = self.settings.idle_watts(device);
                let measured = node.idle_draw(index).filter(|&measured| measured > assumed);
                tally.idle += measured.unwrap_or(assumed);
            }
        }
        for (gpu_type, until, gpus) in self.held_capacity(now) {
            let tally = tallies.entry(gpu_type).or_default();
            *tally.windows.entry((Instant::DAWN, until)).or_default() += gpus;
            tally.usable += gpus;
        }
        for device in self.fleet.reserve().iter().flat_map(|node| &node.inventory.devices) {
            tallies.entry(&device.gpu_type).or_default().usable += Gpus::ONE;
        }
        for capacity in self.expected_capacity(now) {
            let tally = tallies.entry(capacity.gpu_type).or_default();
            let gap = self.supply.handover.filter(|(end, next)| end < next);
            let (gap_from, gap_until) = gap.unwrap_or((Instant::NEVER, Instant::NEVER));
            for (from, until) in capacity.windows(self.settings.time_limit_lead) {
                for window in [(from, until.min(gap_from)), (from.max(gap_until), until)] {
                    *tally.windows.entry(window).or_default() += capacity.gpus;
                }
            }
        }
        let horizon = self.horizon();
        tallies.into_iter().map(|(gpu_type, tally)| tally.into_pool(gpu_type, horizon)).collect()
    }

    /// What each device that is held can be used for, and until when.
    pub(super) fn held_capacity(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (&GpuType, Instant, Gpus)> {
        self.fleet.nodes().iter().flat_map(move |node| {
            let until = self.usable_until(node);
            let devices = node.inventory.devices.iter().enumerate();
            devices.map(move |(index, device)| {
                (&device.gpu_type, until, self.capacity(now, node, index))
            })
        })
    }

    /// A node that takes no new work still carries the jobs that cannot move off it.
    fn capacity(&self, now: Instant, node: &Node, index: usize) -> Gpus {
        let device = &node.inventory.devices[index];
        let stays_unclean = node.unclean_since(index).is_some_and(|t| t + CLEANUP_TIMEOUT <= now);
        if device.faulty || stays_unclean || node.ending || !self.fleet.counts(device) {
            return Gpus::ZERO;
        } else if node.is_available() {
            return Gpus::ONE;
        }
        let stays = node.bindings.keys().filter_map(|id| {
            let job = self.jobs.get(&id.job)?;
            let worker = job.group.get(id.serial).filter(|worker| worker.is_wanted())?;
            let is_here = worker.devices().any(|id| *id == device.id);
            (is_here && (job.is_pinned() || is_stranded(job, &self.fleet)))
                .then(|| job.spec.demand.gpu.share_of(device.memory).unwrap_or(Gpus::ONE))
        });
        stays.sum()
    }
}

#[derive(Default)]
struct Tally {
    windows: BTreeMap<(Instant, Instant), Gpus>,
    usable: Gpus,
    /// Of all devices: those that cannot be used draw power too.
    idle: Watts,
}

impl Tally {
    fn into_pool(self, gpu_type: &GpuType, horizon: Instant) -> GpuGroup {
        let mut capacity = Steps::constant(Gpus::ZERO);
        for ((from, until), gpus) in self.windows {
            capacity.update(from, until.min(horizon), |others| others + gpus);
        }
        let idle = Watts(self.idle.0 / self.usable.as_f64().max(1.0));
        GpuGroup { gpu_type: gpu_type.clone(), capacity, idle }
    }
}

/// Whether the job has a worker on a silent node, and so must be left as it is for now.
pub(super) fn is_stranded(job: &Job, fleet: &Fleet) -> bool {
    job.group.wanted().any(|worker| fleet.is_silent(&worker.node))
}

fn draw_forecast(job: &Job, fleet: &Fleet, settings: &Settings) -> Arc<Forecast> {
    let fixed = job.allotment().filter(|_| job.is_pinned() || is_stranded(job, fleet));
    let fixed = fixed.and_then(|held| Sizes::new(held.size, held.size).ok());
    let offers = fleet.offers(&job.spec.demand, settings);
    let restart = settings.restart_cost(job.spec.resize);
    Arc::new(job.workload.forecast(&offers, fixed.unwrap_or(job.usable_sizes()), restart))
}
