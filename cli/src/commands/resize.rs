//! `ebbtide resize`

use std::process::ExitCode;

use ebbtide_proto::v1::{self, Promise, ResizeJobRequest};
use ebbtide_scheduler::Sizes;

use super::Global;
use crate::job::{self, JobJson, Selector};
use crate::{client, output};

/// Change the range of sizes that the scheduler may choose from for a job
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide resize 7 --gpus 2..4")]
pub struct Args {
    /// A job's id, its name or `last`
    job: Selector,
    /// A size such as 4, or a range such as 2..4
    #[arg(long, value_name = "N|MIN..MAX")]
    gpus: Sizes,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let job = client::block_on(async {
        let mut control = global.control().await?;
        let id = args.job.id(&mut control.clone().into()).await?;
        let sizes = Some(v1::Sizes { min: args.gpus.min(), max: args.gpus.max() });
        Ok(control.resize_job(ResizeJobRequest { id, sizes }).await?.into_inner())
    })?;
    if matches!(job.promise(), Promise::Broken | Promise::NotMade) {
        output::warn("in this range the job's deadline cannot be promised");
    }
    if global.json {
        output::json(&JobJson::from(&job))?;
    } else {
        let sizes = output::count(job::sizes(&job), "GPU");
        output::print(format_args!("{} may now use {sizes}.", job::title(&job)))?;
    }
    Ok(ExitCode::SUCCESS)
}
