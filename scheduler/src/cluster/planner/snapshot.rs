//! Describing the cluster to the planner.

use std::sync::Arc;

use crate::cluster::jobs::precedence::{self, Precedence, earlier};
use crate::cluster::{Job, NodeState, Promise, View};
use crate::planning::{Forecast, Limits, Phase, Running, Snapshot, Task};
use crate::{Demand, Instant, Resize, Span};

/// What a job that does not resize in place is taken to lose in a failure: a checkpoint interval.
const LOST_WORK: Span = Span::from_mins(10);
/// Slack for a failure never takes more than this part of the time until a deadline.
const MAX_SLACK: f64 = 0.05;

impl View<'_> {
    pub fn snapshot(self) -> Snapshot {
        self.snapshot_of(self.jobs.iter().map(|job| (job, job.transient.precedence)), None, None)
    }

    pub fn snapshot_under(self, limits: Limits) -> Snapshot {
        let jobs = self.jobs.iter().map(|job| (job, job.transient.precedence));
        self.snapshot_of(jobs, None, Some(limits))
    }

    /// As the cluster would be with the jobs in `changed`, which are new or replace others.
    pub fn snapshot_with(self, changed: &[Job]) -> Snapshot {
        let (jobs, deadline) =
            (self.jobs.with(changed), changed.iter().map(|job| job.spec.deadline));
        self.snapshot_of(
            jobs.iter().copied().zip(self.precedence(&jobs)),
            deadline.max().flatten(),
            None,
        )
    }

    pub fn precedence(self, jobs: &[&Job]) -> Vec<Precedence> {
        precedence::derive(jobs, |job| self.own_doubt(job))
    }

    /// A `deadline` is one that is to be judged, which must not count on a loan.
    fn snapshot_of<'a>(
        self,
        all: impl Iterator<Item = (&'a Job, Precedence)>,
        deadline: Option<Instant>,
        limits: Option<Limits>,
    ) -> Snapshot {
        let Self { now, settings, jobs, nodes, energy, .. } = self;
        let (outlook, last_deadline) =
            (energy.outlook_at(now, nodes, settings), jobs.last_deadline().max(deadline));
        let planned: Vec<_> = all.filter(|(job, precedence)| precedence.is_planned(job)).collect();
        let has_hosts = !planned.iter().all(|(job, _)| nodes.fits_anywhere(&job.spec));
        let has_unheard = nodes.iter().any(|node| node.state != NodeState::Up);
        let mut snapshot = Snapshot {
            now,
            gpu_groups: self.provisioner.gpu_groups(self),
            hosts: if has_hosts { nodes.planned_hosts(now) } else { Arc::default() },
            expected: if has_hosts { self.provisioner.expected_from(self) } else { Vec::new() },
            restrictions: limits.unwrap_or_else(|| {
                energy.limits_at(now, last_deadline, settings.restriction_lead, deadline.is_none())
            }),
            on_loan: energy.is_on_loan(),
            ceiling: outlook.ceiling.clone(),
            rate: outlook.rate.clone(),
            rate_known_until: outlook.rate_known_until,
            peak: energy.peak.peak(settings),
            tasks: planned
                .into_iter()
                .map(|(job, precedence)| self.task(job, precedence, has_unheard, has_hosts))
                .collect(),
            arrivals: jobs.arrivals().clone(),
            plan: self.plan.clone(),
            scope: <_>::default(),
        };
        self.provisioner.keep_site_limit(self, &mut snapshot);
        snapshot
    }

    pub fn forecast(self, job: &Job) -> Arc<Forecast> {
        job.forecast(self.nodes, self.settings)
    }

    pub(super) fn task(
        self,
        job: &Job,
        precedence: Precedence,
        has_unheard: bool,
        has_hosts: bool,
    ) -> Task {
        let Self { now, nodes, .. } = self;
        let mut not_before =
            self.dispatcher.unplaced(job.id).map_or(now, |it| it.retry_at.max(now));
        if has_unheard && job.run().is_none() && job.group.is_winding_down() {
            let used = job.workers().iter().filter_map(|worker| nodes.get(&worker.node));
            let silent = used.filter(|node| node.state == NodeState::Silent);
            not_before = silent.filter_map(|it| nodes.lost_at(it)).fold(not_before, Instant::max);
        }
        not_before = not_before.max(self.provisioner.held_back_until(self, job).unwrap_or(now));
        not_before = not_before.max(self.provisioner.first_node_for(self, job).unwrap_or(now));
        let forecast = self.forecast(job);
        let fitted = self.provisioner.within_time_limits(self, job, forecast.clone());
        let forecast = fitted.unwrap_or_else(|_| {
            let phases =
                forecast.phases.iter().map(|it| Phase { steps: it.steps, configurations: vec![] });
            Arc::new(Forecast { phases: phases.collect(), ..*forecast })
        });
        let (forecast, deferral) = self.deferrals.apply(now, job, forecast);
        not_before = not_before.max(deferral.map_or(now, |it| it.until));
        let own = job.spec.deadline.map(|deadline| (deadline, self.slack(job, Some(deadline))));
        let promised = own.filter(|_| job.promise != Some(Promise::NotMade));
        // The slack for a failure is kept once, at the end of the chain.
        let handover = self.settings.liveness.map(|_| self.settings.restart_cost(job.spec.resize));
        let inherited = precedence.due.map(|due| (due, handover.unwrap_or_default()));
        let promised =
            promised.into_iter().chain(inherited).min_by_key(|&(due, slack)| due - slack);
        Task {
            id: job.id,
            submitted: job.eligible.unwrap_or(job.submitted),
            deadline: promised
                .map(|(due, _)| due)
                .or(earlier(job.spec.deadline, precedence.wanted_by)),
            promised: promised.is_some(),
            priority: job.spec.priority,
            urgent: job.spec.urgent || precedence.urgent || precedence.wanted_by.is_some(),
            rigid: job.spec.resize == Resize::Never
                || job.never_joined
                || job.is_pinned()
                || has_unheard && job.is_stranded(nodes),
            demand: if has_hosts { job.spec.demand.clone() } else { Demand::default() },
            forecast,
            steps_done: job.workload.steps_done(if has_unheard {
                self.ran_until(job)
            } else {
                now
            }),
            not_before: precedence.window_start(job).map_or(not_before, |it| it.max(not_before)),
            contested: job.contested(),
            slack: promised.or(own).map_or(Span::ZERO, |(_, slack)| slack),
            running: job.run().map(|run| Running {
                allotment: run.allotment.under(job.power_limit()),
                since: run.since,
                has_flapped: job.transient.has_flapped,
                slots: has_hosts
                    .then(|| nodes.node_slots(job.group.wanted().flat_map(|it| nodes.slots(it)))),
                working_from: job.workload.working_from().unwrap_or(now),
                nodes_end: self.nodes_end(job),
                evicted_at: Instant::NEVER,
                may_last_until: job.is_open_ended().then(|| self.nodes_end(job)),
            }),
        }
    }

    fn nodes_end(self, job: &Job) -> Instant {
        let own = job.group.wanted().filter_map(|worker| self.nodes.get(&worker.node));
        own.map(|node| node.usable_until).fold(Instant::NEVER, Instant::min)
    }

    /// Until when a job is credited with progress.
    fn ran_until(self, job: &Job) -> Instant {
        let (Some(node), Some(liveness)) = (job.unheard_node(self.nodes), self.settings.liveness)
        else {
            return self.now;
        };
        match node.state {
            NodeState::Silent => node.read_at,
            // Its agent has most likely run on, and has until it counts as silent to say so.
            _ => job
                .workload
                .overruns_at()
                .map_or(self.now, |end| self.now.min(end - liveness.silence)),
        }
    }

    /// Time to notice a failure, and to start again both after it and after a late hand-over.
    pub fn slack(self, job: &Job, deadline: Option<Instant>) -> Span {
        let (Some(liveness), Some(deadline)) = (self.settings.liveness, deadline) else {
            return Span::ZERO;
        };
        let restart = self.settings.restart_cost(job.spec.resize);
        let noticing = liveness.silence + liveness.grace + job.spec.stop_grace;
        let lost = if job.spec.resize == Resize::InPlace { Span::ZERO } else { LOST_WORK };
        restart + (restart + noticing + lost).min((deadline - job.submitted) * MAX_SLACK)
    }
}
