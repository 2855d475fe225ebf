//! `ebbtide cancel`

use std::process::ExitCode;

use ebbtide_proto::v1::CancelJobRequest;

use super::Global;
use crate::client::{self, Control};
use crate::job::{self, JobJson, Selector};
use crate::{failure, output};

/// Stop jobs for good
///
/// Their checkpoints stay, so `ebbtide submit --checkpoint-dir` can take the work up again.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide cancel 7 8\n  ebbtide cancel last")]
pub struct Args {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<Selector>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        let mut control = global.control().await?;
        let mut code = ExitCode::SUCCESS;
        for selector in &args.jobs {
            // One job that has already ended must not leave the others running.
            if let Err(error) = cancel(selector, &mut control, global).await {
                code = failure::report(&error);
            }
        }
        Ok(code)
    })
}

async fn cancel(selector: &Selector, control: &mut Control, global: &Global) -> anyhow::Result<()> {
    let id = selector.id(&mut control.clone().into()).await?;
    let job = control.cancel_job(CancelJobRequest { id }).await?.into_inner();
    if global.json {
        output::json(&JobJson::from(&job))
    } else {
        output::print(format_args!("{} is cancelled.", job::title(&job)))
    }
}
