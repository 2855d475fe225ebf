//! Running the site's command when something happens.

use std::process::Stdio;
use std::time::Duration;

use ebbtide_proto::Word;
use ebbtide_proto::v1::Event;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::process::Command;

use crate::journal::Kind;
use crate::state::Surroundings;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The `[hook]` table of `ebbtide.toml`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    pub(crate) command: Vec<String>,
    #[serde(default = "what_people_want_to_hear")]
    events: Vec<Kind>,
}

fn what_people_want_to_hear() -> Vec<Kind> {
    vec![Kind::JobEnded, Kind::PromiseAtRisk, Kind::SignalStale]
}

/// One at a time and in order, so that a burst of events is no burst of processes.
pub async fn follow(around: Surroundings) {
    let mut reader = around.journal.reader();
    loop {
        for event in reader.unread() {
            let config = around.config();
            let wants = |hook: &&Hook| hook.events.iter().any(|kind| kind.name() == event.kind);
            if let Some(hook) = config.hook.as_ref().filter(wants)
                && let Err(cause) = run(&hook.command, &event).await
            {
                tracing::warn!("the hook failed for {}: {cause}", event.kind);
            }
        }
        if !reader.wait().await {
            return;
        }
    }
}

/// The event goes into the environment, where a job's name stays text.
async fn run(argv: &[String], event: &Event) -> Result<(), String> {
    let (program, arguments) = argv.split_first().ok_or("it has no command")?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).process_group(0);
    command.env("EBBTIDE_EVENT", &event.kind).env("EBBTIDE_MESSAGE", &event.message);
    if let Some(job) = event.job {
        let state = event.job_state().word();
        command.env("EBBTIDE_JOB_ID", job.to_string()).env("EBBTIDE_JOB_STATE", state);
        command.env("EBBTIDE_JOB_NAME", &event.job_name);
    }
    let mut child = command.spawn().map_err(|error| format!("cannot run {program}: {error}"))?;
    match tokio::time::timeout(TIMEOUT, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(status.to_string()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            // What hangs is mostly a child of its shell.
            if let Some(group) = child.id() {
                killpg(Pid::from_raw(group.cast_signed()), Signal::SIGKILL).ok();
            }
            Err(format!("it was killed after {} s", TIMEOUT.as_secs()))
        }
    }
}
