//! The gRPC services, the store, the event loop and the dashboard.
//!
//! One task owns the state: it takes requests, decides, commits and only then acts and answers.
//! The services and the folder's watcher reach it through an [`event_loop::Handle`].

mod access;
mod clock;
pub mod config;
mod dashboard;
mod event_loop;
mod folder;
mod home;
mod hook;
mod intake;
mod journal;
mod leases;
mod listener;
mod logs;
mod ownership;
mod program;
mod rendezvous;
mod serve;
mod services;
mod state;
mod store;
mod wire;

pub use config::{Config, ConfigError};
pub use serve::{ServeError, is_successor, serve};
