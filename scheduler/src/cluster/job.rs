//! A job's record. It is stored as JSON, so a new field needs a default.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::crew::{Crew, Generation};
use super::{Submission, Worker};
use crate::planning::{Allotment, Arrival, Forecast};
use crate::profile::{Declared, Workload};
use crate::{Demand, Instant, JobId, Resize, Sizes, Span, Watts};

/// What the scheduler needs to know of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub sizes: Sizes,
    pub resize: Resize,
    pub demand: Demand,
    pub declared: Declared,
    pub watts_per_gpu: Option<Watts>,
    pub deadline: Option<Instant>,
    /// Otherwise a job whose deadline cannot be promised is declined.
    pub run_if_late: bool,
    pub priority: i32,
    /// The failures that it survives without progress in between.
    pub retries: u32,
    /// One worker on each node, not one for each rank.
    pub per_node: bool,
    /// How long a worker has to stop before it is killed.
    pub stop_grace: Span,
}

impl JobSpec {
    /// A job of unknown length, without a deadline, on whole GPUs of any type.
    pub fn new(sizes: Sizes, resize: Resize) -> Self {
        Self {
            sizes,
            resize,
            demand: Demand::default(),
            declared: Declared::Unknown,
            watts_per_gpu: None,
            deadline: None,
            run_if_late: false,
            priority: 0,
            retries: 2,
            per_node: false,
            stop_grace: Span::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    Queued,
    Running,
    Paused,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed { cause: String, exit_code: Option<i32> },
    Cancelled,
}

/// Where a job with a deadline stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Promise {
    /// Admission waits to learn the job's length, or for nodes. Until then it counts as promised.
    Pending,
    Made,
    /// Made, but the plan in force misses it. A later one may keep it after all.
    Broken,
    NotMade,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub spec: JobSpec,
    pub submitted: Instant,
    pub started: Option<Instant>,
    pub ended: Option<(Instant, Outcome)>,
    /// `None` without a deadline.
    pub promise: Option<Promise>,
    pub workload: Workload,
    /// The last step that the script reported, and its total.
    pub step: Option<u64>,
    pub total_steps: Option<u64>,
    pub arrival: Option<Arrival>,
    /// What trains now. While a resize in place is under way, it lags behind `held`.
    pub working: Option<Allotment>,
    pub(super) failures: Failures,
    pub(super) crew: Crew,
    /// What the wanted workers add up to, and since when.
    pub(super) held: Option<Allotment>,
    pub(super) held_since: Instant,
    /// The size that trained on while `held` was got ready.
    pub(super) size_before: u32,
    /// When its work was found to be done, while its workers still run.
    pub(super) finishing_since: Option<Instant>,
    /// The script cannot use more, whatever its range says.
    pub(super) most_ranks: Option<u32>,
    /// It was to resize in place, but has had its time to join.
    pub(super) never_joined: bool,
    #[serde(skip)]
    pub(super) forecast: Option<Arc<Forecast>>,
    #[serde(skip)]
    pub(super) progress_saved_at: Instant,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Failures {
    pub total: u32,
    /// Since the job last got further than ever before.
    pub in_a_row: u32,
    pub furthest_step: u64,
    /// One fault often takes several workers with it. Those up to this serial have been counted.
    pub counted_serial: u32,
}

/// How long a script may take to join before it is planned as one that never will.
pub(super) const JOIN_TIMEOUT: Span = Span::from_mins(2);
/// How long a job whose work is done may take to exit before a limit or a shutdown stops it.
const FINISH_TIMEOUT: Span = Span::from_secs(10);

impl Job {
    pub(super) fn new(now: Instant, Submission { id, spec, profile }: Submission) -> Self {
        Self {
            id,
            submitted: now,
            started: None,
            ended: None,
            promise: spec.deadline.map(|_| Promise::Pending),
            workload: Workload::new(spec.declared.clone(), profile)
                .with_watts_per_gpu(spec.watts_per_gpu),
            spec,
            step: None,
            total_steps: None,
            arrival: None,
            working: None,
            failures: Failures::default(),
            crew: Crew::default(),
            held: None,
            held_since: now,
            size_before: 0,
            finishing_since: None,
            most_ranks: None,
            never_joined: false,
            forecast: None,
            progress_saved_at: now,
        }
    }

    pub fn state(&self) -> JobState {
        match &self.ended {
            Some((_, Outcome::Succeeded)) => JobState::Succeeded,
            Some((_, Outcome::Failed { .. })) => JobState::Failed,
            Some((_, Outcome::Cancelled)) => JobState::Cancelled,
            None if self.working.is_some() => JobState::Running,
            None if self.started.is_some() && self.spec.resize != Resize::Never => JobState::Paused,
            None => JobState::Queued,
        }
    }

    /// All that may be alive.
    pub fn workers(&self) -> &[Worker] {
        &self.crew.workers
    }

    pub fn generation(&self) -> &Generation {
        &self.crew.generation
    }

    pub fn failures(&self) -> u32 {
        self.failures.total
    }

    pub(super) fn usable_sizes(&self) -> Sizes {
        self.spec.sizes.capped(self.most_ranks.unwrap_or(u32::MAX))
    }

    /// Whether it runs, and cannot change its size without losing work.
    pub(super) fn is_pinned(&self) -> bool {
        self.held.is_some()
            && (self.spec.resize == Resize::Never || self.never_joined || self.crew.finishing)
    }

    /// A script that may yet join would lose its work if it were stopped now.
    pub(super) fn keeps_its_size(&self) -> bool {
        self.is_pinned() || self.join_deadline().is_some()
    }

    /// When a script that was started to resize in place, and has yet to join, runs out of time.
    pub(super) fn join_deadline(&self) -> Option<Instant> {
        let awaited = self.spec.resize == Resize::InPlace && !self.crew.has_joined;
        (awaited && self.held.is_some() && !self.never_joined)
            .then(|| self.held_since + JOIN_TIMEOUT)
    }

    pub(super) fn finish_deadline(&self) -> Option<Instant> {
        self.finishing_since.map(|since| since + FINISH_TIMEOUT)
    }

    /// Whether what runs is what is held, so that measurements say something about `held`.
    pub(super) fn is_steady(&self) -> bool {
        self.held.is_some() && self.held == self.working && !self.crew.finishing
    }

    pub(super) fn end(&mut self, now: Instant, outcome: Outcome) {
        let late = outcome == Outcome::Succeeded && self.spec.deadline.is_some_and(|by| now > by);
        self.promise = self.promise.map(|promise| match promise {
            Promise::NotMade => Promise::NotMade,
            _ if late => Promise::Broken,
            _ if outcome == Outcome::Succeeded => Promise::Made,
            other => other,
        });
        self.ended = Some((now, outcome));
        self.crew.stop_all();
    }

    /// Counts a failure, and ends the job if it was one too many.
    pub(super) fn fail(&mut self, now: Instant, cause: String, exit_code: Option<i32>) {
        self.failures.total += 1;
        self.failures.in_a_row += 1;
        self.failures.counted_serial = self.crew.hired;
        if self.failures.in_a_row > self.spec.retries {
            self.end(now, Outcome::Failed { cause, exit_code });
        }
    }

    /// A wanted worker is gone. The others carry on if they can, and otherwise all start again.
    pub(super) fn close_ranks(&mut self) {
        if self.crew.finishing || self.crew.survivors().next().is_none() {
            self.crew.stop_all();
        }
    }

    /// Brings all that follows from the crew up to date. Returns `working` if that has changed.
    pub(super) fn catch_up(&mut self, now: Instant, restart: Span) -> Option<Option<Allotment>> {
        if self.crew.finishing && self.crew.wanted().next().is_none() {
            self.end(now, Outcome::Succeeded);
        }
        self.finishing_since = self.finishing_since.or(Some(now)).filter(|_| self.crew.finishing);
        self.crew.advance();
        let wanted = self.crew.wanted_allotment();
        if wanted != self.held && !(self.crew.finishing && self.held.is_some()) {
            self.hold(now, wanted, restart);
        }
        let working = match self.crew.survivors().next() {
            _ if self.crew.finishing => self.held.clone(),
            Some(first) => Some(Allotment {
                gpu_type: first.gpu_type.clone(),
                size: self.crew.generation.members.len() as u32,
            }),
            None => self.held.clone(),
        };
        (working != self.working).then(|| {
            self.working.clone_from(&working);
            working
        })
    }

    fn hold(&mut self, now: Instant, allotment: Option<Allotment>, restart: Span) {
        match &allotment {
            Some(allotment) => {
                self.started.get_or_insert(now);
                self.workload.started(now, allotment, restart);
            }
            None => {
                self.workload.stopped(now);
                let keeps_its_work = self.spec.resize == Resize::Restart || self.crew.has_joined;
                if self.ended.is_none() && !keeps_its_work {
                    self.workload.start_over();
                }
            }
        }
        self.size_before = self.crew.survivors().count() as u32;
        (self.held, self.held_since, self.forecast) = (allotment, now, None);
    }
}
