//! `ebbtide cancel`

use std::process::ExitCode;

use ebbtide_proto::v1::CancelJobRequest;

use super::Global;
use crate::job::{self, Selector};

/// Stop jobs, and fail those that wait for them
///
/// Their checkpoints stay, so `ebbtide rerun` can take the work up again.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide cancel 7 8\n  ebbtide cancel last")]
pub struct Args {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<Selector>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    job::change_each(&args.jobs, global, async |control, id| {
        let job = control.cancel_job(CancelJobRequest { id }).await?.into_inner();
        Ok((format!("{} is cancelled.", job::title(&job)), job))
    })
}
