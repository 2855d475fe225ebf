//! `ebbtide init`

use std::fs;
use std::path::{self, Path};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ebbtide_slurm::{BatchScript, Partition, SlurmError};
use itertools::Itertools;
use serde_json::json;

use super::Global;
use crate::{client, output, time};

const CONFIG: &str = "ebbtide.toml";
const SCRIPT: &str = "ebbtide.sbatch";

/// Write a commented configuration, and an sbatch script that suits this site, into this folder
///
/// It looks at the site's partitions and GPUs, and asks Slurm whether it would accept the script.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ebbtide init\n  ebbtide init --partition gpu --account vision --nodes 8"
)]
pub struct Args {
    /// [default: the default partition if it has GPUs, or else the one with the most]
    #[arg(long)]
    partition: Option<String>,
    /// The Slurm account to charge
    #[arg(long, value_parser = one_word)]
    account: Option<String>,
    /// How many nodes to hold [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
}

fn one_word(text: &str) -> Result<String, &'static str> {
    let is_word = !text.is_empty() && text.chars().all(|it| it.is_ascii_graphic());
    is_word.then(|| text.into()).ok_or("give one word, as `sacctmgr show account` lists it")
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    for name in [CONFIG, SCRIPT] {
        ensure!(!Path::new(name).exists(), "{name} exists already; move it, or use another folder");
    }
    let script = client::block_on(async {
        let script = design(args).await?;
        write(CONFIG, include_str!("../../../examples/ebbtide.toml"))?;
        if let Some(script) = &script {
            write(SCRIPT, &script.text(&up_command(global)?))?;
            if let Err(refusal) = BatchScript::try_out(SCRIPT).await {
                output::warn(format_args!("{refusal}\nAdjust the options in {SCRIPT}."));
            }
        }
        Ok(script)
    })?;
    if global.json {
        output::json(&json!({ "config": CONFIG, "script": script.and(Some(SCRIPT)) }))?;
    } else {
        output::print(script.map_or_else(advice_without_slurm, |script| advice(&script)))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// There is no script for a machine without Slurm.
async fn design(args: Args) -> anyhow::Result<Option<BatchScript>> {
    let partitions = match Partition::list().await {
        Err(SlurmError::Missing { .. }) => return Ok(None),
        listed => listed?,
    };
    let partition = match &args.partition {
        Some(name) => {
            partitions.iter().find(|partition| partition.name == *name).with_context(|| {
                let names = partitions.iter().map(|partition| &partition.name).join(", ");
                format!("no partition `{name}` is up; give --partition one of: {names}")
            })?
        }
        None => partitions
            .iter()
            .max_by_key(|it| (it.gpus() > 0, it.is_default, it.gpus()))
            .context("no partition is up; see `sinfo`")?,
    };
    let suited = BatchScript::suited_to(partition);
    Ok(Some(BatchScript {
        account: args.account,
        nodes: args.nodes.unwrap_or(suited.nodes),
        ..suited
    }))
}

/// With absolute paths, so that the script works from any folder and environment.
fn up_command(global: &Global) -> anyhow::Result<String> {
    let paths =
        [std::env::current_exe()?, global.state_dir()?.path().into(), path::absolute(CONFIG)?];
    let [program, dir, config] = paths.map(|path| output::quoted(&path.to_string_lossy()));
    Ok(format!("{program} up --dir {dir} --config {config}"))
}

fn write(name: &str, text: &str) -> anyhow::Result<()> {
    fs::write(name, text).with_context(|| format!("cannot write {name} in this folder"))
}

fn advice(script: &BatchScript) -> String {
    format!(
        "Wrote {CONFIG}, and {SCRIPT} for {} with {} each in the partition {}, for {}.\n\n\
         Next:\n  sbatch {SCRIPT}\n\n\
         Once `squeue` shows it running:\n  ebbtide doctor\n  ebbtide signal add PRICES.csv",
        output::count(script.nodes, "node"),
        output::count(script.gpus_per_node, "GPU"),
        script.partition,
        time::rough(script.time.into()),
    )
}

fn advice_without_slurm() -> String {
    format!(
        "Wrote {CONFIG}. Slurm's commands are not on the PATH, so there is no sbatch script.\n\n\
         To run on this machine alone:\n  ebbtide up --config {CONFIG}"
    )
}
