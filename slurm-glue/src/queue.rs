//! Submitting, listing and cancelling the user's batch jobs.

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use itertools::Itertools;
use tokio::process::Command;

use crate::{JobId, SlurmError, site, tool};

/// A job that has not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuedJob {
    pub id: JobId,
    pub name: String,
    pub time_limit: Option<Duration>,
}

/// One call for all of the user's jobs. The fields of `--json` change between releases; these do not.
pub async fn queue() -> Result<Vec<QueuedJob>, SlurmError> {
    let mut squeue = outside_the_job("squeue");
    squeue.args(["--me", "--all", "--noheader", "--format=%A|%T|%l|%j"]);
    Ok(tool::run("squeue", squeue).await?.lines().filter_map(queued_job).collect())
}

/// A name is free text, so a line that makes no sense is the rest of someone's name.
fn queued_job(line: &str) -> Option<QueuedJob> {
    let (id, state, limit, name) = line.splitn(4, '|').collect_tuple()?;
    (state != "COMPLETING").then_some(QueuedJob {
        id: JobId(id.parse().ok()?),
        name: name.into(),
        time_limit: site::time_limit(limit),
    })
}

/// Calls `sbatch`. After an error the job may have been submitted all the same.
pub async fn submit(name: &str, arguments: &[String]) -> Result<JobId, SlurmError> {
    let mut sbatch = outside_the_job("sbatch");
    sbatch.arg("--parsable").arg(format!("--job-name={name}")).args(arguments);
    let text = tool::run("sbatch", sbatch).await?;
    // In a federation, the cluster's name follows.
    let id = text.lines().last().and_then(|line| line.split(';').next()?.trim().parse().ok());
    id.map(JobId).ok_or(SlurmError::Unexpected { tool: "sbatch", text })
}

pub async fn cancel(jobs: &[JobId]) -> Result<(), SlurmError> {
    let mut scancel = outside_the_job("scancel");
    // A job that has ended by itself is no error.
    scancel.arg("--quiet").args(jobs.iter().map(JobId::to_string));
    tool::run("scancel", scancel).await.map(drop)
}

/// A job that is submitted from inside another would inherit its shape and its devices, and a
/// user's defaults for `squeue` and `scancel` would hide jobs.
fn outside_the_job(tool: &str) -> Command {
    let mut command = Command::new(tool);
    for name in env::vars_os().map(|(name, _)| name).filter(is_inherited) {
        command.env_remove(name);
    }
    command
}

fn is_inherited(name: &OsString) -> bool {
    let name = name.to_string_lossy();
    let prefixes = ["SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_"];
    prefixes.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("SLURM_CONF")
        || name.ends_with("_VISIBLE_DEVICES")
        || name == "GPU_DEVICE_ORDINAL"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_the_separator_and_an_ending_job_does_not_count() {
        let job = queued_job("12|PENDING|1-00:00:00|a|b").unwrap();
        assert_eq!((job.name.as_str(), job.time_limit), ("a|b", Some(Duration::from_secs(86_400))));
        assert_eq!(queued_job("12|COMPLETING|UNLIMITED|a"), None);
        assert_eq!(queued_job("the rest of a name"), None);
    }
}
