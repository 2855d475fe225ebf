//! `ebbtide restore`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use serde_json::json;

use super::Global;
use crate::{output, time};

/// Put a backup in the place of a damaged or missing store
///
/// No manager may be running. What was changed after the backup is lost, but logs and checkpoints
/// stay, no job that has ended runs again, and no id is given out twice.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide restore\n  ebbtide restore /tape/state.db")]
pub struct Args {
    /// Use this one, also if the store is sound [default: the newest sound one in backups/]
    backup: Option<PathBuf>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let dir = global.state_dir()?;
    ensure!(
        dir.path().is_dir(),
        "there is no state folder {}; name it with --dir",
        dir.path().display()
    );
    // The claim on the folder is kept up on another thread.
    let restoring = ebbtide_manager::restore(&dir, args.backup.as_deref());
    let restored = tokio::runtime::Runtime::new()?.block_on(restoring)?;
    let (backup, made_at) = (restored.backup.path.display().to_string(), restored.backup.made_at);
    let set_aside = restored.set_aside.map(|folder| folder.display().to_string());
    if global.json {
        let made_at = time::rfc3339(Some(time::to_wire(made_at)));
        output::json(&json!({ "backup": backup, "made_at": made_at, "set_aside": set_aside }))?;
        return Ok(ExitCode::SUCCESS);
    }
    output::print(format_args!(
        "Restored {backup}. Jobs, restrictions and tokens are as they were on {}.",
        time::local(made_at)
    ))?;
    if let Some(folder) = set_aside {
        output::print(format_args!("The store that was there is now in {folder}."))?;
    }
    Ok(ExitCode::SUCCESS)
}
