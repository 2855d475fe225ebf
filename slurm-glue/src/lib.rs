//! All that Ebbtide knows about Slurm.
//!
//! It speaks to Slurm through the commands that users run, so it needs no privilege and no library
//! of a matching version.

mod allocation;
mod batch_script;
mod environment;
mod host_list;
mod options;
mod queue;
mod reason;
mod request;
mod settings;
mod site;
mod step;
mod survey;
mod tool;

pub use allocation::{Allocation, Gpu, Grant};
pub use batch_script::BatchScript;
pub use environment::{JobId, job_name, node_name};
pub use options::{forbidden_option, option_value};
pub use queue::{Phase, QueuedJob, UNLISTED, cancel, lower_time_min, queue, submit, try_out};
pub use reason::Obstacle;
pub use request::{Gres, LeaseRequest, Resources, following};
pub use settings::Settings;
pub use site::Partition;
pub use step::step_on;
pub use survey::{Node, Offer, Site};
pub use tool::SlurmError;
