//! The event loop and all that it owns. Each component keeps its own fields, and works on the
//! [`Core`]: the scheduler's state machine, and what the turn has to store and to tell.

mod agents;
mod context;
mod core;
mod error;
mod event_loop;
mod jobs;
mod leases;
mod monitor;
mod restrictions;
mod signals;
mod state;

pub use agents::{Agent, Agents};
pub use context::Context;
pub use core::Core;
pub use error::Error;
pub use event_loop::{EventLoop, Fatal, Handle, Outlet, off_the_loop};
pub use jobs::earliest_promise;
pub use restrictions::{MAX_RESTRICTIONS, Share};
pub use signals::{Pricing, SignalFeed, Withdrawn, held_back};
pub use state::{State, USAGE_SAVE_INTERVAL};
