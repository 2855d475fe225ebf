//! Leasing nodes from Slurm as the plan needs them, and queueing the next allocation.
//!
//! Each job's name says whose it is and of which pool, so a crash between submitting a job and
//! noting it leaves nothing behind. The [`Book`] is part of the state, and [`Driver`] makes the calls.

mod book;
mod calls;
mod driver;
mod lease;
mod pool;
mod settings;
mod supply;
#[cfg(test)]
mod tests;

use ebbtide_scheduler::Span;

pub use book::Book;
pub use calls::{AgentCommand, Call};
pub use driver::{Driver, Findings};
pub use lease::{Lease, SUCCESSOR, Stage, host_of};
pub use settings::{Pool, Successor};

pub const ROUND: Span = Span::from_secs(2);
