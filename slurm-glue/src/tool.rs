//! Running one of Slurm's commands.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Output, Stdio};
use std::time::{Duration, SystemTime};

use backon::Retryable;
use tokio::process::Command;
use tokio::time::timeout;

use crate::environment;

/// Slurm's commands retry a silent controller by themselves, for about as long.
const TIMEOUT: Duration = Duration::from_secs(60);
const CRASHED: &str = "it was killed by signal";

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("cannot run {tool}: {cause}; put Slurm's commands on the PATH")]
    Missing { tool: &'static str, cause: io::Error },
    #[error("{tool} did not answer within {} s; check the controller with `scontrol ping`", TIMEOUT.as_secs())]
    Silent { tool: &'static str },
    #[error("{tool} failed: {message}")]
    Refused { tool: &'static str, message: String },
    #[error("cannot understand {text:?} in the output of {tool}")]
    Unexpected { tool: &'static str, text: String },
}

impl SlurmError {
    /// Whether the site keeps the answer from users, as with `PrivateData=nodes`.
    pub fn is_denial(&self) -> bool {
        self.says(&["permission denied"])
    }

    /// A site's wrapper passes the crash on in its shell's words.
    pub(crate) fn is_crash(&self) -> bool {
        self.says(&[CRASHED, "Segmentation fault"])
    }

    /// Whether `sbatch` has refused a job for its nodes, CPUs, memory or GPUs.
    pub fn is_about_size(&self) -> bool {
        self.says(&[
            "PerJob",
            "PerNode",
            "Node count",
            "node configuration",
            "Memory",
            "processors",
        ])
    }

    /// Whether the same query may work in a moment.
    fn is_transient(&self) -> bool {
        !(matches!(self, Self::Missing { .. })
            || self.is_denial()
            || self.says(&["Invalid job id"]))
    }

    fn says(&self, phrases: &[&str]) -> bool {
        matches!(self, Self::Refused { message, .. } if phrases.iter().any(|it| message.contains(it)))
    }

    /// Whether Slurm itself said no, so that the same call would fail again.
    pub fn is_verdict(&self) -> bool {
        let out_of_reach = ["Unable to contact", "timed out", "Zero Bytes", "temporarily", CRASHED];
        matches!(self, Self::Refused { .. }) && !self.says(&out_of_reach)
    }
}

/// Returns what the command printed. A site's wrapper may add lines of its own.
pub async fn call(
    tool: &'static str,
    arguments: &[impl AsRef<OsStr>],
) -> Result<String, SlurmError> {
    Ok(String::from_utf8_lossy(&output(tool, arguments).await?.stdout).into())
}

pub async fn output(
    tool: &'static str,
    arguments: &[impl AsRef<OsStr>],
) -> Result<Output, SlurmError> {
    let mut command = Command::new(tool);
    environment::clean(command.args(arguments)).stdin(Stdio::null()).kill_on_drop(true);
    // Times are otherwise local and without a zone, in a format that users can change.
    command.env("SLURM_TIME_FORMAT", "%s");
    let output = timeout(TIMEOUT, command.output())
        .await
        .map_err(|_| SlurmError::Silent { tool })?
        .map_err(|cause| SlurmError::Missing { tool, cause })?;
    if !output.status.success() {
        let message = match output.status.signal() {
            Some(signal) => format!("{CRASHED} {signal}"),
            None => {
                let (text, prefix) =
                    (String::from_utf8_lossy(&output.stderr), format!("{tool}: error: "));
                text.trim()
                    .lines()
                    .map(|line| line.trim_start_matches(&prefix))
                    .collect::<Vec<_>>()
                    .join("; ")
            }
        };
        return Err(SlurmError::Refused { tool, message });
    }
    Ok(output)
}

/// For a query without whose answer a whole allocation would be lost.
pub async fn retried<T, F>(query: impl FnMut() -> F) -> Result<T, SlurmError>
where
    F: Future<Output = Result<T, SlurmError>>,
{
    query
        .retry([1, 2, 5, 10, 20].map(Duration::from_secs).into_iter())
        .when(SlurmError::is_transient)
        .notify(|error, delay| tracing::warn!("{error}; trying again in {} s", delay.as_secs()))
        .await
}

/// The value of `key` in a line of `scontrol show`.
pub fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// Reads `30:00`, `12:00:00` or `2-00:00:00`. `None` for `UNLIMITED`.
pub fn time_limit(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(unit * u64::from(part.parse::<u32>().ok()?)));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

/// Reads a time as [`call`] has Slurm print it. `None` for `N/A` or `Unknown`.
pub fn time(text: &str) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(text.parse::<u32>().ok()?.into()))
}
