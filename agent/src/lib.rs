//! One node's devices and worker processes.
//!
//! The agent dials the manager, reports the node's whole state and is sent the state that it should
//! be in. Each worker runs under a keeper, a small process that ends all that the worker started,
//! also when the agent is killed.

mod agent;
mod devices;
mod environment;
mod keeper;
mod lease;
mod link;
mod options;
mod process_tree;
mod terms;
mod worker;
mod workforce;

pub use agent::{GaveUp, run};
pub use devices::{AssumedGpus, DeviceSource, GpuName, GrantedGpu, Hardware, SimulatedGpus};
pub use keeper::keep;
pub use options::{Allocation, Options};
