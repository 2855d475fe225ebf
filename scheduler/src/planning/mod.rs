//! Which job gets how many GPUs of which type, and when.

mod check;

mod plan;
mod policy;
mod reason;
mod search;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub use check::{Violation, broken_promises, check};
pub use plan::{Plan, Reservation, Segment};
pub use policy::{EarliestFinish, Policy};
pub use reason::{Obstacle, Reason};
pub use search::{CostSearch, JobGroup, SearchStats, budget, reason, soonest_windows};
pub use settings::{Prunings, Settings};
pub use snapshot::{
    Allotment, Arrival, Configuration, Forecast, GpuGroup, Limits, Phase, Running, Snapshot, Task,
    hold_down,
};
