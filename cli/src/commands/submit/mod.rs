//! `ebbtide submit`

pub mod options;
pub mod spec;
mod speeds;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use ebbtide_proto::v1::{Job, ResizeMode, SubmitRequest, SubmitResponse};
use options::Options;
use serde::Serialize;
use serde_json::json;

use super::Global;
use crate::job::{self, JobJson};
use crate::{client, output, random, time};

/// Long enough for `ebbtide up` to replace a manager that has crashed.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Submit a job, and learn at once whether its deadline will hold
///
/// The command runs once for each GPU, in this folder and environment, with torchrun's variables.
/// It runs its code as that is now. It may also be a line with torchrun, or a file for sbatch.
/// A job whose deadline cannot be promised is declined, with the earliest time that could be.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ebbtide submit --gpus 1..8 --deadline 'friday 9:00' --duration 40h -- python train.py
  ebbtide submit --gpus 2..4 --resize restart -- python finetune.py --workers {size}
  ebbtide submit --gpu-memory 6GiB --name eval -- python eval.py
  ebbtide submit --deadline 2d train.sbatch
  ebbtide submit --array 0-99%8 --name sweep -- python train.py --seed {index}
  ebbtide submit --after sweep --gpus 0 -- python summary.py
  ebbtide submit --file job.toml --deadline 6h --dry-run")]
pub struct Args {
    /// Only ask what would be promised
    #[arg(long)]
    dry_run: bool,
    /// A TOML file that describes the job; options given here override it
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Any unique text; submitting it again gives the same job, not a second one
    #[arg(long, value_name = "TEXT")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let file = args.file.as_deref().map(read_job_file).transpose()?.unwrap_or_default();
    let mut options = args.options.or(file);
    let after = options.after.take().unwrap_or_default();
    let mut spec = spec::build(options)?;
    if !after.is_empty() {
        let find = async || job::ids(&after, &mut global.control().await?.into()).await;
        spec.after = client::block_on(client::outlast_absence(TIMEOUT, find))?;
    }
    let deadline = spec.deadline;
    let request = SubmitRequest {
        spec: Some(spec),
        dry_run: args.dry_run,
        idempotency_key: args
            .idempotency_key
            .map_or_else(|| random::bytes().map(hex::encode), Ok)?,
    };
    let SubmitResponse { job, earliest_promise, notes } = client::block_on(send(&request, global))?;
    notes.iter().for_each(output::warn);
    let Some(job) = job else {
        if global.json {
            let earliest = time::rfc3339(earliest_promise);
            output::json(&json!({ "id": null, "accepted": false, "earliest_promise": earliest }))?;
        }
        return Err(declined(deadline, earliest_promise));
    };
    if global.json {
        let earliest_promise = time::rfc3339(earliest_promise);
        output::json(&Accepted { job: (&job).into(), accepted: true, earliest_promise })?;
    } else {
        output::print(answer(&job, earliest_promise))?;
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Accepted<'a> {
    #[serde(flatten)]
    job: JobJson<'a>,
    accepted: bool,
    earliest_promise: Option<String>,
}

fn read_job_file(path: &Path) -> anyhow::Result<Options> {
    let text = fs::read_to_string(path)
        .with_context(|| format!("cannot read the job file {}", path.display()))?;
    toml::from_str(&text).with_context(|| path.display().to_string())
}

async fn send(request: &SubmitRequest, global: &Global) -> anyhow::Result<SubmitResponse> {
    let mut sent = false;
    let answer = client::outlast_absence(TIMEOUT, async || {
        let mut control = global.control().await?;
        sent = !request.dry_run;
        Ok(control
            .submit(request.clone())
            .await
            .map_err(crate::failure::blame_the_call)?
            .into_inner())
    });
    answer.await.map_err(|error| {
        if !(sent && client::is_absence(&error)) {
            return error;
        }
        error.context(format!(
            "the job may have been made; submit it again with `--idempotency-key {}`, which cannot \
             make it twice",
            request.idempotency_key
        ))
    })
}

type Time = Option<prost_types::Timestamp>;

pub fn declined(deadline: Time, earliest: Time) -> anyhow::Error {
    let deadline = deadline.map(job::moment).unwrap_or_default();
    let alternative = match earliest {
        Some(earliest) => format!("The earliest that can be is {}.", job::moment(earliest)),
        None => "Nor can a later one: there is no capacity in sight for all of the job. What a \
                 rigid job of unknown length holds is not in sight."
            .into(),
    };
    anyhow!(
        "declined: the deadline {deadline} cannot be promised.\n{alternative}\nGive a later \
         --deadline or more --gpus (to it or to the jobs that it waits for), or add \
         `--if-late run` to run it without a promise."
    )
}

fn answer(job: &Job, earliest: Time) -> String {
    let members = job.members.map(|members| output::count(members.total(), "member"));
    let headline = match (job.id, members) {
        (0, None) => "The job would be accepted. Nothing was submitted.".into(),
        (0, Some(members)) => {
            format!("An array of {members} would be accepted. Nothing was submitted.")
        }
        (_, None) => format!("{} is submitted.", job::title(job)),
        (_, Some(members)) => format!("{} is submitted, with {members}.", job::title(job)),
    };
    let is_unknown = job.fraction_done.is_none() && !job::has_ended(job);
    let terms = is_unknown.then(|| match job.resize() {
        ResizeMode::Never => {
            "Its length is unknown and it cannot pause, so it takes only what no promise needs."
                .into()
        }
        _ => "Its length is unknown, so it is paused if a promise needs its GPUs.".into(),
    });
    [headline]
        .into_iter()
        .chain(job::outlook(job, earliest))
        .chain(terms)
        .collect::<Vec<_>>()
        .join("\n")
}
