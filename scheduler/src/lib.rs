//! Every decision that Ebbtide makes, free of I/O and clocks.
//!
//! Time is an argument, randomness is seeded and searches are bounded by work done, so a run
//! replays exactly and the simulator tests the code that the manager runs.

pub mod cluster;
pub mod energy;
mod model;
pub mod placement;
pub mod planning;
pub mod profile;

pub use model::*;
