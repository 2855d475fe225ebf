//! `ebbtide doctor`

mod cluster;
mod pools;
pub mod probe;
mod requests;
mod route;
mod scheduling;
mod state_folder;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ebbtide_manager::Config;
use ebbtide_scheduler::Span;
use itertools::Itertools;
use serde::Serialize;

use self::route::Probing;
use self::scheduling::Slurm;
use super::Global;
use crate::client;
use crate::output::{self, Table};

const CONFIG: &str = "ebbtide.toml";
const LONGEST_WAIT: Span = Span::from_hours(24);

/// Check Slurm, the pools, the state folder, the nodes, clocks, GPU readings and signals
///
/// Each fault comes with its remedy. Run it once before `ebbtide up` and once after. To test the
/// route from a pool that holds no lease, it runs a job of a few seconds on one GPU. It exits with
/// 1 if it finds a fault.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ebbtide doctor\n  ebbtide doctor --config site.toml --wait 5m"
)]
pub struct Args {
    /// The configuration [default: ebbtide.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long to wait for that job to start. With 0s, none is submitted
    #[arg(long, value_name = "LENGTH", default_value = "1m")]
    wait: Span,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    found: String,
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Fault,
}

/// The name of one thing that is checked.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, found: impl Display) -> Finding {
        Finding { check: self.0, verdict: Verdict::Ok, found: found.to_string(), remedy: None }
    }

    fn warning(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { verdict: Verdict::Warning, remedy: Some(remedy.to_string()), ..self.ok(found) }
    }

    fn fault(self, found: impl Display, remedy: impl Display) -> Finding {
        Finding { verdict: Verdict::Fault, ..self.warning(found, remedy) }
    }
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let findings = client::block_on(examine(args, global))?;
    if global.json {
        output::json(&findings)?;
    } else {
        output::print(table(&findings))?;
    }
    let sound = findings.iter().all(|finding| finding.verdict != Verdict::Fault);
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn examine(args: Args, global: &Global) -> anyhow::Result<Vec<Finding>> {
    let (dir, mut findings) = (global.state_dir()?, Vec::new());
    let file = args.config.or_else(|| Path::new(CONFIG).exists().then(|| CONFIG.into()));
    let config = file.as_ref().and_then(|file| {
        let refuse = |error| Check("Config").fault(error, "docs/configuration.md lists each key");
        Config::load(Some(file)).map_err(|error| findings.push(refuse(error))).ok()
    });
    let has_pools = config.as_ref().map(|config| !config.pools.is_empty());
    let config = config.unwrap_or_default();
    let slurm = Slurm::query(has_pools == Some(true) || config.successor.is_some()).await;
    let slurm = slurm.map_err(|finding| findings.push(finding)).ok();
    if let Some(slurm) = &slurm {
        let leased = config.pools.iter().flat_map(|pool| requests::partitions(slurm, pool));
        findings.extend(slurm.examine(&leased.collect_vec()));
    }
    // Whoever brings a token is a guest, and may have been given only the published folder.
    let is_owner = global.token_file.is_none();
    if is_owner {
        findings.extend(state_folder::examine(dir.path()));
        findings.extend(state_folder::examine_store(&dir).await);
    }
    let (seen, leases) = cluster::examine(global, has_pools).await?;
    findings.extend(seen);
    let Some(slurm) = &slurm else { return Ok(findings) };
    if file.is_none() && is_owner {
        findings.push(Check("Config").warning(
            format!("there is no {CONFIG} in this folder, so no pool was tested"),
            "name the manager's with --config, or write one with `ebbtide init`",
        ));
    }
    let (has_manager, wait) = (leases.is_some(), args.wait.min(LONGEST_WAIT).into());
    let probing = Probing { site: &slurm.site, dir: &dir, has_manager, wait };
    findings.extend(pools::examine(slurm, &config, &leases.unwrap_or_default(), &probing).await?);
    Ok(findings)
}

fn table(findings: &[Finding]) -> Table {
    let mut table = Table::new(["CHECK", "RESULT", ""]);
    for finding in findings {
        let verdict = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Fault => "FAULT",
        };
        // A TOML error draws the line that it is about, which does not fit in a cell.
        let mut lines = finding.found.lines().filter(|line| {
            !line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
        });
        table.row([finding.check, verdict, &lines.join("; ")]);
        if let Some(remedy) = &finding.remedy {
            table.row(["", "", &format!("→ {remedy}")]);
        }
    }
    table
}
