//! A job as the command line names and shows it.

mod change;
mod json;
mod selector;

pub use change::change_each;
use ebbtide_proto::Word;
use ebbtide_proto::v1::{self, Job, JobState, Promise};
use ebbtide_scheduler::Span;
use itertools::Itertools;
pub use json::{JobJson, StretchJson};
pub use selector::{Selector, ids};

use crate::output;
use crate::time::{self, from_wire};

pub fn has_ended(job: &Job) -> bool {
    matches!(job.state(), JobState::Succeeded | JobState::Failed | JobState::Cancelled)
}

/// `Job 7 (train)`, `Array 8 (sweep)` or `Job 9 (sweep[0])`.
pub fn title(job: &Job) -> String {
    let kind = if job.members.is_some() { "Array" } else { "Job" };
    format!("{kind} {} ({})", job.id, output::plain(&job.full_name()))
}

/// `8 running, 92 queued`.
pub fn members(job: &Job) -> Option<String> {
    let present = job.members?.counts().into_iter().filter(|&(_, count)| count > 0);
    Some(present.map(|(state, count)| format!("{count} {}", state.word())).join(", "))
}

/// Sentences on when a job starts and ends, and on its deadline. `earliest` could be promised.
pub fn outlook(job: &Job, earliest: Option<prost_types::Timestamp>) -> Vec<String> {
    let (mut lines, reason) = (Vec::new(), output::plain(&job.reason));
    let is_soon = |start| from_wire(start) <= time::now() + Span::from_secs(1);
    match (job.state(), job.expected_start) {
        (JobState::Queued | JobState::Paused, Some(start)) if !is_soon(start) => {
            lines.push(format!("Expected to start {}:\n{reason}.", moment(start)));
        }
        (JobState::Queued | JobState::Paused, Some(_)) => lines.push("It starts now.".into()),
        (JobState::Queued | JobState::Paused, None) => {
            lines.push(format!("It cannot start yet: {reason}."))
        }
        (JobState::Running, _) => lines.push(format!("It is {}.", activity(job))),
        _ => lines.push(format!("It has ended: {reason}.")),
    }
    if let Some(deadline) = job.deadline.filter(|_| !has_ended(job)).map(moment) {
        lines.push(match job.promise() {
            Promise::Firm => format!("Promised by {deadline}."),
            Promise::Provisional => {
                format!("Provisionally promised by {deadline}:\n{}.", job.promise_doubt)
            }
            _ => format!("Not promised by {deadline}: it will be as little late as possible."),
        });
    }
    let say = |what: &str, time: Option<_>| time.map(|time| format!("{what} {}.", moment(time)));
    lines.extend(say("The earliest promise would be", earliest));
    lines.extend(say("Expected to finish", job.expected_finish));
    lines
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
        _ if job.held => "held".into(),
        _ => state(job),
    }
}

/// `42%`, `~42%` for an estimate, or `42/100` for an array.
pub fn progress(job: &Job) -> Option<String> {
    if let Some(members) = job.members {
        return Some(format!("{}/{}", members.succeeded, members.total()));
    }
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
