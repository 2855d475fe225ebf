//! Whether a job can run at all, and whether its deadline can be promised.

use std::sync::Arc;

use super::Planner;
use crate::cluster::{Job, JobSpec, Jobs, Promise, Refusal, View};
use crate::placement::Misfit;
use crate::planning::{Arrival, EarliestFinish, Forecast, Plan, Snapshot, Violation, check};
use crate::{Instant, JobId, Resize, Sizes};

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

/// The answer to a deadline.
pub enum Verdict {
    Promised(Plan),
    TooEarly(EarliestFinish),
    /// The checker turned down the plan that would have kept it.
    Unproven(Violation),
}

impl Verdict {
    pub fn apply(&self, view: View, job: &mut Job) -> Admission {
        job.promise = Some(self.promise());
        let earliest = match self {
            Self::Promised(_) => return Admission::Accepted,
            Self::TooEarly(EarliestFinish(earliest)) => *earliest,
            Self::Unproven(_) => None,
        };
        // It has the slack of the deadline that was asked for, and a later one needs more.
        let earliest = EarliestFinish(earliest.map(|earliest| {
            let finish = earliest - view.slack(job, job.spec.deadline);
            let latest = finish + view.slack(job, Some(Instant::NEVER));
            finish + view.slack(job, Some(latest))
        }));
        if job.spec.run_if_late {
            Admission::AcceptedLate(earliest)
        } else {
            Admission::Declined(earliest)
        }
    }

    fn promise(&self) -> Promise {
        if let Self::Promised(_) = self { Promise::Made } else { Promise::NotMade }
    }
}

impl Planner {
    pub fn judge(&self, snapshot: &Snapshot, job: JobId) -> Verdict {
        match self.policy.admit(snapshot, job) {
            Ok(plan) => {
                check(snapshot, &plan).map_or_else(Verdict::Unproven, |()| Verdict::Promised(plan))
            }
            Err(earliest) => Verdict::TooEarly(earliest),
        }
    }

    /// The plan that would follow from `verdict`.
    pub fn foresee(&self, snapshot: &Snapshot, verdict: Option<Verdict>) -> Plan {
        if let Some(Verdict::Promised(plan)) = verdict {
            plan
        } else {
            self.policy.repair(snapshot)
        }
    }

    pub fn take_verdict(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::Promised(plan) => self.plan = Arc::new(plan),
            Verdict::TooEarly(_) => {}
            Verdict::Unproven(violation) => self.rejection = Some(violation),
        }
    }

    /// Decides the promises that had to wait, and those that more capacity may have made possible.
    pub(super) fn retry_admissions(&mut self, snapshot: &mut Snapshot, jobs: &mut Jobs) {
        let retries_declined = std::mem::take(&mut self.retries_declined);
        let open = jobs.live().enumerate().filter(|(_, job)| match job.promise {
            Some(Promise::Pending) => can_be_judged(job),
            Some(Promise::NotMade) => retries_declined && job.spec.deadline > Some(snapshot.now),
            _ => false,
        });
        let open: Vec<_> =
            open.map(|(task, job)| (task, job.id)).take(MAX_RETRIED_ADMISSIONS).collect();
        for (task, id) in open {
            snapshot.tasks[task].promised = true;
            let verdict = self.judge(snapshot, id);
            snapshot.tasks[task].promised = verdict.promise() == Promise::Made;
            jobs.set_promise(id, verdict.promise());
            self.take_verdict(verdict);
            snapshot.plan = self.plan.clone();
        }
    }
}

impl View<'_> {
    /// Refuses a job that could never run.
    pub fn vet(self, mut job: Job) -> Result<Job, Refusal> {
        if let Some(deadline) = job.spec.deadline.filter(|&by| by <= self.now) {
            return Err(Refusal::DeadlinePassed(deadline));
        }
        self.check_sizes(&job.spec, job.spec.sizes)?;
        let forecast = self.forecast(&job);
        self.provisioner.within_time_limits(self, &job, forecast.clone())?;
        if !can_run(&forecast) && !self.nodes.is_unknown() {
            return Err(Refusal::NoUsableSize);
        }
        job.transient.forecast = Some(forecast);
        Ok(job)
    }

    /// With no node yet, nothing can be said against any size.
    pub fn check_sizes(self, spec: &JobSpec, sizes: Sizes) -> Result<(), Refusal> {
        if spec.resize == Resize::Never && sizes.min() != sizes.max() {
            return Err(Refusal::RigidRange(sizes));
        } else if spec.resize == Resize::InPlace && spec.per_node {
            return Err(Refusal::InPlacePerNode);
        }
        let offers = self.nodes.offers(&spec.demand, self.settings);
        if self.nodes.is_unknown() || offers.iter().any(|offer| offer.max_ranks >= sizes.min()) {
            return Ok(());
        }
        Err(match self.nodes.misfit(&spec.demand, sizes.min()) {
            Some(Misfit::NoGpus) => Refusal::NoGpus,
            misfit => misfit.map_or(Refusal::NoUsableSize, Refusal::NeverFits),
        })
    }
}

fn can_run(forecast: &Forecast) -> bool {
    forecast.phases.iter().all(|phase| !phase.configurations.is_empty())
}

pub fn can_be_judged(job: &Job) -> bool {
    job.transient.forecast.as_ref().is_some_and(|it| it.length_known && can_run(it))
}

pub fn arrival(forecast: &Forecast, job: &Job) -> Option<Arrival> {
    let min_gpu_seconds = forecast.phases.iter().map(|phase| {
        let each_step = phase.configurations.iter().map(|it| it.gpus.as_f64() * it.step_s);
        phase.steps * each_step.fold(f64::INFINITY, f64::min)
    });
    can_be_judged(job).then(|| Arrival {
        at: job.submitted,
        gpu_hours: min_gpu_seconds.sum::<f64>() / 3600.0,
        window: job.spec.deadline.map(|deadline| deadline - job.submitted),
    })
}
