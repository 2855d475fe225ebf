//! What Slurm tells a process through its environment, and what must not be passed on.

use std::{env, fmt};

use serde::{Deserialize, Serialize};
use tokio::process::Command;

/// Variables that stand for options of Slurm's commands, or describe the job that this runs in.
const OPTION_PREFIXES: [&str; 9] = [
    "SACCT_",
    "SBATCH_",
    "SCANCEL_",
    "SCONTROL_",
    "SINFO_",
    "SLURM_",
    "SLURMD_",
    "SQUEUE_",
    "SRUN_",
];
/// Of those, the ones that say how to reach Slurm, or a site's defaults for whom to charge.
const KEPT: [&str; 9] = [
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "SBATCH_WCKEY",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SLURM_SACK_SOCKET",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SlurmJobId(pub u32);

impl SlurmJobId {
    /// The job that this process runs in, if any.
    pub fn current() -> Option<Self> {
        env::var("SLURM_JOB_ID").ok()?.parse().ok().map(Self)
    }
}

impl fmt::Display for SlurmJobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The name of the job that this process runs in.
pub fn job_name() -> Option<String> {
    env::var("SLURM_JOB_NAME").ok()
}

/// Slurm's name for this node, which may differ from its host name. Set inside a step only.
pub fn node_name() -> Option<String> {
    env::var("SLURMD_NODENAME").ok()
}

/// Else a new job or step would take on this job's shape and devices, and a user's defaults would
/// hide jobs or send them to another cluster.
pub(crate) fn clean(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let is_option = OPTION_PREFIXES.iter().any(|prefix| text.starts_with(prefix));
        let names_devices = text.ends_with("_VISIBLE_DEVICES") || text == "GPU_DEVICE_ORDINAL";
        if is_option && !KEPT.contains(&&*text) || names_devices {
            command.env_remove(&name);
        }
    }
    command
}
