//! Running the site's command when something happens.

use std::process::Stdio;
use std::time::Duration;

use ebbtide_proto::Word;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Command;

use crate::api::wire;
use crate::config::Hook;
use crate::engine::Context;
use crate::model::{Event, Subject};

const TIMEOUT: Duration = Duration::from_secs(60);

/// One at a time and in order, so that a burst of events is no burst of processes.
pub async fn follow(context: Context) {
    let mut reader = context.journal.reader();
    loop {
        for event in reader.unread() {
            let config = context.config();
            let wants = |hook: &&Hook| hook.events.contains(&event.kind);
            if let Some(hook) = config.hook.as_ref().filter(wants)
                && let Err(cause) = run(&hook.command, &event).await
            {
                tracing::warn!("the hook failed for {}: {cause}", event.kind.name());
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
    command.env("EBBTIDE_EVENT", event.kind.name()).env("EBBTIDE_MESSAGE", &event.message);
    if let Subject::Job { id, name, state } = &event.subject {
        let state = wire::job_state(*state).word();
        command.env("EBBTIDE_JOB_ID", id.to_string()).env("EBBTIDE_JOB_STATE", state);
        command.env("EBBTIDE_JOB_NAME", name);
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
