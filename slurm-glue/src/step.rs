//! A step that takes all that a job holds on one node.

use std::env;
use std::path::Path;

use tokio::process::Command;

use crate::{Allocation, Grant, Settings, environment};

/// Without `--cpu-bind=none`, some sites pin a step of one task to one CPU.
pub(crate) const STEP_OPTIONS: [&str; 6] = [
    "--job-name=ebbtide-agent",
    "--mpi=none",
    "--export=ALL",
    "--whole",
    "--mem=0",
    "--cpu-bind=none",
];

/// A shell script that runs `srun`, a line of shell, and exits as that does.
///
/// Without cgroups, Slurm ends a job by sending TERM to each descendant of its script, and `srun`
/// answers TERM by killing its step at once. An orphan is no descendant. Where `OOMKillStep` is
/// set, one worker that runs out of memory would end its agent.
pub(crate) fn detached(srun: &str) -> String {
    format!(
        "trap '' TERM; exec 3<&0; export SLURM_OOM_KILL_STEP=0; \
         exit $({{ {srun} <&3 >&2; echo $?; }} &)"
    )
}

/// The `srun` that runs `program` once on the grant's node. Add the program's arguments to it.
///
/// Slurm reports success for a step whose node died, so its exit code proves nothing.
pub fn step_on(job: &Allocation, grant: &Grant, settings: &Settings, program: &Path) -> Command {
    let gpus = match grant.gpus.len() {
        0 => "--gres=none".into(),
        // For a job that asked for a total, Slurm refuses a count per node above the mean.
        count if count > 1 && env::var_os("SLURM_GPUS").is_some() => format!("--gpus={count}"),
        count => format!("--gres=gpu:{count}"),
    };
    let mut srun = Command::new(if job.batch_host.is_some() { "sh" } else { "srun" });
    environment::clean(&mut srun).env("SLURM_OOM_KILL_STEP", "0");
    if job.batch_host.is_some() {
        srun.args(["-c", &detached(r#"srun "$@""#), "sh"]);
    }
    srun.args([format!("--jobid={}", job.id), format!("--nodelist={}", grant.node)])
        .args(["--nodes=1", "--ntasks=1", &gpus])
        .args(STEP_OPTIONS)
        // Only where it must: a step that overlaps gets no GPU on a socket without the job's cores.
        .args(is_inside_a_step().then_some("--overlap"))
        .args(&settings.srun_args)
        .arg(program);
    srun
}

/// As under `srun --pty bash`. The shell of `salloc` has one of the highest ids, and holds nothing.
fn is_inside_a_step() -> bool {
    env::var("SLURM_STEP_ID").is_ok_and(|id| id.parse::<i32>().is_ok_and(|id| id >= 0))
}
