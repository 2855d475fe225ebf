//! Running one of Slurm's commands.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

/// Slurm's commands retry a silent controller by themselves, for about as long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("cannot run {tool}: {cause}; put Slurm's commands on the PATH")]
    Missing { tool: &'static str, cause: io::Error },
    #[error("{tool} did not answer within {} s; check the controller with `scontrol ping`", PATIENCE.as_secs())]
    Silent { tool: &'static str },
    #[error("{tool} failed: {message}")]
    Refused { tool: &'static str, message: String },
    #[error("cannot understand {text:?} in the output of {tool}")]
    Unexpected { tool: &'static str, text: String },
}

/// Returns what the command printed.
pub async fn call(tool: &'static str, arguments: &[&str]) -> Result<String, SlurmError> {
    let mut command = Command::new(tool);
    command.args(arguments);
    run(tool, command).await
}

pub async fn run(tool: &'static str, mut command: Command) -> Result<String, SlurmError> {
    command.stdin(Stdio::null()).kill_on_drop(true);
    // Times are otherwise local and without a zone, in a format that users can change.
    command.env("SLURM_TIME_FORMAT", "%s");
    let output = timeout(PATIENCE, command.output())
        .await
        .map_err(|_| SlurmError::Silent { tool })?
        .map_err(|cause| SlurmError::Missing { tool, cause })?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr).trim().into();
        return Err(SlurmError::Refused { tool, message });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
