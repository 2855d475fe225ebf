//! What a site can configure.

use serde::{Deserialize, Serialize};

/// The `[slurm]` table of `ebbtide.toml`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Added to each agent's `srun`, after Ebbtide's own arguments, so that they win.
    pub srun_args: Vec<String>,
}
