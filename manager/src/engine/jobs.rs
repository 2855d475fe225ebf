//! The jobs' ids and programs. The rest of a job is the scheduler's.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use ebbtide_scheduler::cluster::{Admission, Event, Job, JobSpec, JobState, Quote, Submission};
use ebbtide_scheduler::planning::EarliestFinish;
use ebbtide_scheduler::profile::Profile;
use ebbtide_scheduler::{Instant, JobId};

use super::{Core, Error};
use crate::model::{EventKind, Program, Subject};
use crate::state_folder::StateFolder;
use crate::store::{Store, StoreError, StoredJob, Write};

/// The id of a job that was taken, and the soonest promise if its deadline could not be one.
pub type Verdict = (Option<JobId>, Option<Instant>);

const ENDED_SINCE: &str =
    "ended after the store's backup was made, and now shows as cancelled; its log is whole";
const ENVIRONMENT_LOST: &str = "is cancelled, since its file in environments/ is lost; `ebbtide \
    rerun` resumes it with your present environment";

pub struct Jobs {
    /// Of the jobs that are not retired.
    programs: HashMap<JobId, Arc<Program>>,
    last_id: JobId,
    /// Live in the store, but the state folder shows why they must not run.
    outdated: Vec<(JobId, &'static str)>,
}

impl Jobs {
    /// Also returns the jobs for the scheduler. [`Self::reconcile`] must follow.
    pub(super) async fn load(
        store: &Store,
        folder: &StateFolder,
    ) -> Result<(Self, Vec<Job>), StoreError> {
        let (mut programs, mut jobs, mut outdated) = (HashMap::new(), Vec::new(), Vec::new());
        for StoredJob { job, program, environment_file } in store.live_jobs().await? {
            let environment =
                environment_file.map(|name| folder.environment(&name)).transpose()?.flatten();
            if job.is_live() && folder.has_ended(job.id) {
                outdated.push((job.id, ENDED_SINCE));
            } else if job.is_live() && environment.is_none() {
                outdated.push((job.id, ENVIRONMENT_LOST));
            }
            let environment = environment.unwrap_or_default();
            programs.insert(job.id, Arc::new(Program { environment, ..program }));
            jobs.push(job);
        }
        // A crash or a failed commit may have left some behind.
        store.delete_unused_environments(folder.environment_files()?).await?;
        Ok((Self { programs, last_id: store.last_job_id().await?, outdated }, jobs))
    }

    /// A store that was put back from a backup must run no job again, and give out no id again.
    pub(super) fn reconcile(&mut self, core: &mut Core) -> Result<(), StoreError> {
        for (id, why) in mem::take(&mut self.outdated) {
            let Some(job) = core.cluster.job(id) else { continue };
            let (subject, message) = self.about(job, why);
            core.announce_about(subject, EventKind::JobEnded, message);
            core.notify(Event::Cancel(id));
        }
        let folder = &core.context.folder;
        self.last_id = self.last_id.max(folder.last_job_id());
        Ok(folder.set_last_job_id(self.last_id)?)
    }

    pub fn count(&self) -> usize {
        self.programs.len()
    }

    pub fn program(&self, id: JobId) -> Option<&Program> {
        self.programs.get(&id).map(Arc::as_ref)
    }

    pub fn bundles(&self) -> BTreeSet<String> {
        self.programs.values().filter_map(|program| program.setup.bundle.clone()).collect()
    }

    pub fn submit(
        &mut self,
        core: &mut Core,
        spec: JobSpec,
        program: Program,
        profile: Option<Profile>,
    ) -> Result<Verdict, Error> {
        // The first try may be in this very turn, where the store cannot know of it.
        if let Some(key) = &program.idempotency_key {
            let mut programs = self.programs.iter();
            if let Some((&id, _)) = programs.find(|(_, p)| p.idempotency_key.as_ref() == Some(key))
            {
                return Ok((Some(id), None));
            }
        }
        let limit = core.config().jobs.queue_limit;
        if self.programs.len() >= limit {
            return Err(Error::QueueFull(limit));
        }
        let id = self.next_id();
        core.handle(Event::Submit(Submission { id, spec, profile }.into()))?;
        let earliest = core.effects.admission.and_then(earliest_promise);
        let Some(job) = core.cluster.job(id).cloned() else { return Ok((None, earliest)) };
        let program = Arc::new(program);
        self.programs.insert(id, program.clone());
        self.last_id = id;
        let (subject, message) = self.about(&job, "was submitted");
        core.announce_about(subject, EventKind::JobSubmitted, message);
        core.write(Write::NewJob(job.into(), program));
        Ok((Some(id), earliest))
    }

    pub fn quote(
        &self,
        core: &Core,
        spec: JobSpec,
        profile: Option<Profile>,
    ) -> Result<Quote, Error> {
        Ok(core.cluster.quote(core.now, Submission { id: self.next_id(), spec, profile })?)
    }

    fn next_id(&self) -> JobId {
        JobId(self.last_id.0 + 1)
    }

    /// The subject and the message of an event.
    pub(super) fn about(&self, job: &Job, predicate: &str) -> (Subject, String) {
        let name = self.program(job.id).map(|program| program.name.clone()).unwrap_or_default();
        let message = format!("job {} ({name}) {predicate}", job.id);
        (Subject::Job { id: job.id, name, state: job.state() }, message)
    }

    /// Has what this turn did to jobs stored.
    pub(super) fn save(&self, Core { cluster, effects, writes, .. }: &mut Core) {
        let changed = effects.jobs.iter().filter_map(|&id| cluster.job(id));
        writes.extend(changed.map(|job| Write::Job(job.clone().into())));
        for job in &effects.retired {
            writes.push(Write::Retire(job.clone().into()));
            writes.extend(self.learned_profile(job));
        }
        writes.extend(effects.size_changes.iter().cloned().map(Write::SizeChange));
    }

    fn learned_profile(&self, job: &Job) -> Option<Write> {
        let name = self.program(job.id)?.profile.clone()?;
        let profile = job.workload.profile().filter(|_| job.state() == JobState::Succeeded)?;
        Some(Write::Profile { name, profile })
    }

    pub(super) fn forget(&mut self, retired: &[Job]) {
        for job in retired {
            self.programs.remove(&job.id);
        }
    }
}

pub fn earliest_promise(admission: Admission) -> Option<Instant> {
    match admission {
        Admission::Accepted => None,
        Admission::AcceptedLate(EarliestFinish(at)) | Admission::Declined(EarliestFinish(at)) => at,
    }
}
