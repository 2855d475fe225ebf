//! `ebbtide jobs`

use std::process::ExitCode;

use ebbtide_proto::v1::{Job, ListJobsRequest};
use itertools::Itertools;

use super::Global;
use crate::job::{self, JobJson, Selector};
use crate::output::{self, Table};
use crate::source::Source;
use crate::{client, time};

const ENDED_JOBS_SHOWN: u32 = 100;

/// List the jobs, with their sizes, progress and deadlines
///
/// An array takes one row, unless it is named. A ~ marks an estimate. With no manager, it shows the stored state.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ebbtide jobs\n  ebbtide jobs sweep\n  ebbtide jobs --active --json"
)]
pub struct Args {
    /// Only these jobs, and the members of these arrays
    #[arg(value_name = "JOB", conflicts_with = "last")]
    jobs: Vec<Selector>,
    /// Leave out the jobs that have ended
    #[arg(long)]
    active: bool,
    /// Of the jobs that have ended, list the newest N [default: 100, or all with --json]
    #[arg(long, value_name = "N", conflicts_with = "active")]
    last: Option<u32>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let last = args.last.or((!global.json).then_some(ENDED_JOBS_SHOWN));
    let jobs = client::block_on(async {
        let mut source = Source::open(global).await?;
        let request = ListJobsRequest { active_only: args.active, ..Default::default() };
        if args.jobs.is_empty() {
            return source
                .jobs(ListJobsRequest { last, fold_arrays: !global.json, ..request })
                .await;
        }
        let mut jobs = Vec::new();
        for id in job::ids(&args.jobs, &mut source).await? {
            match source.explain(id).await?.job {
                Some(Job { members: Some(_), .. }) => {
                    let request = ListJobsRequest { array_id: Some(id), ..request.clone() };
                    jobs.extend(source.jobs(request).await?);
                }
                one => jobs.extend(one.filter(|job| !(args.active && job::has_ended(job)))),
            }
        }
        Ok(jobs)
    })?;
    if global.json {
        output::json(&jobs.iter().map(JobJson::from).collect_vec())?;
    } else if jobs.is_empty() {
        output::note("There are no jobs. Add one with `ebbtide submit`.");
    } else {
        output::print(table(&jobs))?;
        if args.last.is_none()
            && args.jobs.is_empty()
            && jobs.iter().filter(|job| job::has_ended(job)).count() >= ENDED_JOBS_SHOWN as usize
        {
            output::note("Older jobs that have ended are left out. --last N lists more.");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn table(jobs: &[Job]) -> Table {
    let brief = |timestamp| time::brief(time::from_wire(timestamp));
    let mut table =
        Table::new(["ID", "NAME", "STATE", "GPUS", "RANGE", "DONE", "FINISH", "DEADLINE"])
            .numeric([0, 3, 5]);
    for job in jobs {
        let expected = job.expected_finish.map(|finish| format!("~{}", brief(finish)));
        let deadline = job.deadline.map(|deadline| match job::promise(job) {
            Some(promise) => format!("{}, {promise}", brief(deadline)),
            None => brief(deadline),
        });
        table.row([
            job.id.to_string(),
            job.full_name(),
            state(job),
            job.gpus.to_string(),
            job::sizes(job),
            output::or_dash(job::progress(job)),
            output::or_dash(job.ended_at.map(brief).or(expected)),
            output::or_dash(deadline),
        ]);
    }
    table
}

fn state(job: &Job) -> String {
    let state = if job.held { "held".into() } else { job::state(job) };
    match job.members.map(|members| members.failed).filter(|&failed| failed > 0) {
        Some(failed) if job::has_ended(job) => format!("{failed} failed"),
        Some(failed) => format!("{state}, {failed} failed"),
        None => state,
    }
}
