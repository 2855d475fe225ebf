//! The `[[pools]]` and `[successor]` tables of `ebbtide.toml`.

use ebbtide_scheduler::Span;
use serde::Deserialize;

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
        } else {
            Ok(())
        }
    }

    /// The site's own arguments come last, so that they win.
    pub(super) fn sbatch_arguments(&self) -> Vec<String> {
        let minutes = (self.time_limit.secs() / 60.0).ceil();
        let given = [
            self.partition.as_ref().map(|partition| format!("--partition={partition}")),
            self.account.as_ref().map(|account| format!("--account={account}")),
            self.cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
            self.memory_mib.map(|mib| format!("--mem={mib}M")),
            Some(format!("--gres=gpu:{}:{}", self.gpu_type, self.gpus)),
            Some(format!("--time={minutes}")),
        ];
        // A lease that is preempted is asked for again only if the plan still needs it.
        let fixed = ["--nodes=1", "--ntasks=1", "--no-requeue"].map(String::from);
        fixed
            .into_iter()
            .chain(given.into_iter().flatten())
            .chain(self.sbatch_args.clone())
            .collect()
    }
}
