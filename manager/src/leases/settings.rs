//! The `[[pools]]` and `[successor]` tables of `ebbtide.toml`.

use std::path::Path;

use ebbtide_scheduler::Span;
use ebbtide_slurm::{NodeRequest, renames_job};
use serde::Deserialize;

const UNNAMED: &str = "without --job-name, since Ebbtide finds its Slurm jobs by their names";

/// Nodes of one kind, each leased as its own Slurm job.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub name: String,
    pub partition: Option<String>,
    pub account: Option<String>,
    /// As Slurm's GRES name it.
    pub gpu_type: String,
    /// These four are for each node.
    pub gpus: u32,
    pub gpu_memory_mib: Option<u64>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub time_limit: Span,
    pub most_nodes: u32,
    /// Assumed until a wait has been seen.
    #[serde(default = "ten_minutes")]
    pub queue_wait: Span,
    #[serde(default = "five_minutes")]
    pub linger: Span,
    #[serde(default)]
    pub sbatch_args: Vec<String>,
}

/// The allocation that carries on when this one ends.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Successor {
    /// With the script.
    pub sbatch_args: Vec<String>,
    #[serde(default = "ten_minutes")]
    pub queue_wait: Span,
}

fn five_minutes() -> Span {
    Span::from_mins(5)
}

fn ten_minutes() -> Span {
    Span::from_mins(10)
}

impl Pool {
    /// The error is a key and what it must be.
    pub(crate) fn validate(&self, lead: Span) -> Result<(), (&'static str, &'static str)> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if self.name.is_empty() || !self.name.chars().all(is_plain) {
            Err(("name", "made of letters, digits, - and _"))
        } else if !(1..=64).contains(&self.gpus) {
            Err(("gpus", "from 1 to 64"))
        } else if self.most_nodes > 4096 {
            Err(("most_nodes", "4096 or less"))
        } else if self.time_limit <= lead {
            Err(("time_limit", "longer than `jobs.time_limit_lead`"))
        } else if renames_job(&self.sbatch_args) {
            Err(("sbatch_args", UNNAMED))
        } else {
            Ok(())
        }
    }

    pub(super) fn request<'a>(&'a self, command: &'a [String], logs: &'a Path) -> NodeRequest<'a> {
        NodeRequest {
            partition: self.partition.as_deref(),
            account: self.account.as_deref(),
            gpu_type: &self.gpu_type,
            gpus: self.gpus,
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            time_limit: self.time_limit.into(),
            log_folder: logs,
            site_arguments: &self.sbatch_args,
            command,
        }
    }
}

impl Successor {
    /// The error is what `sbatch_args` must be.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        if self.sbatch_args.is_empty() {
            Err("what you give sbatch, the script included")
        } else if renames_job(&self.sbatch_args) {
            Err(UNNAMED)
        } else {
            Ok(())
        }
    }
}
