//! The report's sums for each project.

use std::collections::BTreeMap;

use ebbtide_scheduler::energy::{Account, Usage};
use serde::Serialize;

use crate::{Amounts, Record};

#[derive(Debug, Serialize)]
pub struct ProjectLine {
    /// `None` for the jobs that have none.
    pub project: Option<String>,
    pub jobs: usize,
    #[serde(flatten)]
    pub amounts: Amounts,
}

pub(crate) fn lines(record: &Record, accounts: &BTreeMap<Account, Usage>) -> Vec<ProjectLine> {
    let mut sums = BTreeMap::<_, (usize, Usage)>::new();
    for job in &record.jobs {
        let (jobs, usage) = sums.entry(&job.project).or_default();
        *jobs += 1;
        *usage += accounts.get(&Account::Job(job.id)).copied().unwrap_or_default();
    }
    let line = |(project, (jobs, usage)): (&Option<String>, (usize, Usage))| ProjectLine {
        project: project.clone(),
        jobs,
        amounts: usage.into(),
    };
    sums.into_iter().map(line).collect()
}
