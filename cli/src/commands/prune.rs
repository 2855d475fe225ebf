//! `ebbtide prune`

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ebbtide_proto::v1::{Job, ListJobsRequest};
use itertools::{Itertools, chain};
use serde_json::json;

use super::Global;
use crate::failure::WrongCall;
use crate::source::Source;
use crate::time::{self, When};
use crate::{client, output};

/// Delete the logs and checkpoints of jobs that ended long ago
///
/// It deletes only in the state folder, and spares the checkpoints that a later job names in its
/// --checkpoint-dir, command or environment. The jobs stay in `jobs` and `report`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide prune --before 30d --dry-run")]
pub struct Args {
    /// Of the jobs that ended before this, such as 30d (ago) or 2026-01-01
    #[arg(long, value_name = "WHEN")]
    before: When,
    /// Only list what would be deleted
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let dir = global.state_dir()?;
    ensure!(
        dir.agent_token().exists(),
        "{} is not a state folder of yours; name it with --dir",
        dir.path().display()
    );
    let jobs = client::block_on(async {
        Source::open(global).await?.jobs(ListJobsRequest::default()).await
    })?;
    let before = args.before.past();
    ensure!(
        before <= time::now(),
        WrongCall("--before lies in the future; for all jobs that have ended, give `now`".into())
    );
    let (old, others): (Vec<_>, Vec<_>) =
        jobs.iter().partition(|job| job.ended_at.is_some_and(|at| time::from_wire(at) < before));
    let folders = unused_folders(dir.path(), &old, &others)?;
    for folder in folders.iter().filter(|_| !args.dry_run) {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot delete {}", folder.display()))?;
    }
    let shown = folders.iter().map(|folder| folder.display().to_string());
    if global.json {
        output::json(&json!({ "folders": shown.collect::<Vec<_>>(), "deleted": !args.dry_run }))?;
    } else if args.dry_run {
        shown.into_iter().try_for_each(output::print)?;
        output::note(format_args!("{} would be deleted.", output::count(folders.len(), "folder")));
    } else {
        output::print(format_args!("Deleted {}.", output::count(folders.len(), "folder")))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn unused_folders(state: &Path, old: &[&Job], others: &[&Job]) -> anyhow::Result<Vec<PathBuf>> {
    // By name too: this node may have the folder at another path than the job's nodes do.
    let mut texts = others.iter().flat_map(|job| chain(&job.argv, [&job.checkpoint_dir])).join(" ");
    for entry in fs::read_dir(state.join("environments")).into_iter().flatten() {
        match fs::read_to_string(entry?.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            text => texts += &text.context("cannot read a live job's environment")?,
        }
    }
    let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
    let named: BTreeSet<_> = texts.split("checkpoints/").skip(1).filter_map(number).collect();
    let in_use = others.iter().filter_map(|job| fs::canonicalize(&job.checkpoint_dir).ok());
    let in_use: BTreeSet<_> = in_use.collect();
    let is_unused = |folder: &PathBuf| {
        fs::canonicalize(folder).is_ok_and(|real| {
            in_use.range(real.clone()..).next().is_none_or(|used| !used.starts_with(&real))
        })
    };
    let folders = old.iter().flat_map(|job| {
        let kinds = chain(["logs"], (!named.contains(&job.id)).then_some("checkpoints"));
        kinds.map(|kind| state.join(format!("{kind}/{}", job.id)))
    });
    Ok(folders.filter(is_unused).collect())
}
