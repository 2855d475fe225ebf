//! Submitting, listing, changing and cancelling the user's batch jobs.

use std::time::{Duration, SystemTime};

use itertools::{Itertools, chain};

use crate::{SlurmError, SlurmJobId, host_list, tool};

/// The first field tells these lines from a wrapper's. Those of `--json` change between releases.
const FORMAT: &str = "--format=job|%A|%T|%V|%S|%e|%l|%D|%N|%r|%j";

/// Stands for the state of a job that has ended and that Slurm has forgotten.
pub const UNLISTED: &str = "UNLISTED";

#[derive(Clone, Debug, PartialEq)]
pub struct QueuedJob {
    pub id: SlurmJobId,
    pub name: String,
    /// As Slurm spells it, such as `PENDING`.
    pub state: String,
    pub reason: Option<String>,
    pub submitted: Option<SystemTime>,
    /// For a pending job these are estimates, if Slurm has made any.
    pub start: Option<SystemTime>,
    pub end: Option<SystemTime>,
    pub time_limit: Option<Duration>,
    pub node_count: u32,
    /// Empty until it has started.
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    /// It has its nodes, which are being powered up.
    Booting,
    Running,
    /// Slurm is ending its processes.
    Completing,
    Ended,
}

impl Phase {
    pub fn of(state: &str) -> Self {
        match state {
            "CONFIGURING" => Self::Booting,
            "RUNNING" | "RESIZING" | "SIGNALING" | "STOPPED" | "SUSPENDED" => Self::Running,
            "COMPLETING" | "STAGE_OUT" => Self::Completing,
            "BOOT_FAIL" | "CANCELLED" | "COMPLETED" | "DEADLINE" | "FAILED" | "NODE_FAIL"
            | "OUT_OF_MEMORY" | "PREEMPTED" | "REVOKED" | "TIMEOUT" | UNLISTED => Self::Ended,
            _ => Self::Pending,
        }
    }
}

/// One call for all of the user's jobs. Slurm lists those that have ended for some five minutes.
pub async fn queue() -> Result<Vec<QueuedJob>, SlurmError> {
    let arguments = ["--me", "--all", "--states=all", "--noheader", FORMAT];
    Ok(tool::call("squeue", &arguments).await?.lines().filter_map(queued_job).collect())
}

fn queued_job(line: &str) -> Option<QueuedJob> {
    let (id, state, submitted, start, end, limit, count, nodes, reason, name) =
        line.strip_prefix("job|")?.splitn(10, '|').collect_tuple()?;
    Some(QueuedJob {
        id: SlurmJobId(id.parse().ok()?),
        name: name.into(),
        state: state.into(),
        reason: Some(reason.into()).filter(|reason| reason != "None"),
        submitted: tool::time(submitted),
        start: tool::time(start),
        // For a job without a limit, Slurm shows an end a year ahead.
        end: tool::time(end).filter(|_| limit != "UNLIMITED" || Phase::of(state) == Phase::Ended),
        time_limit: tool::time_limit(limit),
        node_count: count.parse().unwrap_or(1),
        nodes: host_list::names(nodes).unwrap_or_default(),
    })
}

/// Calls `sbatch`. After an error the job may have been submitted all the same.
pub async fn submit(name: &str, arguments: &[String]) -> Result<SlurmJobId, SlurmError> {
    let own = ["--parsable".into(), format!("--job-name={name}")];
    let text = tool::call("sbatch", &[&own, arguments].concat()).await?;
    let answer = text.lines().rev().find_map(|line| {
        let (id, cluster) = line.trim().split_once(';').unwrap_or((line.trim(), ""));
        Some((SlurmJobId(id.parse().ok()?), cluster))
    });
    match answer {
        Some((id, "")) => Ok(id),
        Some((id, cluster)) => {
            let job = [format!("--clusters={cluster}"), format!("--name={name}"), id.to_string()];
            tool::call("scancel", &job).await?;
            let message = format!(
                "it sent the job to the cluster {cluster}, so the job was cancelled. Remove \
                 --clusters, and run the manager on the cluster whose nodes it is to use"
            );
            Err(SlurmError::Refused { tool: "sbatch", message })
        }
        None => Err(SlurmError::Unexpected { tool: "sbatch", text }),
    }
}

/// Asks whether the site would accept a job, without submitting it, and when it might start.
pub async fn try_out(arguments: &[String]) -> Result<Option<SystemTime>, SlurmError> {
    let output = tool::output("sbatch", &[&["--test-only".into()], arguments].concat()).await?;
    let text = String::from_utf8_lossy(&output.stderr);
    Ok(text.split(" to start at ").skip(1).find_map(|rest| tool::time(rest.split(' ').next()?)))
}

/// Spares any job that is not called `name`, whatever its id.
pub async fn cancel(name: &str, jobs: &[SlurmJobId]) -> Result<(), SlurmError> {
    // A job that has ended by itself is no error.
    let options = ["--quiet".into(), format!("--name={name}")];
    let arguments = chain(options, jobs.iter().map(SlurmJobId::to_string)).collect_vec();
    tool::call("scancel", &arguments).await.map(drop)
}

/// Lets pending jobs start in a gap of this length. They keep their places.
pub async fn lower_time_min(jobs: &[SlurmJobId], time_min: Duration) -> Result<(), SlurmError> {
    let (jobs, minutes) = (jobs.iter().join(","), time_min.as_secs().div_ceil(60));
    let arguments = ["update".into(), format!("JobId={jobs}"), format!("TimeMin={minutes}")];
    tool::call("scontrol", &arguments).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_the_separator_and_other_lines_are_passed_over() {
        let job = queued_job("job|12|PENDING|100|N/A|N/A|1-00:00:00|2||Priority|a|b").unwrap();
        assert_eq!((job.name.as_str(), job.reason.as_deref()), ("a|b", Some("Priority")));
        assert_eq!((job.start, job.time_limit), (None, Some(Duration::from_hours(24))));
        assert_eq!(queued_job("Welcome | to | the | cluster"), None);
    }
}
