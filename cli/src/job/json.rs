//! The JSON form of a job. Fields may be added, and are never renamed or removed.

use std::collections::BTreeMap;

use ebbtide_proto::Word;
use ebbtide_proto::v1::{Job, Promise, Stretch};
use serde::Serialize;

use crate::output::{self, Number};
use crate::time::rfc3339;

#[derive(Serialize)]
pub struct JobJson<'a> {
    /// Absent in a dry run.
    id: Option<u64>,
    name: &'a str,
    project: Option<&'a str>,
    state: String,
    gpus: Number,
    size: u32,
    min_size: u32,
    max_size: u32,
    resize: String,
    gpu_type: Option<&'a str>,
    narrowed: Option<&'a str>,
    nodes: &'a [String],
    command: &'a [String],
    priority: i32,
    submitted_at: Option<String>,
    started_at: Option<String>,
    ended_at: Option<String>,
    deadline: Option<String>,
    promise: Option<String>,
    promise_doubt: Option<&'a str>,
    expected_finish: Option<String>,
    step: Option<u64>,
    total_steps: Option<u64>,
    fraction_done: Option<f64>,
    reason: Option<&'a str>,
    exit_code: Option<i32>,
    failures: u32,
    checkpoint_dir: Option<&'a str>,
    eligible_at: Option<String>,
    expected_start: Option<String>,
    after: &'a [u64],
    now: bool,
    held: bool,
    array_id: Option<u64>,
    array_index: Option<u32>,
    members: Option<BTreeMap<String, u32>>,
}

impl<'a> From<&'a Job> for JobJson<'a> {
    fn from(job: &'a Job) -> Self {
        let sizes = job.sizes.unwrap_or_default();
        let has_promise = job.promise() != Promise::Unspecified;
        Self {
            id: (job.id != 0).then_some(job.id),
            name: &job.name,
            project: output::given(&job.project),
            state: super::state(job),
            gpus: Number(job.gpus),
            size: job.size,
            min_size: sizes.min,
            max_size: sizes.max,
            resize: job.resize().word(),
            gpu_type: output::given(&job.gpu_type),
            narrowed: output::given(&job.narrowed),
            nodes: &job.nodes,
            command: &job.argv,
            priority: job.priority,
            submitted_at: rfc3339(job.submitted_at),
            started_at: rfc3339(job.started_at),
            ended_at: rfc3339(job.ended_at),
            deadline: rfc3339(job.deadline),
            promise: has_promise.then(|| job.promise().word()),
            promise_doubt: output::given(&job.promise_doubt),
            expected_finish: rfc3339(job.expected_finish),
            step: job.step,
            total_steps: job.total_steps,
            fraction_done: job.fraction_done,
            reason: output::given(&job.reason),
            exit_code: job.exit_code,
            failures: job.failures,
            checkpoint_dir: output::given(&job.checkpoint_dir),
            eligible_at: rfc3339(job.eligible_at),
            expected_start: rfc3339(job.expected_start),
            after: &job.after,
            now: job.now,
            held: job.held,
            array_id: job.array_id,
            array_index: job.array_index,
            members: job
                .members
                .map(|it| it.counts().map(|(state, count)| (state.word(), count)).into()),
        }
    }
}

#[derive(Serialize)]
pub struct StretchJson<'a> {
    start: Option<String>,
    end: Option<String>,
    size: u32,
    gpus: Number,
    gpu_type: &'a str,
}

impl<'a> From<&'a Stretch> for StretchJson<'a> {
    fn from(stretch: &'a Stretch) -> Self {
        Self {
            start: rfc3339(stretch.start),
            end: rfc3339(stretch.end),
            size: stretch.size,
            gpus: Number(stretch.gpus),
            gpu_type: &stretch.gpu_type,
        }
    }
}
