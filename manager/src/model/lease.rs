//! One Slurm job that the manager has submitted: a lease, or its own successor.

use ebbtide_scheduler::{Instant, JobId, Span};
use ebbtide_slurm::{Obstacle, Phase, QueuedJob, Resources};
use serde::{Deserialize, Serialize};

use super::clock;

/// Stands where a pool's name does, in a job's name. No pool can be called so.
pub const SUCCESSOR: &str = "+next";
/// From a job's start until its agent attaches.
const START_UP: Span = Span::from_secs(6);
/// What a wait is taken to last at least, if it is for more than a turn and Slurm gives no estimate.
const LONG_WAIT: Span = Span::from_mins(10);

/// Slurm revises the reasons of pending jobs about once a minute.
const REASON_LAG: Span = Span::from_secs(70);

/// Its own record in the store: a new field is an `Option`, and a renamed one needs a migration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    pub id: u32,
    pub pool: String,
    /// The job for which it was asked for. `None` if it was found in the queue.
    pub job: Option<JobId>,
    pub asked_at: Instant,
    pub nodes: u32,
    /// These three are for each node.
    pub gpu_type: String,
    pub gpus: u32,
    pub resources: Resources,
    pub time_limit: Span,
    /// The least time limit that it takes, and the least that would be of any use.
    pub time_min: Span,
    pub least_time: Span,

    pub stage: Stage,
    /// When its agents should attach.
    pub due: Instant,
    pub has_attached: bool,
    pub has_run_work: bool,
    /// Its wait says nothing about the next one's.
    pub was_obstructed: bool,
    /// Why it ended before the work was done with it.
    pub fault: Option<String>,
    /// The part of its GPU seconds that agents' reports have covered.
    pub metered: f64,
    /// The latest time at which it is known to have run.
    pub last_seen: Instant,

    /// Since when this manager has seen it run, and seen none of the user's other jobs do so.
    #[serde(skip)]
    pub running_since: Option<Instant>,
    #[serde(skip)]
    pub alone_since: Option<Instant>,
    /// A limit on the user holds it back, and no job is left whose end could lift that.
    pub exceeds_user_limit: bool,

    /// The rest is as Slurm last listed it. `state` is empty until it has.
    pub state: String,
    pub reason: Option<String>,
    pub start: Option<Instant>,
    pub end: Option<Instant>,
    pub node_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Awaited,
    Held,
    /// It is released once its work has moved off.
    Unwanted,
    /// Its agents are told to leave. If it is still there at `cancel_at`, it is cancelled.
    Released {
        cancel_at: Instant,
    },
    Ended {
        at: Instant,
    },
}

impl Lease {
    pub fn phase(&self) -> Phase {
        Phase::of(&self.state)
    }

    pub fn is_successor(&self) -> bool {
        self.pool == SUCCESSOR
    }

    pub fn is_wanted(&self) -> bool {
        matches!(self.stage, Stage::Awaited | Stage::Held)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended { .. })
    }

    pub fn total_gpus(&self) -> u32 {
        self.gpus.saturating_mul(self.nodes)
    }

    /// `None` unless it is pending and still wanted.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let is_pending = self.stage == Stage::Awaited && self.phase() == Phase::Pending;
        is_pending.then(|| match self.reason.as_deref() {
            _ if self.exceeds_user_limit => Obstacle::Fault(
                "it alone exceeds a limit on you: ask for less, or have that raised",
            ),
            reason => reason.map_or(Obstacle::Turn, Obstacle::of),
        })
    }

    /// If Slurm will never start it as things are, why, and what to do.
    pub fn blockage(&self) -> Option<String> {
        let (remedy, reason) = (self.obstacle()?.remedy()?, self.reason.as_ref()?);
        Some(format!("Slurm will not start job {} ({reason}); {remedy}", self.id))
    }

    pub fn expected_start(&self) -> Option<Instant> {
        self.start.filter(|_| self.obstacle().is_some())
    }

    pub fn started(&self) -> Option<Instant> {
        self.start.filter(|_| !self.node_names.is_empty())
    }

    /// For how long Slurm has billed it.
    pub fn billed(&self, now: Instant) -> Span {
        let until = self.end.filter(|_| self.phase() != Phase::Running).unwrap_or(now).min(now);
        self.started().map_or(Span::ZERO, |start| (until - start).max(Span::ZERO))
    }

    /// `is_alone` is whether the user runs no job beside the manager's.
    pub fn take_listing(&mut self, now: Instant, job: &QueuedJob, is_alone: bool) {
        self.alone_since =
            self.alone_since.or(Some(now)).filter(|_| is_alone && !self.is_successor());
        self.exceeds_user_limit = job.reason.as_deref().is_some_and(Obstacle::is_limit_on_the_user)
            && self.alone_since.is_some_and(|since| since + REASON_LAG <= now);
        (self.state, self.reason) = (job.state.clone(), job.reason.clone());
        (self.start, self.end) = (job.start.map(clock::instant), job.end.map(clock::instant));
        self.node_names.clone_from(&job.nodes);
        self.was_obstructed |= self.obstacle().is_some_and(|obstacle| obstacle != Obstacle::Turn);
        if self.phase() == Phase::Running {
            self.last_seen = now;
            // A prolog, which Slurm gives as the reason, may take as long as it likes.
            self.running_since = self.running_since.or(Some(now)).filter(|_| job.reason.is_none());
        }
    }

    /// `next_end` is that of the first of the other leases to reach its time limit.
    pub fn estimate_due(
        &self,
        now: Instant,
        usual_wait: Span,
        next_end: Option<Instant>,
    ) -> Instant {
        // The longer it has waited, the longer it is likely to.
        let overdue = |since: Instant| now + ((now - since) * 0.5).max(START_UP);
        match (self.obstacle(), self.start.filter(|&start| start > now)) {
            (None, _) => overdue(self.start.unwrap_or(now)),
            (Some(Obstacle::Size | Obstacle::Fault(_)), _) => Instant::NEVER,
            (_, Some(estimate)) => estimate + START_UP,
            (Some(Obstacle::Turn), _) => overdue(self.asked_at).max(self.asked_at + usual_wait),
            (Some(obstacle), _) => {
                let freed = next_end.filter(|_| obstacle == Obstacle::Limit);
                overdue(self.asked_at).max(freed.unwrap_or(now + LONG_WAIT))
            }
        }
    }

    /// What Slurm says of it, in a clause.
    pub fn status(&self) -> String {
        let Self { id, pool, .. } = self;
        let whose =
            if self.is_successor() { "the successor".into() } else { format!("pool {pool}") };
        let nodes = self.node_names.join(",");
        let state = match (self.phase(), &self.reason) {
            (Phase::Pending, None) => "is pending".into(),
            (Phase::Pending, Some(reason)) => format!("is pending on {reason}"),
            (Phase::Booting, _) => format!("waits for {nodes} to power up"),
            (Phase::Running, _) => format!("runs on {nodes}"),
            (Phase::Completing, _) => "is ending".into(),
            (Phase::Ended, _) => format!("has ended as {}", self.state),
        };
        let outlook = match (self.obstacle().and_then(Obstacle::remedy), self.expected_start()) {
            (Some(remedy), _) => format!(" and will not start; {remedy}"),
            (None, Some(start)) => format!(", and Slurm expects it to start by {start}"),
            (None, None) => String::new(),
        };
        format!("Slurm job {id} ({whose}) {state}{outlook}")
    }
}

/// Slurm's name for the node that a lease's agent calls `NODE+JOBID`.
pub fn host_of(node: &str) -> &str {
    node.rsplit_once('+').map_or(node, |(host, _)| host)
}

/// What the names of an instance's Slurm jobs begin with.
pub fn job_name_prefix(instance_id: &str) -> String {
    format!("ebbtide-{instance_id}-")
}
