//! `ebbtide update`

use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::update_job_request::NewDeadline;
use ebbtide_proto::v1::{UpdateJobRequest, UpdateJobResponse};

use super::Global;
use super::submit::options::IfLate;
use super::submit::{declined, spec};
use crate::failure::blame_the_call;
use crate::job::{self, Selector};
use crate::time::When;

/// Change jobs' deadline or priority
///
/// A deadline that cannot be promised is declined, and the job stays as it was.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ebbtide update 7 --deadline 'monday 9:00'
  ebbtide update sweep --priority -1
  ebbtide update last --now")]
pub struct Args {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<Selector>,
    #[command(flatten)]
    changes: Changes,
    /// What to do if the deadline cannot be promised [default: decline]
    #[arg(long, value_name = "ACTION", requires = "deadline")]
    if_late: Option<IfLate>,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Changes {
    /// When it must be done: 6h, 18:00, "friday 9:00", 1-12:00:00 or RFC 3339
    #[arg(long, value_name = "WHEN")]
    deadline: Option<When>,
    /// Take its deadline away
    #[arg(long, conflicts_with = "deadline")]
    no_deadline: bool,
    /// Higher goes first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Never wait for cheaper or cleaner power; --now=false lets it wait again
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL")]
    now: Option<bool>,
}

pub fn run(Args { jobs, changes, if_late }: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let Changes { deadline, no_deadline, priority, now } = changes;
    let deadline = deadline.as_ref().map(spec::deadline).transpose()?;
    let new_deadline = deadline
        .map(NewDeadline::Deadline)
        .or(no_deadline.then_some(NewDeadline::NoDeadline(true)));
    let run_if_late = if_late == Some(IfLate::Run);
    job::change_each(&jobs, global, async |control, id| {
        let request = UpdateJobRequest { id, new_deadline, run_if_late, priority, now, hold: None };
        let UpdateJobResponse { job, declined: is_declined, earliest_promise } =
            control.update_job(request).await.map_err(blame_the_call)?.into_inner();
        let job = job.context("the manager's answer holds no job")?;
        if is_declined {
            let unchanged = format!("{} is unchanged", job::title(&job));
            return Err(declined(deadline, earliest_promise).context(unchanged));
        }
        let outlook = job::outlook(&job, earliest_promise).join("\n");
        Ok((format!("{} is updated.\n{outlook}", job::title(&job)), job))
    })
}
