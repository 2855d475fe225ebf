//! `ebbtide down`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ebbtide_manager::StoredState;
use ebbtide_proto::v1::{ListJobsRequest, ShutdownRequest};
use serde_json::json;

use super::Global;
use crate::{client, output};

const FAREWELL: Duration = Duration::from_secs(10);

/// Checkpoint every job, then stop the agents and the manager
///
/// It returns once no worker is left. The jobs go on after the next `ebbtide up`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide down")]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let dir = global.state_dir()?;
    let unfinished = client::block_on(async {
        // A manager that is already handing over answers, and yet leaves its leases running.
        let outcome = shut_down(global).await;
        if !dir.handover().exists() || outcome.as_ref().is_err_and(|it| !client::is_absence(it)) {
            return outcome;
        }
        output::note("A handover is under way. Cancelling the successor and the leases...");
        let is_over = ebbtide_manager::call_off_handover(&dir).await?;
        ensure!(is_over, "a manager has taken over meanwhile; run this again");
        let stored = StoredState::open(&dir).await?.context("the folder has no store")?;
        let request = ListJobsRequest { active_only: true, ..Default::default() };
        Ok(stored.list_jobs(request).await?.len() as u32)
    })?;
    if global.json {
        output::json(&json!({ "unfinished": unfinished }))?;
    } else if unfinished == 0 {
        output::print("Stopped. No job is left.")?;
    } else {
        let jobs = output::count(unfinished, "job");
        output::print(format_args!("Stopped. {jobs} will go on after the next `ebbtide up`."))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns how many jobs have work left.
async fn shut_down(global: &Global) -> anyhow::Result<u32> {
    let answer = global.control().await?.shutdown(ShutdownRequest {}).await?;
    // The manager withdraws its address once its agents have left.
    let (address, began) = (global.state_dir()?.address(), Instant::now());
    while address.exists() && began.elapsed() < FAREWELL {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(answer.into_inner().unfinished)
}
