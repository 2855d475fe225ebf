//! `ebbtide doctor`

mod cluster;
pub mod probe;
mod site;

use std::fmt::Display;
use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use crate::client;
use crate::output::{self, Table};

/// Check Slurm, the state folder, the nodes, clocks, GPU readings and signals
///
/// Each fault comes with its remedy. The nodes are checked from inside the allocation, so run it
/// once before `ebbtide up` and once after. It exits with 1 if it finds a fault.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide doctor")]
pub struct Args {}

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

pub fn run(_: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let dir = global.state_dir()?;
    let findings = client::block_on(async {
        let mut findings = vec![site::slurm().await];
        // Whoever brings a token is a guest, and may have been given only the published folder.
        if global.token_file.is_none() {
            findings.extend(site::state_folder(dir.path()));
        }
        findings.extend(cluster::examine(global).await?);
        Ok(findings)
    })?;
    if global.json {
        output::json(&findings)?;
    } else {
        output::print(table(&findings))?;
    }
    let sound = findings.iter().all(|finding| finding.verdict != Verdict::Fault);
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn table(findings: &[Finding]) -> Table {
    let mut table = Table::new(["CHECK", "RESULT", ""]);
    for finding in findings {
        let verdict = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Fault => "FAULT",
        };
        table.row([finding.check, verdict, &finding.found.replace('\n', "; ")]);
        if let Some(remedy) = &finding.remedy {
            table.row(["", "", &format!("→ {remedy}")]);
        }
    }
    table
}
