//! A step on each node of a job, for looking at them.

use crate::{Allocation, SlurmError, tool};

impl Allocation {
    /// Runs `argv` once on each of the job's nodes, beside what runs there, and returns its output.
    pub async fn run_everywhere(&self, argv: &[&str]) -> Result<String, SlurmError> {
        let count = self.nodes.len();
        let step = format!(
            "--jobid={} --nodes={count} --ntasks={count} --ntasks-per-node=1 --overlap --gres=none \
             --mem=0 --mpi=none --job-name=ebbtide-doctor",
            self.id
        );
        let arguments: Vec<_> = step.split(' ').chain(argv.iter().copied()).collect();
        tool::call("srun", &arguments).await
    }
}
