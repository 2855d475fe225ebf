//! All that Ebbtide knows about Slurm.
//!
//! It speaks to Slurm through the commands that users run, so it needs no privilege and no library
//! of a matching version.

mod allocation;
mod batch_script;
mod environment;
mod host_list;
mod queue;
mod request;
mod settings;
mod site;
mod step;
mod tool;

pub use allocation::{Allocation, Gpu, Grant};
pub use batch_script::BatchScript;
pub use environment::{JobId, node_name};
pub use queue::{QueuedJob, cancel, queue, submit};
pub use request::{NodeRequest, following, renames_job};
pub use settings::Settings;
pub use site::Partition;
pub use step::step_on;
pub use tool::SlurmError;
