//! All that Ebbtide knows about Slurm.
//!
//! It speaks to Slurm through the commands that users run, so it needs no privilege and no library
//! of a matching version.

mod accounting;
mod allocation;
mod batch_script;
mod environment;
mod everywhere;
mod host_list;
mod limits;
mod options;
mod partition;
mod queue;
mod reason;
mod request;
mod settings;
mod slurm_conf;
mod step;
mod survey;
mod tool;

pub use accounting::{Access, User};
pub use allocation::{Allocation, Gpu, Grant};
pub use batch_script::{batch_script, script_options, time_option};
pub use environment::{SlurmJobId, job_name, node_name};
pub use limits::{Limit, Limits};
pub use options::{forbidden_option, option_value};
pub use partition::Partition;
pub use queue::{Phase, QueuedJob, UNLISTED, cancel, lower_time_min, queue, submit, try_out};
pub use reason::Obstacle;
pub use request::{Gres, LeaseRequest, Resources, following};
pub use settings::Settings;
pub use slurm_conf::SlurmConf;
pub use step::step_on;
pub use survey::{Node, Offer, Site};
pub use tool::SlurmError;
