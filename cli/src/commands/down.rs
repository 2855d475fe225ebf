//! `ebbtide down`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use ebbtide_proto::v1::ShutdownRequest;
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
    let unfinished = client::block_on(async {
        let answer = global.control().await?.shutdown(ShutdownRequest {}).await?;
        // The manager withdraws its address once its agents have left.
        let (address, began) = (global.state_dir()?.address(), Instant::now());
        while address.exists() && began.elapsed() < FAREWELL {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(answer.into_inner().unfinished)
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
