//! Which job gets how many GPUs of which type, and when.

mod check;
mod explain;
mod plan;
mod policy;
mod search;
mod settings;
mod snapshot;

pub use check::{Violation, broken_promises, check};
pub use explain::{Reason, budget, reason};
pub use plan::{Plan, Stretch};
pub use policy::{EarliestFinish, Policy};
pub use search::{CostSearch, Tally};
pub use settings::{Prunings, Settings};
pub use snapshot::{
    Allotment, Arrival, Forecast, Limits, Phase, Pool, Running, Snapshot, Task, Way,
};
