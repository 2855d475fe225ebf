//! Naming a job or an array by its id, its name or `last`, and a member as in `sweep[3]`.

use anyhow::{Context, bail, ensure};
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

pub async fn ids(selectors: &[Selector], source: &mut Source) -> anyhow::Result<Vec<u64>> {
    let mut ids = Vec::new();
    for selector in selectors {
        ids.push(selector.id(source).await?);
    }
    Ok(ids)
}

impl Selector {
    pub async fn id(&self, source: &mut Source) -> anyhow::Result<u64> {
        let member = self.0.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
        let Some((array, Ok(index))) = member.map(|(array, index)| (array, index.parse())) else {
            return self.whole(source).await;
        };
        let array_id = Some(Self(array.into()).whole(source).await?);
        let members = source.jobs(ListJobsRequest { array_id, ..Default::default() }).await?;
        ensure!(!members.is_empty(), "`{array}` is no array, so it has no member {index}");
        let member = members.iter().find(|member| member.array_index == Some(index));
        Ok(member.with_context(|| format!("the array `{array}` has no index {index}"))?.id)
    }

    async fn whole(&self, source: &mut Source) -> anyhow::Result<u64> {
        if let Ok(id) = self.0.parse() {
            return Ok(id);
        }
        let name = Some(self.0.clone()).filter(|name| name != "last").unwrap_or_default();
        let request =
            ListJobsRequest { last: Some(1), name, fold_arrays: true, ..Default::default() };
        self.choose(&source.jobs(request).await?)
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
