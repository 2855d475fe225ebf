//! What users ask of the cluster.

use itertools::Itertools;

use super::jobs::Change;
use super::planner::admission::arrival;
use super::{Admission, Amendment, Cluster, Job, Member, Outcome, Promise, Refusal};
use super::{Staleness, Submission, Why};
use crate::planning::Snapshot;
use crate::{Instant, JobId, NodeName, Resize, Sizes};

/// What would become of a submission.
#[derive(Clone, Debug)]
pub struct Quote {
    /// An array's last member.
    pub job: Job,
    pub admission: Admission,
    /// That of an array's first member.
    pub expected_start: Option<Instant>,
    pub why: Why,
    pub expected_finish: Option<Instant>,
}

impl Cluster {
    pub fn quote(&self, now: Instant, submission: Submission) -> Result<Quote, Refusal> {
        let (view, asked) = (self.view(now), self.vet(now, submission)?);
        let ids = asked.iter().map(|job| job.id).collect_vec();
        let (mut admission, verdict) = (Admission::Accepted, self.planner.judge(view, &asked));
        let mut jobs = asked;
        if let Some(verdict) = &verdict {
            admission = verdict.admission(view, &jobs[0], jobs[0].spec.run_if_late);
            jobs = verdict.jobs(jobs);
        }
        let snapshot = view.snapshot_with(&jobs);
        let plan = self.planner.foresee(&snapshot, verdict);
        let all = self.jobs.with(&jobs);
        let precedence = view.precedence(&all).split_off(all.len() - ids.len());
        let mut job = all[all.len() - 1].clone();
        job.transient.precedence = precedence[ids.len() - 1];
        let finishes: Option<Vec<_>> = ids.iter().map(|&id| plan.finish(id)).collect();
        let finish = finishes.and_then(|all| all.into_iter().max());
        Ok(Quote {
            admission,
            expected_start: plan.next_start(ids[0], now),
            expected_finish: finish.filter(|_| view.forecast(&job).length_known),
            why: match precedence[0].blocker {
                Some(blocker) => Why::Blocked(blocker),
                None if self.nodes.is_unknown() => Why::NoNodes,
                None => {
                    let snapshot = Snapshot { plan: plan.into(), ..snapshot };
                    let (reason, unit) = self.planner.explain(view, &snapshot, ids[0]);
                    Why::Planned(reason, unit)
                }
            },
            job,
        })
    }

    pub(super) fn submit(&mut self, now: Instant, submission: Submission) -> Result<(), Refusal> {
        self.nodes.cache_offers(&submission.spec.demand, &self.settings);
        let mut jobs = self.vet(now, submission)?;
        jobs[0].arrival = arrival(&jobs[0], jobs.len());
        let run_if_late = jobs[0].spec.run_if_late;
        self.admit(now, jobs, run_if_late);
        Ok(())
    }

    /// The job, or the members of the array.
    fn vet(&self, now: Instant, submission: Submission) -> Result<Vec<Job>, Refusal> {
        let Submission { id, mut spec, profile, array } = submission;
        if self.closing.is_some() {
            return Err(Refusal::Closing);
        } else if self.jobs.last_id().is_some_and(|last| last >= id) {
            return Err(Refusal::DuplicateJob(id));
        } else if let Some(&later) = spec.after.iter().find(|&&awaited| awaited >= id) {
            return Err(Refusal::NotLive(later));
        }
        spec.declared.spell_types_as(&self.nodes.offers(&spec.demand, &self.settings));
        let mut job = self.view(now).vet(Job::new(now, id, spec, profile))?;
        job.eligible = Some(now);
        let Some(array) = array else { return Ok(vec![job]) };
        let member = |(&index, own)| Job {
            id: JobId(own),
            array: Some(Member { array: id, index, limit: array.limit() }),
            ..job.clone()
        };
        Ok(array.indices().iter().zip(id.0 + 1..).map(member).collect())
    }

    pub(super) fn rerun(&mut self, now: Instant, ended: Vec<Job>) -> Result<(), Refusal> {
        if self.closing.is_some() {
            return Err(Refusal::Closing);
        } else if let Some(live) = ended.iter().find(|job| self.jobs.get(job.id).is_some()) {
            return Err(Refusal::StillLive(live.id));
        }
        let revived = ended.into_iter().map(|job| {
            self.nodes.cache_offers(&job.spec.demand, &self.settings);
            self.view(now).vet(job.revived(now))
        });
        let revived: Vec<_> = revived.try_collect()?;
        let ids = revived.iter().map(|job| job.id).collect_vec();
        revived.into_iter().for_each(|job| self.jobs.replace(job));
        self.jobs.reopen_promises(&ids);
        self.planner.hurry();
        self.invalidate(now, Staleness::Upset);
        Ok(())
    }

    pub(super) fn amend(
        &mut self,
        now: Instant,
        id: JobId,
        amendment: Amendment,
    ) -> Result<(), Refusal> {
        let Amendment { deadline, run_if_late, priority, urgent, held } = amendment;
        self.renew_caches(now);
        let mut jobs = self.jobs.named(id)?.into_iter().cloned().collect_vec();
        if let Some(deadline) = deadline.flatten().filter(|&deadline| deadline <= now) {
            return Err(Refusal::DeadlinePassed(deadline));
        }
        // Holding an array lets the members that cannot pause run on.
        let can_hold = |job: &Job| !job.keeps_its_size();
        if held == Some(true) && !jobs.iter().any(can_hold) {
            return Err(Refusal::CannotPause(id));
        }
        let mut turned = Vec::new();
        for job in &mut jobs {
            job.spec.priority = priority.unwrap_or(job.spec.priority);
            job.spec.urgent = urgent.unwrap_or(job.spec.urgent);
            if let Some(held) = held.filter(|&held| held != job.spec.held && can_hold(job)) {
                job.spec.held = held;
                turned.push(job.id);
            }
            if let Some(deadline) = deadline {
                (job.spec.deadline, job.promise) = (deadline, deadline.map(|_| Promise::Pending));
            }
        }
        if deadline.is_none() {
            jobs.into_iter().for_each(|job| self.jobs.replace(job));
            self.effects.admission = Some(Admission::Accepted);
        } else if !self.admit(now, jobs, run_if_late) {
            return Ok(());
        }
        self.jobs.reopen_promises(&turned);
        if held != Some(true) {
            self.planner.hurry();
        }
        self.invalidate(now, Staleness::Upset);
        Ok(())
    }

    pub(super) fn resize(&mut self, now: Instant, id: JobId, sizes: Sizes) -> Result<(), Refusal> {
        let mut jobs = self.jobs.named(id)?;
        jobs.retain(|job| job.spec.sizes != sizes);
        let Some(first) = jobs.first() else { return Ok(()) };
        let runs_rigid = |job: &&&Job| job.spec.resize == Resize::Never && job.run().is_some();
        if let Some(job) = jobs.iter().find(runs_rigid) {
            return Err(Refusal::AlreadyRunsRigid(job.id));
        }
        self.view(now).check_sizes(&first.spec, sizes)?;
        let ids = jobs.iter().map(|job| job.id).collect_vec();
        for &id in &ids {
            let job = self.jobs.live_mut(id)?;
            (job.spec.sizes, job.transient.forecast) = (sizes, None);
        }
        // The new range must not be paid for with another job's promise.
        self.jobs.reopen_promises(&ids);
        self.effects.jobs.extend(ids);
        self.invalidate(now, Staleness::Upset);
        Ok(())
    }

    pub(super) fn cancel(&mut self, now: Instant, id: JobId) -> Result<(), Refusal> {
        for id in self.jobs.named(id)?.iter().map(|job| job.id).collect_vec() {
            self.jobs.live_mut(id)?.end(now, Outcome::Cancelled);
            self.follow(now, id, Change::new(true, true));
        }
        Ok(())
    }

    pub(super) fn drain(
        &mut self,
        now: Instant,
        id: NodeName,
        drained: bool,
    ) -> Result<(), Refusal> {
        let node = self.nodes.get(&id).ok_or_else(|| Refusal::UnknownNode(id.clone()))?;
        let is_idle_lease = self.provisioner.is_idle_lease(node);
        self.nodes.update(&id, |node| node.drained = drained);
        self.node_changed(now, is_idle_lease);
        Ok(())
    }
}
