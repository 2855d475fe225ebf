//! What users ask of the cluster.

use super::jobs::Change;
use super::planner::admission::{arrival, can_be_judged};
use super::{Admission, Cluster, Job, Outcome, Promise, Refusal, Staleness, Submission};
use crate::{Instant, JobId, NodeName, Resize, Sizes};

/// What would become of a submission.
#[derive(Clone, Debug)]
pub struct Quote {
    pub job: Job,
    pub admission: Admission,
    pub expected_finish: Option<Instant>,
}

impl Cluster {
    pub fn quote(&self, now: Instant, submission: Submission) -> Result<Quote, Refusal> {
        let (view, mut job) = (self.view(now), self.vet(now, submission)?);
        let snapshot = view.with_task(view.snapshot(job.spec.deadline).0, &job);
        let verdict = awaits_verdict(&job).then(|| self.planner.judge(&snapshot, job.id));
        let admission = verdict.as_ref().map_or(Admission::Accepted, |it| it.apply(view, &mut job));
        let plan = self.planner.foresee(&snapshot, verdict);
        let known = view.forecast(&job).length_known;
        Ok(Quote { expected_finish: plan.finish(job.id).filter(|_| known), job, admission })
    }

    pub(super) fn submit(&mut self, now: Instant, submission: Submission) -> Result<(), Refusal> {
        self.nodes.cache_offers(&submission.spec.demand, &self.settings);
        let mut job = self.vet(now, submission)?;
        let mut admission = Admission::Accepted;
        if awaits_verdict(&job) {
            self.jobs.note_deadline(job.spec.deadline);
            let snapshot = self.refresh(now);
            let verdict = self.planner.judge(&self.view(now).with_task(snapshot, &job), job.id);
            admission = verdict.apply(self.view(now), &mut job);
            self.planner.take_verdict(verdict);
        }
        self.effects.admission = Some(admission);
        if !matches!(admission, Admission::Declined(_)) {
            job.arrival = arrival(&self.view(now).forecast(&job), &job);
            self.jobs.insert(job);
            self.invalidate(now, Staleness::Disturbed);
        }
        Ok(())
    }

    fn vet(&self, now: Instant, submission: Submission) -> Result<Job, Refusal> {
        if self.closing.is_some() {
            return Err(Refusal::Closing);
        } else if self.jobs.get(submission.id).is_some() {
            return Err(Refusal::DuplicateJob(submission.id));
        }
        self.view(now).vet(Job::new(now, submission))
    }

    pub(super) fn resize(&mut self, now: Instant, id: JobId, sizes: Sizes) -> Result<(), Refusal> {
        let job = self.jobs.live_mut(id)?;
        if job.spec.sizes == sizes {
            return Ok(());
        } else if job.spec.resize == Resize::Never && job.run().is_some() {
            return Err(Refusal::AlreadyRunsRigid(id));
        }
        let spec = job.spec.clone();
        self.view(now).check_sizes(&spec, sizes)?;
        let job = self.jobs.live_mut(id)?;
        (job.spec.sizes, job.transient.forecast) = (sizes, None);
        // The new range must not be paid for with another job's promise.
        job.promise = job.promise.map(|_| Promise::Pending);
        self.effects.jobs.insert(id);
        self.invalidate(now, Staleness::Disturbed);
        Ok(())
    }

    pub(super) fn cancel(&mut self, now: Instant, id: JobId) -> Result<(), Refusal> {
        self.jobs.live_mut(id)?.end(now, Outcome::Cancelled);
        self.follow(now, id, Change::new(true, true));
        Ok(())
    }

    pub(super) fn drain(
        &mut self,
        now: Instant,
        id: NodeName,
        drained: bool,
    ) -> Result<(), Refusal> {
        self.nodes.get(&id).ok_or_else(|| Refusal::UnknownNode(id.clone()))?;
        self.nodes.update(&id, |node| node.drained = drained);
        self.capacity_changed(now);
        Ok(())
    }
}

fn awaits_verdict(job: &Job) -> bool {
    job.promise.is_some() && can_be_judged(job)
}
