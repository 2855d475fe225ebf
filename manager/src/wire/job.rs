//! A job's record as people see it.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Job, JobState, Outcome, Promise, Why};
use ebbtide_scheduler::{Instant, JobId, Resize};
use itertools::Itertools;

use super::timestamp;
use crate::home::Home;
use crate::program::Program;

/// All but what only the live cluster knows: the GPUs taken, the plan and the reason for it.
pub fn job(job: &Job, program: &Program, home: &Home, now: Instant) -> v1::Job {
    let (working, outcome) = (job.working.as_ref(), job.ended.as_ref().map(|(_, outcome)| outcome));
    let at_work = job.workers().iter().filter(|worker| working.is_some() && !worker.must_stop());
    v1::Job {
        id: job.id.0,
        name: program.name.clone(),
        state: job_state(job.state()).into(),
        size: working.map_or(0, |working| working.size),
        gpu_type: working.map(|working| working.gpu_type.to_string()).unwrap_or_default(),
        nodes: at_work.map(|worker| worker.node.to_string()).sorted().dedup().collect(),
        sizes: Some(v1::Sizes { min: job.spec.sizes.min(), max: job.spec.sizes.max() }),
        resize: resize_mode(job.spec.resize).into(),
        argv: program.argv.clone(),
        priority: job.spec.priority,
        submitted_at: timestamp(job.submitted),
        started_at: job.started.and_then(timestamp),
        ended_at: job.ended.as_ref().and_then(|&(at, _)| timestamp(at)),
        deadline: job.spec.deadline.and_then(timestamp),
        promise: job.promise.map_or(v1::Promise::Unspecified, promise).into(),
        step: job.step,
        total_steps: job.total_steps,
        fraction_done: match outcome {
            Some(Outcome::Succeeded) => Some(1.0),
            _ => job.workload.fraction_done(now),
        },
        reason: outcome.map(|outcome| Why::Ended(outcome.clone()).to_string()).unwrap_or_default(),
        exit_code: match outcome {
            Some(&Outcome::Failed { exit_code, .. }) => exit_code,
            _ => None,
        },
        failures: job.failures(),
        checkpoint_dir: checkpoint_dir(job.id, program, home),
        ..v1::Job::default()
    }
}

pub fn checkpoint_dir(job: JobId, program: &Program, home: &Home) -> String {
    let default = || home.default_checkpoint_dir(job).to_string_lossy().into();
    program.checkpoint_dir.clone().unwrap_or_else(default)
}

pub fn job_state(state: JobState) -> v1::JobState {
    match state {
        JobState::Queued => v1::JobState::Queued,
        JobState::Running => v1::JobState::Running,
        JobState::Paused => v1::JobState::Paused,
        JobState::Succeeded => v1::JobState::Succeeded,
        JobState::Failed => v1::JobState::Failed,
        JobState::Cancelled => v1::JobState::Cancelled,
    }
}

fn resize_mode(resize: Resize) -> v1::ResizeMode {
    match resize {
        Resize::Never => v1::ResizeMode::Never,
        Resize::InPlace => v1::ResizeMode::InPlace,
        Resize::Restart => v1::ResizeMode::Restart,
    }
}

fn promise(promise: Promise) -> v1::Promise {
    match promise {
        Promise::Pending => v1::Promise::Provisional,
        Promise::Made => v1::Promise::Firm,
        Promise::Broken => v1::Promise::Broken,
        Promise::NotMade => v1::Promise::NotMade,
    }
}
