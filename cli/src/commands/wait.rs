//! `ebbtide wait`

use std::process::ExitCode;
use std::time::Duration;

use ebbtide_proto::v1::{Job, JobState, WatchJobRequest};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;

use super::Global;
use crate::job::{self, JobJson, Selector};
use crate::{client, output, time};

/// Show jobs' progress until they end, and exit with their result
///
/// The exit code is 0 if all succeeded. Otherwise it is that of the first job that failed, or 1
/// for one that was cancelled. It waits on while the manager restarts or moves.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide wait last\n  ebbtide wait 7 8")]
pub struct Args {
    /// Each a job's id, its name or `last`
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<Selector>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        let mut ids = Vec::new();
        for selector in &args.jobs {
            let find = async || selector.id(&mut global.control().await?.into()).await;
            ids.push(client::outlast_absence(Duration::MAX, find).await?);
        }
        let mut code = 0;
        for id in ids {
            let job =
                client::outlast_absence(Duration::MAX, async || watch(id, global).await).await?;
            if global.json {
                output::json(&JobJson::from(&job))?;
            } else {
                output::print(verdict(&job))?;
            }
            if code == 0 {
                code = exit_code(&job);
            }
        }
        Ok(code.into())
    })
}

async fn watch(id: u64, global: &Global) -> anyhow::Result<Job> {
    let mut changes = global.control().await?.watch_job(WatchJobRequest { id }).await?.into_inner();
    let bar = ProgressBar::new(1000).with_finish(ProgressFinish::AndClear);
    let mut told = String::new();
    while let Some(job) = changes.message().await? {
        if job::has_ended(&job) {
            return Ok(job);
        }
        let activity = job::activity(&job);
        if !bar.is_hidden() {
            draw(&bar, &job)?;
        } else if activity != told {
            output::note(format_args!("{} is {activity}.", job::title(&job)));
            told = activity;
        }
    }
    Err(tonic::Status::unavailable("the manager stopped").into())
}

fn draw(bar: &ProgressBar, job: &Job) -> anyhow::Result<()> {
    let template = match job.fraction_done {
        Some(_) => "{prefix} {wide_bar:.cyan/dim}\n{wide_msg}",
        None => "{prefix}\n{wide_msg}",
    };
    let finish = job.expected_finish.map(time::from_wire).map(time::brief);
    let parts = [
        job::progress(job),
        Some(job::activity(job)),
        finish.map(|finish| format!("done by about {finish}")),
        job::promise(job).map(|promise| format!("deadline {promise}")),
    ];
    bar.set_style(ProgressStyle::with_template(template)?.progress_chars("━━─"));
    bar.set_prefix(job::title(job));
    bar.set_position((job.fraction_done.unwrap_or(0.0) * 1000.0) as u64);
    bar.set_message(parts.into_iter().flatten().join(", "));
    Ok(())
}

fn verdict(job: &Job) -> String {
    let title = job::title(job);
    let slack = job
        .deadline
        .zip(job.ended_at)
        .map(|(deadline, end)| time::from_wire(deadline) - time::from_wire(end));
    match (job.state(), slack) {
        (JobState::Succeeded, Some(slack)) => {
            let side = if slack.millis() < 0 { "after" } else { "before" };
            format!("{title} succeeded, {} {side} its deadline.", time::rough(slack))
        }
        (JobState::Succeeded, None) => format!("{title} succeeded."),
        (JobState::Cancelled, _) => format!("{title} was cancelled."),
        _ if job.members.is_some() => format!(
            "{title} failed: {}.\n`ebbtide jobs {id}` lists them, and `ebbtide rerun {id}` queues them again.",
            output::plain(&job.reason),
            id = job.id
        ),
        _ if job.started_at.is_none() => format!("{title} failed: {}.", output::plain(&job.reason)),
        _ => format!(
            "{title} failed: {}.\nIts output is in `ebbtide logs {}`.",
            output::plain(&job.reason),
            job.id
        ),
    }
}

fn exit_code(job: &Job) -> u8 {
    match job.state() {
        JobState::Succeeded => 0,
        JobState::Failed => job.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(1).max(1),
        _ => 1,
    }
}
