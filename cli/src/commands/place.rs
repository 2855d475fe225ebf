//! `ebbtide place`

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use ebbtide_scheduler::placement::{Placer, Settings, Strategy, Weights};
use ebbtide_simulator::place::{PlacementInput, PlacementSummary, TurnedAway};
use itertools::Itertools;

use super::Global;
use crate::failure::WrongCall;
use crate::output::{self, Table};

/// How many of the requests that were turned away are listed without `--json`.
const LISTED: usize = 10;

/// Try the manager's placement on a table of nodes and a table of requests
///
/// Requests come in the file's order, each stays on one node and none leaves. One that does not
/// fit is turned away. No manager needs to run.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    ebbtide place --nodes nodes.csv --requests requests.csv --batch 64 --out placed.csv")]
pub struct Args {
    /// CSV with node, cpu_milli, memory_mib, gpus, and optionally gpu_type, gpu_memory_mib
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// CSV with request, cpu_milli, memory_mib, gpus, and optionally gpu_share_milli,
    /// gpu_memory_mib, gpu_types, priority
    #[arg(long, value_name = "FILE")]
    requests: PathBuf,
    /// pack or balance, or one of the baselines best-fit and round-robin
    #[arg(long, default_value_t)]
    strategy: Strategy,
    /// How many requests arrive together
    #[arg(long, default_value = "1", value_name = "COUNT", value_parser = batch)]
    batch: NonZeroUsize,
    /// How much each resource counts in a node's load
    #[arg(long, default_value = "1,1,2", value_name = "CPU,MEMORY,GPU")]
    weights: Weights,
    /// The same seed gives the same placement
    #[arg(long, default_value_t)]
    seed: u64,
    /// Keep the best greedy answer for each batch, without the genetic algorithm
    #[arg(long)]
    greedy: bool,
    /// Write request, node and devices for each request that was placed
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

fn batch(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "write a whole number, 1 or more")
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    if let Some(out) = &args.out
        && [&args.nodes, &args.requests].iter().any(|input| is_same_file(input, out))
    {
        let message =
            format!("--out would overwrite the input {}; name another file", out.display());
        return Err(WrongCall(message).into());
    }
    let workload = PlacementInput::read(&args.nodes, &args.requests)?;
    workload.warnings.iter().for_each(output::warn);

    let settings = Settings { strategy: args.strategy, weights: args.weights, seed: args.seed };
    let placer = if args.greedy { Placer::without_search(settings) } else { Placer::new(settings) };
    let placement = workload.place(placer, args.batch);
    if let Some(out) = &args.out {
        let written = File::create(out).and_then(|file| placement.write_csv(file));
        written.with_context(|| format!("cannot write {}", out.display()))?;
    }

    let summary = placement.summary();
    if global.json {
        output::json(&summary)?;
    } else {
        output::print(figures(&summary))?;
        print_turned_away(&summary.turned_away)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

fn figures(summary: &PlacementSummary) -> String {
    let PlacementSummary { placed, allocated_pct: pct, empty_nodes, imbalance, .. } = summary;
    let requests = output::count(summary.requests, "request");
    let nodes = output::count(summary.nodes, "node");
    let allocated = [(pct.gpu, "GPUs"), (pct.cpu, "CPUs"), (pct.memory, "RAM")]
        .into_iter()
        .filter_map(|(pct, resource)| Some(format!("{:.2}% of {resource}", pct?)))
        .join(", ");
    let at_half = (summary.imbalance_at_half)
        .map(|then| format!(", {then:.3} with half of the GPUs asked for"))
        .unwrap_or_default();
    format!(
        "Placed       {placed} of {requests}, leaving {empty_nodes} of {nodes} empty\n\
         Allocated    {allocated}\n\
         Imbalance    {imbalance:.3} at the end{at_half} (0 is even, 0.5 the worst)"
    )
}

fn print_turned_away(turned_away: &[TurnedAway]) -> anyhow::Result<()> {
    let Some(first) = turned_away.first() else { return output::print("Turned away  none") };
    let when = (first.asked_pct)
        .map(|pct| format!(", the first with {pct:.1}% of the GPUs asked for"))
        .unwrap_or_default();
    output::print(format_args!("Turned away  {}{when}\n", turned_away.len()))?;

    // A request that can never fit is likely a mistake, so it must not drown among the others.
    let mut table = Table::new(["REQUEST", "PRIORITY", "WHY"]).numeric([1]);
    for each in turned_away.iter().sorted_by_key(|each| !each.never_fits).take(LISTED) {
        table.row([&each.request, &each.priority.to_string(), &each.reason]);
    }
    output::print(table)?;
    if turned_away.len() > LISTED {
        output::print(format_args!("and {} more; --json lists all", turned_away.len() - LISTED))?;
    }
    Ok(())
}
