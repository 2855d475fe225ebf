//! Describing the cluster to the planner.

use std::sync::Arc;

use crate::cluster::energy::throttle::{Caps, throttle};
use crate::cluster::{Job, NodeState, Promise, View};
use crate::planning::{Forecast, Phase, Running, Snapshot, Task};
use crate::{Instant, Resize, Span};

/// What a job that does not resize in place is taken to lose in a failure: a checkpoint interval.
const LOST_WORK: Span = Span::from_mins(10);
/// Slack for a failure never takes more than this part of the time until a deadline.
const MAX_SLACK: f64 = 0.05;

impl View<'_> {
    /// With the power caps that it takes for granted. `deadline` is that of a job about to be added.
    pub fn snapshot(self, deadline: Option<Instant>) -> (Snapshot, Caps) {
        let Self { now, settings, jobs, nodes, energy, .. } = self;
        let (outlook, last_deadline) =
            (energy.outlook_at(now, nodes, settings), jobs.last_deadline().max(deadline));
        let has_silent = nodes.any_is(NodeState::Silent);
        let mut snapshot = Snapshot {
            now,
            gpu_groups: self.provisioner.gpu_groups(self),
            restrictions: energy.limits_at(now, last_deadline, settings.restriction_lead),
            ceiling: outlook.ceiling.clone(),
            rate: outlook.rate.clone(),
            rate_known_until: outlook.rate_known_until,
            tasks: jobs.live().map(|job| self.task(job, has_silent)).collect(),
            arrivals: jobs.arrivals().clone(),
            plan: self.plan.clone(),
        };
        let caps = throttle(self, &mut snapshot);
        (snapshot, caps)
    }

    /// Adds a job that is not, or not yet, part of the cluster.
    pub fn with_task(self, mut snapshot: Snapshot, newcomer: &Job) -> Snapshot {
        let place = snapshot.tasks.partition_point(|task| task.id < newcomer.id);
        snapshot.tasks.insert(place, self.task(newcomer, false));
        snapshot
    }

    pub fn forecast(self, job: &Job) -> Arc<Forecast> {
        job.forecast(self.nodes, self.settings)
    }

    fn task(self, job: &Job, has_silent: bool) -> Task {
        let Self { now, nodes, .. } = self;
        let mut not_before =
            self.dispatcher.unplaced(job.id).map_or(now, |it| it.retry_at.max(now));
        if has_silent && job.run().is_none() && job.group.is_winding_down() {
            let used = job.workers().iter().filter_map(|worker| nodes.get(&worker.node));
            let silent = used.filter(|node| node.state == NodeState::Silent);
            not_before = silent.filter_map(|it| nodes.lost_at(it)).fold(not_before, Instant::max);
        }
        not_before = not_before.max(self.provisioner.held_back_until(self, job).unwrap_or(now));
        let forecast = self.forecast(job);
        let fitted = self.provisioner.within_time_limits(self, job, forecast.clone());
        let forecast = fitted.unwrap_or_else(|_| {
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
                || has_silent && job.is_stranded(nodes),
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
