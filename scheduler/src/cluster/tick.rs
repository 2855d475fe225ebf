//! All that happens because time has passed.

use super::replan::Staleness;
use super::snapshot::CLEANUP_TIMEOUT;
use super::{Cluster, Job, NodeState, ON_TIME};
use crate::planning::Segment;
use crate::{Instant, JobId, Span};

impl Cluster {
    pub(super) fn tick(&mut self, now: Instant) {
        self.watch_nodes(now);
        self.watch_jobs(now);
        if now >= self.replanning.review_at {
            self.unsettle(now, Staleness::Disturbed);
        }
        // Until the agents of the last manager are back, only a restriction is worth acting on.
        let awaits_nodes = self.fleet.nodes().iter().any(|node| node.state == NodeState::Awaited);
        self.replan(now);
        self.replanning.hold_until.take_if(|until| *until <= now);
        self.wake_at = Instant::NEVER;
        let may_act = !awaits_nodes || self.is_restricted(now);
        if self.closing.is_some() || may_act && self.replanning.hold_until.is_none() {
            self.dispatch(now);
        }
        self.replanning.review_at = self.next_review(now);
        self.wake(self.next_timeout(now));
    }

    fn watch_jobs(&mut self, now: Instant) {
        let (mut changed, mut staleness) = (Vec::new(), Staleness::Fresh);
        for job in self.jobs.values_mut().filter(|job| !job.workers().is_empty()) {
            let mut is_changed = job.group.stop_stragglers(now, job.spec.stop_grace);
            let absentees = job.group.take_absentees(now);
            if let Some(first) = absentees.first() {
                absentees.iter().for_each(|&serial| job.group.fence(serial));
                job.fail(now, format!("worker {first} stopped responding"), None);
                is_changed = true;
            }
            if job.join_deadline().is_some_and(|deadline| deadline <= now) {
                (job.never_joined, is_changed) = (true, true);
            }
            if is_changed {
                changed.push(job.id);
            }
            let overruns = job.workload.overruns_at().is_some_and(|end| end + ON_TIME <= now);
            if is_changed || overruns && job.workload.extend(now) {
                (job.transient.forecast, staleness) = (None, Staleness::Disturbed);
            } else if job.allotment().is_some() && outlives(job.id, &self.plan, now - ON_TIME) {
                staleness = staleness.max(Staleness::Slipped);
            }
        }
        for id in changed {
            self.settle(now, id);
        }
        if staleness != Staleness::Fresh {
            self.unsettle(now, staleness);
        }
    }

    /// When the world that the plan was made for changes by itself.
    fn next_review(&self, now: Instant) -> Instant {
        let limits = [self.limits.gpus.next_change(now), self.limits.power.next_change(now)];
        let unclean = self.fleet.nodes().iter().flat_map(|node| {
            (0..node.readings.len()).filter_map(|device| node.unclean_since(device))
        });
        (limits.into_iter().flatten())
            .chain(unclean.map(|since| since + CLEANUP_TIMEOUT))
            .chain([self.outlook.refresh_at])
            .filter(|&when| when > now)
            .fold(Instant::NEVER, Instant::min)
    }

    fn next_timeout(&self, now: Instant) -> Instant {
        let jobs = self.planned_jobs().map(|(job, plan)| self.next_job_timeout(now, job, plan));
        let nodes = self.fleet.nodes().iter().map(|node| self.next_node_timeout(node));
        let retries = self.unseated.values().map(|&(retry, _)| retry).filter(|&retry| retry > now);
        let timeouts = jobs.chain(nodes).chain(retries).chain(self.replanning.timeouts());
        timeouts.fold(self.replanning.review_at, Instant::min).max(now + Span::from_millis(1))
    }

    /// Each job with its stretches. With thousands waiting, looking each up would be most of a tick.
    pub(super) fn planned_jobs(&self) -> impl Iterator<Item = (&Job, &[Segment])> {
        let mut plan = self.plan.iter().peekable();
        self.jobs.iter().map(move |(id, job)| {
            while plan.next_if(|(planned, _)| planned < id).is_some() {}
            (job, plan.next_if(|(planned, _)| planned == id).map_or(&[][..], |entry| entry.1))
        })
    }

    fn next_job_timeout(&self, now: Instant, job: &Job, stretches: &[Segment]) -> Instant {
        let mut turns = stretches.iter().flat_map(|stretch| [stretch.start, stretch.end]);
        let next_turn = turns.find(|&when| when > now).filter(|_| job.is_live());
        if job.workers().is_empty() {
            return next_turn.unwrap_or(Instant::NEVER);
        }
        let ends = [job.workload.overruns_at(), self.plan.finish(job.id)];
        let overruns = ends.into_iter().flatten().map(|end| end + ON_TIME).filter(|&end| end > now);
        let finish_deadline = job.finish_deadline().filter(|&deadline| deadline > now);
        let group = job.group.next_timeout(job.spec.stop_grace);
        let timeouts = [next_turn, group, job.join_deadline(), finish_deadline];
        timeouts.into_iter().flatten().chain(overruns).fold(Instant::NEVER, Instant::min)
    }
}

/// Whether the plan has `job` finished by `when`.
pub(super) fn outlives(job: JobId, plan: &crate::planning::Plan, when: Instant) -> bool {
    plan.finish(job).is_some_and(|finish| finish <= when)
}
