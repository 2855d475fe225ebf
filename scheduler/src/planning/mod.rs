//! Which job gets how many GPUs of which type, and when.

mod plan;
mod policy;
mod snapshot;

pub use plan::{Plan, Reason, Stretch};
pub use policy::{EarliestFinish, Policy};
pub use snapshot::{
    Allotment, Arrival, Forecast, Limits, Phase, Pool, Running, Snapshot, Task, Way,
};
