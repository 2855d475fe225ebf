//! An sbatch script that holds whole nodes of one partition.

use std::time::Duration;

use crate::{Partition, SlurmError, tool};

/// Enough to show a job spanning nodes, and little enough to start soon.
const DEFAULT_NODES: u32 = 2;
const LONGEST_TIME: Duration = Duration::from_hours(24);
const LONGEST_NOTICE: Duration = Duration::from_mins(5);

#[derive(Debug, PartialEq)]
pub struct BatchScript {
    pub partition: String,
    pub account: Option<String>,
    pub nodes: u32,
    pub gpus_per_node: u32,
    pub time: Duration,
}

impl BatchScript {
    /// Asks for the kind of node that holds most of the partition's GPUs.
    pub fn suited_to(partition: &Partition) -> Self {
        let kinds = partition.nodes.iter().map(|(&gpus, &nodes)| (gpus, nodes));
        let (gpus_per_node, nodes) =
            kinds.max_by_key(|&(gpus, nodes)| gpus.saturating_mul(nodes)).unwrap_or((0, 1));
        Self {
            partition: partition.name.clone(),
            account: None,
            nodes: nodes.min(DEFAULT_NODES),
            gpus_per_node,
            time: partition.time_limit.unwrap_or(LONGEST_TIME).min(LONGEST_TIME),
        }
    }

    /// The script that runs `command`, a line of shell.
    pub fn text(&self, command: &str) -> String {
        let Self { partition, nodes, gpus_per_node, time, .. } = self;
        let account = match &self.account {
            Some(account) => format!("#SBATCH --account={account}"),
            None => "##SBATCH --account=PROJECT".into(),
        };
        let gpus = if *gpus_per_node == 0 { "none".into() } else { format!("gpu:{gpus_per_node}") };
        let (hours, minutes) = (time.as_secs() / 3600, time.as_secs() / 60 % 60);
        let notice = LONGEST_NOTICE.min(*time / 4).as_secs();
        format!(
            "#!/bin/bash
# Runs Ebbtide in one allocation. Options given to sbatch override these.
#SBATCH --job-name=ebbtide
#SBATCH --partition={partition}
{account}
#SBATCH --nodes={nodes}
#SBATCH --gres={gpus}
#SBATCH --time={hours}:{minutes:02}:00
#
# All of each node's CPUs and memory. To share nodes, give --cpus-per-task and --mem instead.
#SBATCH --exclusive
#SBATCH --mem=0
#
# Outlast a node's failure, checkpoint ahead of the time limit, and keep the log through a requeue.
#SBATCH --no-kill
#SBATCH --signal=B:USR1@{notice}
#SBATCH --open-mode=append

# Slurm signals only this process, hence `exec`.
exec {command}
"
        )
    }

    /// Asks whether the site would accept the script at `path`, without submitting it.
    pub async fn try_out(path: &str) -> Result<(), SlurmError> {
        tool::call("sbatch", &["--test-only", path]).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_fits_the_partitions_commonest_gpu_nodes_and_its_time_limit() {
        let partition = Partition {
            name: "debug".into(),
            is_default: false,
            time_limit: Some(Duration::from_mins(10)),
            nodes: [(0, 50), (2, 1), (8, 1)].into(),
        };
        let text = BatchScript::suited_to(&partition).text("true");
        for option in
            ["partition=debug", "nodes=1", "gres=gpu:8", "time=0:10:00", "signal=B:USR1@150"]
        {
            assert!(text.contains(&format!("\n#SBATCH --{option}\n")), "{option}");
        }
    }
}
