//! Submitting jobs and describing them.

use std::sync::Arc;

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Admission, Event, Job, JobSpec, JobState, Submission};
use ebbtide_scheduler::planning::EarliestFinish;
use ebbtide_scheduler::profile::Profile;
use ebbtide_scheduler::{Instant, JobId};
use tonic::Status;

use super::State;
use crate::program::Program;
use crate::store::Write;
use crate::wire::{self, timestamp};

/// The id of a job that was taken, and the soonest promise if its deadline could not be one.
pub type Verdict = (Option<JobId>, Option<Instant>);

impl State {
    pub fn submit(
        &mut self,
        spec: JobSpec,
        program: Program,
        profile: Option<Profile>,
    ) -> Result<Verdict, Status> {
        // The first try may be in this very batch, where the store cannot know of it.
        if let Some(key) = &program.idempotency_key {
            let mut programs = self.programs.iter();
            if let Some((&id, _)) = programs.find(|(_, p)| p.idempotency_key.as_ref() == Some(key))
            {
                return Ok((Some(id), None));
            }
        }
        let limit = self.around.config().jobs.queue_limit;
        if self.programs.len() >= limit {
            return Err(Status::resource_exhausted(format!(
                "{limit} jobs are waiting or running, which is the limit; wait for some to end, \
                 or raise `jobs.queue_limit`"
            )));
        }
        let id = JobId(self.last_job_id.0 + 1);
        self.handle(Event::Submit(Submission { id, spec, profile }.into()))?;
        let earliest = self.effects.admission.and_then(earliest_promise);
        let Some(job) = self.cluster.job(id) else { return Ok((None, earliest)) };
        let program = Arc::new(program);
        self.writes.push(Write::NewJob(job.clone().into(), program.clone()));
        self.programs.insert(id, program);
        self.last_job_id = id;
        self.news.submitted.push(id);
        Ok((Some(id), earliest))
    }

    pub fn quote(
        &mut self,
        spec: JobSpec,
        program: &Program,
        profile: Option<Profile>,
    ) -> Result<v1::SubmitResponse, Status> {
        let submission = Submission { id: JobId(self.last_job_id.0 + 1), spec, profile };
        let quote = self.cluster.quote(self.now, submission).map_err(wire::refusal)?;
        let job = v1::Job {
            id: 0,
            expected_finish: quote.expected_finish.and_then(timestamp),
            checkpoint_dir: program.checkpoint_dir.clone().unwrap_or_default(),
            ..self.describe(&quote.job, program)
        };
        Ok(v1::SubmitResponse {
            job: Some(job).filter(|_| !matches!(quote.admission, Admission::Declined(_))),
            earliest_promise: earliest_promise(quote.admission).and_then(timestamp),
        })
    }

    /// `None` if the job is retired, or never was.
    pub fn live_job(&self, id: JobId) -> Option<v1::Job> {
        Some(self.describe(self.cluster.job(id)?, self.programs.get(&id)?))
    }

    /// [`Self::live_job`] with its reason, which takes a look at the whole plan.
    pub fn explained_job(&mut self, id: JobId) -> Option<v1::Job> {
        let reason = self.cluster.why(self.now, id)?.to_string();
        Some(v1::Job { reason, ..self.live_job(id)? })
    }

    pub fn live_jobs(&self) -> Vec<v1::Job> {
        let jobs = self.cluster.jobs();
        jobs.filter_map(|job| Some(self.describe(job, self.programs.get(&job.id)?))).collect()
    }

    /// What is left of the job's plan before `until`.
    pub fn planned_stretches(&self, job: &Job, until: Instant) -> Vec<v1::Stretch> {
        let stretches = self.cluster.plan().segments(job.id).iter();
        let ahead =
            stretches.filter(|s| job.ended.is_none() && s.end > self.now && s.start < until);
        ahead
            .map(|stretch| v1::Stretch {
                job: job.id.0,
                start: timestamp(stretch.start.max(self.now)),
                end: timestamp(stretch.end),
                gpu_type: stretch.allotment.gpu_type.to_string(),
                size: stretch.allotment.size,
                gpus: self.cluster.gpus_taken(job, &stretch.allotment).as_f64(),
            })
            .collect()
    }

    fn describe(&self, job: &Job, program: &Program) -> v1::Job {
        let working = job.working.as_ref();
        let mut described = v1::Job {
            gpus: working.map_or(0.0, |working| self.cluster.gpus_taken(job, working).as_f64()),
            expected_finish: self.cluster.expected_finish(job).and_then(timestamp),
            ..wire::job(job, program, &self.around.home, self.now)
        };
        if matches!(described.promise(), v1::Promise::Firm | v1::Promise::Provisional)
            && let Some(doubt) = self.cluster.doubt(job)
        {
            described.set_promise(v1::Promise::Provisional);
            described.promise_doubt = doubt.to_string();
        }
        described
    }

    /// What a job that has just retired has taught.
    pub(super) fn lesson_of(&self, job: &Job) -> Option<Write> {
        let name = self.programs.get(&job.id)?.profile.clone()?;
        let profile = job.workload.profile().filter(|_| job.state() == JobState::Succeeded)?;
        Some(Write::Profile { name, profile })
    }
}

fn earliest_promise(admission: Admission) -> Option<Instant> {
    match admission {
        Admission::Accepted => None,
        Admission::AcceptedLate(EarliestFinish(at)) | Admission::Declined(EarliestFinish(at)) => at,
    }
}
