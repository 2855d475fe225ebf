//! `ebbtide jobs`

use std::process::ExitCode;

use ebbtide_proto::v1::{Job, ListJobsRequest};
use itertools::Itertools;

use super::Global;
use crate::job::{self, JobJson};
use crate::output::{self, Table};
use crate::{client, time};

/// List the jobs, with their sizes, progress and deadlines
///
/// A ~ marks an estimate.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide jobs\n  ebbtide jobs --active --json")]
pub struct Args {
    /// Leave out the jobs that have ended
    #[arg(long)]
    active: bool,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let jobs = client::block_on(async {
        let request = ListJobsRequest { active_only: args.active };
        Ok(global.control().await?.list_jobs(request).await?.into_inner().jobs)
    })?;
    if global.json {
        output::json(&jobs.iter().map(JobJson::from).collect_vec())?;
    } else if jobs.is_empty() {
        output::note("There are no jobs. Add one with `ebbtide submit`.");
    } else {
        output::print(table(&jobs))?;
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
            job.name.clone(),
            job::state(job),
            job.gpus.to_string(),
            job::sizes(job),
            output::or_dash(job::progress(job)),
            output::or_dash(job.ended_at.map(brief).or(expected)),
            output::or_dash(deadline),
        ]);
    }
    table
}
