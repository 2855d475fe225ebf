//! What a report is made from.

use std::collections::BTreeMap;
use std::fmt;

use ebbtide_scheduler::energy::{Account, Usage, UsageRow};
use ebbtide_scheduler::{Instant, JobId, Signal};
use serde::Serialize;

use crate::{Deadlines, RestrictionLine};

/// What happened in `from..until`.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub from: Instant,
    pub until: Instant,
    pub currency: Option<String>,
    /// Whether any of the GPUs were made up.
    pub simulated: bool,
    /// The size of the cluster.
    pub gpus: f64,
    pub usage: Vec<UsageRow>,
    pub jobs: Vec<JobRecord>,
    pub held: Vec<Held>,
    pub restrictions: Vec<RestrictionLine>,
    /// As `usage` was charged: with fees and PUE.
    pub price: Option<Signal>,
    pub carbon: Option<Signal>,
}

#[derive(Clone, Debug)]
pub struct JobRecord {
    pub id: JobId,
    pub name: String,
    pub project: Option<String>,
    pub state: JobState,
    pub submitted: Instant,
    /// From when no hold and no other job kept it from starting.
    pub eligible: Instant,
    pub ended: Option<Instant>,
    pub deadline: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Queued,
    Running,
    Paused,
    Succeeded,
    Failed,
    Cancelled,
    /// Only a simulation keeps the jobs that it declines.
    Declined,
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A time during which a job held some capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Held {
    pub job: JobId,
    pub start: Instant,
    pub end: Instant,
    pub gpus: f64,
}

impl Held {
    pub(crate) fn gpu_hours(&self) -> f64 {
        self.gpus * (self.end - self.start).hours()
    }
}

/// Whether a deadline was met, and when that became certain.
pub(crate) struct Verdict {
    pub at: Instant,
    pub met: bool,
}

impl JobRecord {
    /// The verdict as it stood at `now`. A job that failed has missed its deadline.
    pub(crate) fn verdict(&self, now: Instant) -> Option<Verdict> {
        let deadline = self.deadline?;
        match (self.state, self.ended.filter(|&ended| ended <= deadline.min(now))) {
            (JobState::Declined, _) | (JobState::Cancelled, Some(_)) => None,
            (state, Some(at)) => Some(Verdict { at, met: state == JobState::Succeeded }),
            (_, None) => (deadline < now).then_some(Verdict { at: deadline, met: false }),
        }
    }
}

impl Record {
    pub(crate) fn total(&self) -> Usage {
        self.usage.iter().map(|row| row.usage).sum()
    }

    pub(crate) fn accounts(&self) -> BTreeMap<Account, Usage> {
        let mut accounts = BTreeMap::<_, Usage>::new();
        for row in &self.usage {
            *accounts.entry(row.account).or_default() += row.usage;
        }
        accounts
    }

    /// Those reached within the record's time, so that neighbouring reports count none twice.
    pub(crate) fn verdicts(&self) -> impl Iterator<Item = Verdict> {
        let verdicts = self.jobs.iter().filter_map(|job| job.verdict(self.until));
        verdicts.filter(|verdict| verdict.at >= self.from)
    }

    pub(crate) fn deadlines(&self) -> Deadlines {
        let mut deadlines = Deadlines::default();
        self.verdicts().for_each(|verdict| deadlines.count(verdict.met));
        deadlines
    }

    /// The jobs that were submitted and succeeded within the record's time, with their ends.
    pub(crate) fn completed(&self) -> impl Iterator<Item = (&JobRecord, Instant)> {
        let jobs = self.jobs.iter();
        jobs.filter(|job| job.state == JobState::Succeeded && job.submitted >= self.from)
            .filter_map(|job| Some((job, job.ended.filter(|&ended| ended <= self.until)?)))
    }
}
