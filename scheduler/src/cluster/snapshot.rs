//! Describing the cluster to the planner.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fleet::Fleet;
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
    pub(super) fn snapshot(&mut self, now: Instant) -> Snapshot {
        self.look_ahead(now);
        for job in self.jobs.values_mut().filter(|job| job.forecast.is_none()) {
            job.forecast = Some(draw_forecast(job, &mut self.fleet, &self.settings));
        }
        let has_silent = self.fleet.nodes().iter().any(|node| node.state == NodeState::Silent);
        let live = self.jobs.values().filter(|job| job.ended.is_none());
        let mut snapshot = Snapshot {
            now,
            gpu_groups: self.pools(now),
            restrictions: self.limits.clone(),
            ceiling: self.outlook.ceiling.clone(),
            rate: self.outlook.rate.clone(),
            rate_known_until: self.outlook.rate_known_until,
            tasks: live.filter_map(|job| self.task(now, job, has_silent)).collect(),
            arrivals: self.arrivals.clone(),
            plan: self.plan.clone(),
        };
        self.throttle(&mut snapshot);
        snapshot
    }

    /// The snapshot with a job that is not, or not yet, part of the cluster.
    pub(super) fn snapshot_with(&mut self, now: Instant, newcomer: &mut Job) -> Snapshot {
        self.forecast(newcomer);
        self.last_deadline = self.last_deadline.max(newcomer.spec.deadline);
        let mut snapshot = self.snapshot(now);
        let place = snapshot.tasks.partition_point(|task| task.id < newcomer.id);
        snapshot.tasks.splice(place..place, self.task(now, newcomer, false));
        snapshot
    }

    pub(super) fn forecast(&mut self, job: &mut Job) -> Arc<Forecast> {
        let known = job.forecast.take();
        let forecast = known.unwrap_or_else(|| draw_forecast(job, &mut self.fleet, &self.settings));
        job.forecast.insert(forecast).clone()
    }

    /// Brings the outlook and the limits up to date.
    pub(super) fn look_ahead(&mut self, now: Instant) {
        let lead = self.settings.restriction_lead;
        let horizon = self.last_deadline.map_or(Span::ZERO, |deadline| deadline - now);
        let horizon = horizon.clamp(LEAST_RESTRICTION_HORIZON, MAX_RESTRICTION_HORIZON);
        self.limits = energy::limits(&self.restrictions, now, horizon, lead);
        if self.replanning.outlook_is_current && now < self.outlook.refresh_at {
            return;
        }
        let devices = || self.fleet.gpus();
        let fleet = energy::ClusterTotals {
            gpus: Gpus::whole(devices().count() as u32),
            idle: devices().map(|device| self.settings.idle_watts(device)).sum(),
            busy: devices().map(|device| self.settings.busy_watts(device)).sum(),
        };
        let Settings { budget, day, .. } = &self.settings;
        self.outlook = Outlook::new(now, &self.signals, budget, *day, fleet);
        self.replanning.outlook_is_current = true;
        self.unsettle(now, super::replan::Staleness::Disturbed);
    }

    fn task(&self, now: Instant, job: &Job, has_silent: bool) -> Option<Task> {
        let out_of_touch = |worker: &&Worker| self.fleet.is_silent(&worker.node);
        let mut not_before = self.unseated.get(&job.id).map_or(now, |&(retry, _)| retry.max(now));
        if has_silent && job.held.is_none() && job.crew.is_winding_down() {
            let nodes = job.workers().iter().filter(out_of_touch);
            let nodes = nodes.filter_map(|worker| self.fleet.get(&worker.node));
            not_before = nodes.filter_map(|node| self.lost_at(node)).fold(not_before, Instant::max);
        }
        let forecast = job.forecast.clone()?;
        let forecast = self.within_time_limits(now, job, forecast.clone()).unwrap_or_else(|_| {
            let phases =
                forecast.phases.iter().map(|it| Phase { steps: it.steps, configurations: vec![] });
            Arc::new(Forecast { phases: phases.collect(), ..*forecast })
        });
        Some(Task {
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
            running: job.held.clone().map(|allotment| Running {
                allotment,
                working_from: job.workload.working_from().unwrap_or(now),
            }),
        })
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
        let stays = node.tenants.keys().filter_map(|id| {
            let job = self.jobs.get(&id.job)?;
            let worker = job.crew.get(id.serial).filter(|worker| worker.is_wanted())?;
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
    job.crew.wanted().any(|worker| fleet.is_silent(&worker.node))
}

fn draw_forecast(job: &Job, fleet: &mut Fleet, settings: &Settings) -> Arc<Forecast> {
    let fixed = job.held.as_ref().filter(|_| job.is_pinned() || is_stranded(job, fleet));
    let fixed = fixed.and_then(|held| Sizes::new(held.size, held.size).ok());
    let offers = fleet.offers(&job.spec.demand, settings);
    let restart = settings.restart_cost(job.spec.resize);
    Arc::new(job.workload.forecast(&offers, fixed.unwrap_or(job.usable_sizes()), restart))
}
