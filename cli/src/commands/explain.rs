//! `ebbtide explain`

use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::{ExplainJobResponse, Job, ResizeMode, Stretch};
use itertools::Itertools;
use serde::Serialize;

use super::Global;
use crate::job::{self, JobJson, Selector, StretchJson};
use crate::output::{self, Facts, Table};
use crate::source::Source;
use crate::{client, time};

/// A job that has run for weeks has thousands of segments. The JSON form has them all.
const PAST_SEGMENTS_SHOWN: usize = 10;

/// Say why a job has its present size, and what is planned for it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide explain 7")]
pub struct Args {
    /// A job's id, its name or `last`
    job: Selector,
}

#[derive(Serialize)]
struct Explained<'a> {
    #[serde(flatten)]
    job: JobJson<'a>,
    past: Vec<StretchJson<'a>>,
    planned: Vec<StretchJson<'a>>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let ExplainJobResponse { job, past, planned } = client::block_on(async {
        let mut source = Source::open(global).await?;
        let id = args.job.id(&mut source).await?;
        source.explain(id).await
    })?;
    let job = job.context("the manager's answer holds no job")?;
    if global.json {
        let [past, planned] = [&past, &planned].map(|part| part.iter().map_into().collect());
        output::json(&Explained { job: (&job).into(), past, planned })?;
        return Ok(ExitCode::SUCCESS);
    }
    output::print(format_args!("{}\n{}", job::title(&job), facts(&job)))?;
    if !past.is_empty() || !planned.is_empty() {
        output::print(format_args!("\n{}", timeline(&past, &planned)))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn facts(job: &Job) -> Facts {
    let resizing = match job.resize() {
        ResizeMode::InPlace => "resized in place",
        ResizeMode::Restart => "resized by a restart",
        ResizeMode::Never | ResizeMode::Unspecified => "rigid",
    };
    let steps = job.step.zip(job.total_steps).map(|(step, all)| format!("step {step} of {all}"));
    let joined = |parts: [Option<String>; 2]| parts.into_iter().flatten().join(", ");
    let mut facts = Facts::default();
    facts.add("State", job::activity(job));
    facts.add_some("Members", job::members(job));
    facts.add("Why", &job.reason);
    facts.add("Project", &job.project);
    facts.add("Command", job.argv.iter().map(|word| output::quoted(word)).join(" "));
    facts.add("Sizes", format!("{}, {resizing}", job::sizes(job)));
    facts.add("After", job.after.iter().join(", "));
    facts.add("Narrowed", &job.narrowed);
    facts.add("Nodes", job.nodes.join(", "));
    facts.add("Progress", joined([job::progress(job), steps]));
    facts.add_some("Submitted", job.submitted_at.map(job::moment));
    facts.add_some("Started", job.started_at.map(job::moment));
    facts.add_some("Expected start", job.expected_start.map(job::moment));
    facts.add_some("Expected finish", job.expected_finish.map(job::moment));
    facts.add_some("Ended", job.ended_at.map(job::moment));
    facts.add(
        "Deadline",
        joined([job.deadline.map(job::moment), job::promise(job).map(Into::into)]),
    );
    facts.add("Doubt", &job.promise_doubt);
    facts.add_some("Failures", (job.failures > 0).then_some(job.failures));
    facts.add("Checkpoints", &job.checkpoint_dir);
    facts
}

fn timeline(past: &[Stretch], planned: &[Stretch]) -> Table {
    let mut table = Table::new(["", "FROM", "FOR", "GPUS", "TYPE"]).numeric([2, 3]);
    let (earlier, recent) = past.split_at(past.len().saturating_sub(PAST_SEGMENTS_SHOWN));
    if !earlier.is_empty() {
        table.row([format!("{} earlier", earlier.len())]);
    }
    let recent =
        recent.iter().cloned().map(|it| (if it.end.is_some() { "past" } else { "now" }, it));
    let planned = planned
        .chunk_by(|a, b| (a.end, a.size, &a.gpu_type) == (b.start, b.size, &b.gpu_type))
        .map(|unbroken| Stretch { end: unbroken[unbroken.len() - 1].end, ..unbroken[0].clone() });
    for (tense, stretch) in recent.chain(planned.map(|it| ("planned", it))) {
        let [start, end] =
            [stretch.start, stretch.end].map(|at| at.map_or_else(time::now, time::from_wire));
        table.row([
            tense.into(),
            time::brief(start),
            time::rough(end - start),
            stretch.gpus.to_string(),
            stretch.gpu_type,
        ]);
    }
    table
}
