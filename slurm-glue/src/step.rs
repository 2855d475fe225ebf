//! A step that takes all that a job holds on one node.

use std::env;
use std::path::Path;

use tokio::process::Command;

use crate::{Grant, JobId, Settings};

/// `sbatch` and `salloc` export the shape of the whole job, and `srun` would ask for it again.
const SHAPE_VARIABLES: [&str; 10] = [
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_GPUS",
    "SLURM_GPU_BIND",
    "SLURM_MEM_PER_",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_TRES_",
    "SRUN_CPUS_PER_TASK",
    "SRUN_TRES_PER_TASK",
];

/// The `srun` that runs `program` once on the grant's node. Add the program's arguments to it.
///
/// Slurm reports success for a step whose node died, so its exit code proves nothing.
pub fn step_on(job: JobId, grant: &Grant, settings: &Settings, program: &Path) -> Command {
    let gpus = match grant.gpus.len() {
        0 => "--gres=none".into(),
        // For a job that asked for a total, Slurm refuses a count per node above the mean.
        count if env::var_os("SLURM_GPUS").is_some() => format!("--gpus={count}"),
        count => format!("--gres=gpu:{count}"),
    };
    let mut srun = Command::new("srun");
    srun.args([format!("--jobid={job}"), format!("--nodelist={}", grant.node)])
        .args(["--job-name=ebbtide-agent", "--nodes=1", "--ntasks=1", "--mpi=none", "--export=ALL"])
        .args(["--whole", "--mem=0", &gpus])
        // A dead agent's step may linger, and users may want a shell on the node.
        .arg("--overlap")
        .args(&settings.srun_args)
        .arg(program);
    for (name, _) in env::vars_os() {
        if SHAPE_VARIABLES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            srun.env_remove(name);
        }
    }
    srun
}
