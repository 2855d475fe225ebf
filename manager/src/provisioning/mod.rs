//! Dealing with Slurm's queue for the leases that the scheduler wants, and for the next allocation.
//!
//! Each job's name says whose it is and of which pool, so a crash between submitting a job and
//! noting it leaves nothing behind. Nothing here makes a call: `tasks::leases` does.

mod calls;
mod nodes;
mod pool;
mod queue;
mod submissions;
mod supply;
#[cfg(test)]
mod tests;
mod tracker;

use ebbtide_scheduler::Span;

pub use calls::{AgentCommand, Call};
pub use nodes::Farewell;
pub use queue::{Findings, QUERY_INTERVALS};
pub use tracker::LeaseTracker;

pub const ROUND: Span = Span::from_secs(2);
