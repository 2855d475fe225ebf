//! `ebbtide rerun`

use std::process::ExitCode;

use ebbtide_proto::v1::RerunJobRequest;

use super::Global;
use super::submit::spec;
use crate::job::{self, Selector};

/// Queue failed or cancelled jobs again
///
/// A job keeps its id, command, code and log, and resumes from its checkpoints. It gets this
/// shell's environment, since its own was deleted when it ended. Of an array, only the members that
/// failed or were cancelled run again. Name the stages of a pipeline in their order.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide rerun 7\n  ebbtide rerun sweep summary")]
pub struct Args {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<Selector>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let environment = spec::environment();
    job::change_each(&args.jobs, global, async |control, id| {
        let request = RerunJobRequest { id, environment: environment.clone() };
        let job = control.rerun_job(request).await?.into_inner();
        let (title, outlook) = (job::title(&job), job::outlook(&job, None).join("\n"));
        Ok((
            format!(
                "{title} is queued again, with its code as submitted and this shell's environment.\n{outlook}"
            ),
            job,
        ))
    })
}
