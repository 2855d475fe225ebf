//! What Slurm tells a process through its environment.

use std::{env, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(pub u32);

impl JobId {
    /// The job that this process runs in, if any.
    pub fn current() -> Option<Self> {
        env::var("SLURM_JOB_ID").ok()?.parse().ok().map(Self)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Slurm's name for this node, which may differ from its host name. Set inside a step only.
pub fn node_name() -> Option<String> {
    env::var("SLURMD_NODENAME").ok()
}
