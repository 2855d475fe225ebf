//! All that Ebbtide knows about Slurm.
//!
//! It speaks to Slurm through the commands that users run, so it needs no privilege and no library
//! of a matching version.

mod accounting;
mod allocation;
mod batch_script;
mod environment;
mod everywhere;
mod file_pattern;
mod host_list;
mod job_options;
mod limits;
mod options;
mod partition;
mod queue;
mod reason;
mod request;
mod settings;
mod slurm_conf;
mod stand_in;
mod step;
mod survey;
mod tool;

pub use accounting::{Access, User};
pub use allocation::{Allocation, Gpu, Grant};
pub use batch_script::{batch_script, misplaced_option, script_options, time_option};
pub use environment::{SlurmJobId, job_name, node_name};
pub use file_pattern::fill_file_pattern;
pub use job_options::{JobOptions, UnreadableOption};
pub use limits::{Limit, Limits};
pub use options::{forbidden_option, option_value};
pub use partition::Partition;
pub use queue::{Phase, QueuedJob, UNLISTED, cancel, lower_time_min, queue, submit, try_out};
pub use reason::Obstacle;
pub use request::{Gres, LeaseRequest, Resources, following};
pub use settings::Settings;
pub use slurm_conf::SlurmConf;
pub use stand_in::{
    BatchJob, STAND_IN, STAND_IN_NAMES, array_variables, has_stand_in, member_variables,
};
pub use step::step_on;
pub use survey::{Node, Offer, Site};
pub use tool::SlurmError;
