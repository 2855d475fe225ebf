//! Keeping one agent running on each node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ebbtide_manager::Config;
use ebbtide_slurm::{Allocation, SlurmJobId};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Invocation;
use super::process::{self, BackOff};

/// After a clean stop the agents have no workers, so only one on a dead node takes this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(45);
const ADDRESS_POLL: Duration = Duration::from_secs(1);

pub struct Agents {
    tasks: JoinSet<()>,
    stop: CancellationToken,
}

impl Agents {
    pub fn start(
        invocation: &Invocation,
        config: &Config,
        allocation: Option<&Allocation>,
        address: &Path,
    ) -> Self {
        let Invocation { program, mut arguments } = invocation.supervised("agent");
        arguments.extend(config.agent.cpu_slots.map(|slots| format!("--cpu-slots={slots}").into()));
        arguments.extend(config.agent.set_power_limits.then(|| "--set-power-limits".into()));
        let agents = match allocation {
            None if config.is_on_a_login_node() => {
                info!("starting no agent on this machine: jobs run on the pools' nodes");
                Vec::new()
            }
            None => vec![Agent {
                command: Command::new(program),
                node: "this machine".into(),
                job: None,
            }],
            Some(job) => {
                info!(
                    "starting an agent on each node of job {}, {} in all",
                    job.id,
                    job.nodes.len()
                );
                let agent = |grant| Agent {
                    command: ebbtide_slurm::step_on(job, grant, &config.slurm, &program),
                    node: grant.node.clone(),
                    job: Some(job.id),
                };
                job.nodes.iter().map(agent).collect()
            }
        };
        let stop = CancellationToken::new();
        let keep_running = |mut agent: Agent| {
            agent.command.args(&arguments);
            agent.keep_running(address.into(), stop.clone())
        };
        Self { tasks: agents.into_iter().map(keep_running).collect(), stop }
    }

    pub async fn stop(self) {
        self.stop.cancel();
        if timeout(STOP_TIMEOUT, self.tasks.join_all()).await.is_err() {
            warn!("killed the agents that had not stopped");
        }
    }
}

struct Agent {
    command: Command,
    node: String,
    job: Option<SlurmJobId>,
}

impl Agent {
    async fn keep_running(mut self, address: PathBuf, stop: CancellationToken) {
        let mut back_off = BackOff::default();
        loop {
            let started = Instant::now();
            let ending = match process::run(&mut self.command, &stop).await {
                Ok(status) => format!("ended ({status})"),
                Err(error) => {
                    format!("could not start ({:?}: {error})", self.command.as_std().get_program())
                }
            };
            // A manager that has released its agents withdraws its address next, and then ends.
            let still_held = stop.run_until_cancelled(async {
                let (_, delay) = back_off.next(started);
                sleep(delay).await;
                while !address.exists() {
                    sleep(ADDRESS_POLL).await;
                }
                self.node_is_held().await
            });
            match still_held.await {
                Some(true) => warn!("the agent on {} {ending}; starting it again", self.node),
                Some(false) => return warn!("the allocation has lost {}", self.node),
                None => return,
            }
        }
    }

    /// When Slurm does not say, another `srun` does no harm.
    async fn node_is_held(&self) -> bool {
        let Some(job) = self.job else { return true };
        Allocation::query(job).await.ok().is_none_or(|job| job.grant_on(&self.node).is_some())
    }
}
