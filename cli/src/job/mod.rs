//! A job as the command line names and shows it.

mod json;
mod selector;

use ebbtide_proto::Word;
use ebbtide_proto::v1::{self, Job, JobState, Promise};
pub use json::{JobJson, StretchJson};
pub use selector::Selector;

use crate::output;
use crate::time::{self, from_wire};

pub fn has_ended(job: &Job) -> bool {
    matches!(job.state(), JobState::Succeeded | JobState::Failed | JobState::Cancelled)
}

/// `Job 7 (train)`.
pub fn title(job: &Job) -> String {
    format!("Job {} ({})", job.id, output::plain(&job.name))
}

pub fn state(job: &Job) -> String {
    job.state().word()
}

/// `4` or `1..8`.
pub fn sizes(job: &Job) -> String {
    match job.sizes.unwrap_or_default() {
        v1::Sizes { min, max } if min == max => min.to_string(),
        v1::Sizes { min, max } => format!("{min}..{max}"),
    }
}

/// `running on 4 GPUs`, or `paused`.
pub fn activity(job: &Job) -> String {
    match job.state() {
        JobState::Running if job.size == 0 => "starting".into(),
        JobState::Running if job.gpus == 0.0 => "running without a GPU".into(),
        JobState::Running => format!("running on {}", output::count(job.gpus, "GPU")),
        _ => state(job),
    }
}

/// `42%`, or `~42%` for an estimate.
pub fn progress(job: &Job) -> Option<String> {
    let estimate = if job.step.is_none() && job.state() != JobState::Succeeded { "~" } else { "" };
    let percent = job.fraction_done.map(|done| format!("{estimate}{}%", (done * 100.0).floor()));
    percent.or(job.step.map(|step| format!("step {step}")))
}

/// What became of the deadline, in a word or two.
pub fn promise(job: &Job) -> Option<&'static str> {
    let deadline = from_wire(job.deadline?);
    let on_time = job.ended_at.is_some_and(|end| from_wire(end) <= deadline);
    match (job.state(), job.promise()) {
        (JobState::Succeeded, _) => Some(if on_time { "kept" } else { "missed" }),
        (JobState::Failed | JobState::Cancelled, _) | (_, Promise::Unspecified) => None,
        (_, Promise::Firm) => Some("promised"),
        (_, Promise::Provisional) => Some("provisional"),
        (_, Promise::NotMade) => Some("not promised"),
        (_, Promise::Broken) => Some("will be missed"),
    }
}

/// `Fri 2026-12-25 18:00:00 CET (in 6h)`.
pub fn moment(timestamp: prost_types::Timestamp) -> String {
    let instant = from_wire(timestamp);
    format!("{} ({})", time::local(instant), time::from_now(instant))
}
