//! `ebbtide hold` and `ebbtide release`

use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::UpdateJobRequest;

use super::Global;
use crate::job::{self, Selector};

/// Keep jobs from running until they are released
///
/// A job that runs is paused at a checkpoint. A rigid one cannot be, and runs on. No room is kept
/// for a held job's deadline, which is judged again at its release.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide hold 7 sweep")]
pub struct Hold {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    pub jobs: Vec<Selector>,
}

/// Let held jobs run again
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide release 7 sweep")]
pub struct Release {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    pub jobs: Vec<Selector>,
}

pub fn run(jobs: &[Selector], hold: bool, global: &Global) -> anyhow::Result<ExitCode> {
    job::change_each(jobs, global, async |control, id| {
        let request = UpdateJobRequest { id, hold: Some(hold), ..Default::default() };
        let job = control.update_job(request).await?.into_inner().job;
        let job = job.context("the manager's answer holds no job")?;
        let title = job::title(&job);
        let text = match (hold, job.held) {
            (true, true) => format!("{title} is held."),
            (true, false) => format!("{title} is held, but for the members that cannot pause."),
            (false, _) => format!("{title} is released.\n{}", job::outlook(&job, None).join("\n")),
        };
        Ok((text, job))
    })
}
