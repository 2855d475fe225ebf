//! Naming a job by its id, its name or `last`.

use anyhow::{Context, bail};
use ebbtide_proto::v1::{Job, ListJobsRequest};
use itertools::Itertools;

use crate::source::Source;

#[derive(Clone, Debug)]
pub struct Selector(String);

impl From<String> for Selector {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Selector {
    pub async fn id(&self, source: &mut Source) -> anyhow::Result<u64> {
        if let Ok(id) = self.0.parse() {
            return Ok(id);
        }
        let name = Some(self.0.clone()).filter(|name| name != "last").unwrap_or_default();
        self.choose(
            &source.jobs(ListJobsRequest { active_only: false, last: Some(1), name }).await?,
        )
    }

    /// A name means the one job of that name that has not ended, or else the latest.
    fn choose(&self, jobs: &[Job]) -> anyhow::Result<u64> {
        let Self(name) = self;
        if name == "last" {
            return jobs.iter().map(|job| job.id).max().context("no job has been submitted yet");
        }
        let named = || jobs.iter().filter(|job| job.name == *name);
        match named().filter(|job| !super::has_ended(job)).map(|job| job.id).at_most_one() {
            Ok(active) => active
                .or(named().map(|job| job.id).max())
                .with_context(|| format!("no job is named `{name}`; `ebbtide jobs` lists them")),
            Err(mut ids) => bail!("jobs {} are all named `{name}`; give an id", ids.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_proto::v1::JobState::{Failed, Running};

    use super::*;

    #[test]
    fn a_name_never_picks_one_of_several_live_jobs() {
        let jobs = [(1, "a", Running), (2, "a", Failed), (3, "b", Running), (4, "b", Running)].map(
            |(id, name, state)| Job {
                id,
                name: name.into(),
                state: state.into(),
                ..Job::default()
            },
        );
        let choose = |name: &str| Selector(name.into()).choose(&jobs);
        assert_eq!(choose("a").unwrap(), 1);
        assert_eq!(choose("last").unwrap(), 4);
        assert!(choose("b").unwrap_err().to_string().contains("3, 4"));
        assert!(choose("c").is_err());
    }
}
