//! Taking jobs in, changing their range and letting them go.

use std::sync::Arc;

use super::replan::Staleness;
use super::{Cluster, Job, JobSpec, Outcome, Promise, Refusal, Submission};
use crate::planning::{Arrival, EarliestFinish, Forecast, Plan, Snapshot, Violation, check};
use crate::{Instant, JobId, Resize, Sizes, Span, placement};

/// How far back, and how many, arrivals are remembered.
const ARRIVAL_MEMORY: Span = Span::from_hours(14 * 24);
const MAX_ARRIVALS: usize = 2000;
/// Each is a search of its own on the event loop.
const MAX_RETRIED_ADMISSIONS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// With a promise, if the job has a deadline.
    Accepted,
    /// The deadline cannot be promised, and the job runs all the same.
    AcceptedLate(EarliestFinish),
    Declined(EarliestFinish),
}

/// What would become of a submission.
#[derive(Clone, Debug)]
pub struct Quote {
    pub job: Job,
    pub admission: Admission,
    pub expected_finish: Option<Instant>,
}

impl Cluster {
    pub fn quote(&self, now: Instant, submission: Submission) -> Result<Quote, Refusal> {
        let mut job = self.vet(now, submission)?;
        let (mut snapshot, _) = self.snapshot(now, job.spec.deadline);
        self.add_task(&mut snapshot, &job);
        let (mut admission, mut plan) = (Admission::Accepted, None);
        if awaits_verdict(&job) {
            (admission, plan) = self.judge(&snapshot, &mut job, &mut None);
        }
        let plan = plan.unwrap_or_else(|| self.policy.repair(&snapshot));
        let known = self.forecast(&job).length_known;
        Ok(Quote { expected_finish: plan.finish(job.id).filter(|_| known), job, admission })
    }

    pub(super) fn submit(&mut self, now: Instant, submission: Submission) -> Result<(), Refusal> {
        self.fleet.cache_offers(&submission.spec.demand, &self.settings);
        let mut job = self.vet(now, submission)?;
        self.last_deadline = self.last_deadline.max(job.spec.deadline);
        let (mut admission, mut plan) = (Admission::Accepted, None);
        if awaits_verdict(&job) {
            let (mut snapshot, mut rejection) =
                (self.refresh(now), self.replanning.rejection.take());
            self.add_task(&mut snapshot, &job);
            (admission, plan) = self.judge(&snapshot, &mut job, &mut rejection);
            self.replanning.rejection = rejection;
        }
        self.effects.admission = Some(admission);
        if let Admission::Declined(_) = admission {
            return Ok(());
        }
        if let Some(plan) = plan {
            self.plan = Arc::new(plan);
        }
        job.arrival = arrival(&self.forecast(&job), &job);
        self.remember(job.arrival);
        self.effects.jobs.insert(job.id);
        self.jobs.insert(job.id, job);
        self.unsettle(now, Staleness::Disturbed);
        Ok(())
    }

    /// Refuses a job that could never run.
    fn vet(&self, now: Instant, submission: Submission) -> Result<Job, Refusal> {
        if self.closing.is_some() {
            return Err(Refusal::Closing);
        } else if self.jobs.contains_key(&submission.id) {
            return Err(Refusal::DuplicateJob(submission.id));
        } else if let Some(deadline) = submission.spec.deadline.filter(|&by| by <= now) {
            return Err(Refusal::DeadlinePassed(deadline));
        }
        self.check_shape(&submission.spec, submission.spec.sizes)?;
        let mut job = Job::new(now, submission);
        let forecast = self.forecast(&job);
        self.within_time_limits(now, &job, forecast.clone())?;
        if !has_ways(&forecast) && !self.fleet.is_unknown() {
            return Err(Refusal::NoUsableSize);
        }
        job.transient.forecast = Some(forecast);
        Ok(job)
    }

    /// Returns the plan too, if the job's promise rests on one.
    fn judge(
        &self,
        snapshot: &Snapshot,
        job: &mut Job,
        rejection: &mut Option<Violation>,
    ) -> (Admission, Option<Plan>) {
        let verdict = self.policy.admit(snapshot, job.id).and_then(|plan| {
            let checked = check(snapshot, &plan).map_err(|violation| *rejection = Some(violation));
            checked.map(|()| plan).map_err(|()| EarliestFinish(None))
        });
        let verdict = verdict.map_err(|EarliestFinish(earliest)| {
            EarliestFinish(earliest.map(|earliest| self.with_its_own_slack(job, earliest)))
        });
        job.promise = Some(if verdict.is_ok() { Promise::Made } else { Promise::NotMade });
        match verdict {
            Ok(plan) => (Admission::Accepted, Some(plan)),
            Err(earliest) if job.spec.run_if_late => (Admission::AcceptedLate(earliest), None),
            Err(earliest) => (Admission::Declined(earliest), None),
        }
    }

    fn admit(&mut self, snapshot: &Snapshot, job: JobId) -> Result<Plan, EarliestFinish> {
        let plan = self.policy.admit(snapshot, job)?;
        if self.passes_check(snapshot, &plan) { Ok(plan) } else { Err(EarliestFinish(None)) }
    }

    /// `earliest` has the slack of the deadline that was asked for, and a later one needs more.
    fn with_its_own_slack(&self, job: &Job, earliest: Instant) -> Instant {
        let finish = earliest - self.slack(job, job.spec.deadline);
        let latest = finish + self.slack(job, Some(Instant::NEVER));
        finish + self.slack(job, Some(latest))
    }

    /// With no node yet, nothing can be said against any size.
    pub(super) fn check_shape(&self, spec: &JobSpec, sizes: Sizes) -> Result<(), Refusal> {
        if spec.resize == Resize::Never && sizes.min() != sizes.max() {
            return Err(Refusal::RigidRange(sizes));
        } else if spec.resize == Resize::InPlace && spec.per_node {
            return Err(Refusal::InPlacePerNode);
        }
        let offers = self.fleet.offers(&spec.demand, &self.settings);
        if self.fleet.is_unknown() || offers.iter().any(|o| o.max_ranks >= sizes.min()) {
            return Ok(());
        }
        Err(match self.fleet.refusal(&spec.demand, sizes.min()) {
            Some(placement::Misfit::NoGpus) => Refusal::NoGpus,
            refusal => refusal.map_or(Refusal::NoUsableSize, Refusal::NeverFits),
        })
    }

    fn remember(&mut self, arrival: Option<Arrival>) {
        let Some(arrival) = arrival else { return };
        let arrivals = Arc::make_mut(&mut self.arrivals);
        let outdated = arrivals.partition_point(|old| old.at < arrival.at - ARRIVAL_MEMORY);
        arrivals.drain(..outdated.max((arrivals.len() + 1).saturating_sub(MAX_ARRIVALS)));
        arrivals.push(arrival);
    }

    /// Decides the promises that had to wait, and those that more capacity may have made possible.
    /// Returns whether there were any.
    pub(super) fn retry_admissions(&mut self, now: Instant, capacity_changed: bool) -> bool {
        let open = |job: &&Job| match job.promise {
            Some(Promise::Pending) => job.transient.forecast.as_deref().is_some_and(can_be_judged),
            Some(Promise::NotMade) => capacity_changed && job.spec.deadline > Some(now),
            _ => false,
        };
        let live = self.jobs.values().filter(|job| job.is_live());
        let ids: Vec<_> =
            live.filter(open).map(|job| job.id).take(MAX_RETRIED_ADMISSIONS).collect();
        for &id in &ids {
            self.set_promise(id, Promise::Pending);
            let snapshot = self.refresh(now);
            let verdict = self.admit(&snapshot, id).map(|plan| self.plan = Arc::new(plan));
            self.set_promise(id, if verdict.is_ok() { Promise::Made } else { Promise::NotMade });
        }
        !ids.is_empty()
    }

    pub(super) fn set_promise(&mut self, id: JobId, promise: Promise) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.promise != Some(promise)) {
            job.promise = Some(promise);
            self.effects.jobs.insert(id);
        }
    }

    pub(super) fn resize(&mut self, now: Instant, id: JobId, sizes: Sizes) -> Result<(), Refusal> {
        let job = self.live_job(id)?;
        if job.spec.sizes == sizes {
            return Ok(());
        } else if job.spec.resize == Resize::Never && job.allotment().is_some() {
            return Err(Refusal::AlreadyRunsRigid(id));
        }
        let spec = job.spec.clone();
        self.check_shape(&spec, sizes)?;
        let job = self.live_job(id)?;
        (job.spec.sizes, job.transient.forecast) = (sizes, None);
        // The new range must not be paid for with another job's promise.
        job.promise = job.promise.map(|_| Promise::Pending);
        self.effects.jobs.insert(id);
        self.unsettle(now, Staleness::Disturbed);
        Ok(())
    }

    pub(super) fn cancel(&mut self, now: Instant, id: JobId) -> Result<(), Refusal> {
        self.live_job(id)?.end(now, Outcome::Cancelled);
        self.settle(now, id);
        self.unsettle(now, Staleness::Disturbed);
        Ok(())
    }
}

fn has_ways(forecast: &Forecast) -> bool {
    forecast.phases.iter().all(|phase| !phase.configurations.is_empty())
}

fn awaits_verdict(job: &Job) -> bool {
    job.promise.is_some() && job.transient.forecast.as_deref().is_some_and(can_be_judged)
}

fn can_be_judged(forecast: &Forecast) -> bool {
    forecast.length_known && has_ways(forecast)
}

fn arrival(forecast: &Forecast, job: &Job) -> Option<Arrival> {
    let least_gpu_seconds = forecast.phases.iter().map(|phase| {
        let each_step = phase.configurations.iter().map(|way| way.gpus.as_f64() * way.step_s);
        phase.steps * each_step.fold(f64::INFINITY, f64::min)
    });
    can_be_judged(forecast).then(|| Arrival {
        at: job.submitted,
        gpu_hours: least_gpu_seconds.sum::<f64>() / 3600.0,
        window: job.spec.deadline.map(|deadline| deadline - job.submitted),
    })
}
