//! The manager. One task owns the state: it takes requests, decides, commits and only then acts
//! and answers.
//!
//! The modules are layers, highest first, and each uses only those below it.

mod handover;

mod serve;

mod dashboard;

mod tasks;

mod api;

mod engine;

mod store;

mod records;

mod provisioning;

mod state_folder;

pub mod config;

mod model;

pub use api::{Replies, StoredState};
pub use config::{Config, ConfigError, RESTORE_POWER_LIMITS};
pub use handover::call_off_handover;
pub use model::host_name;
pub use serve::{ServeError, is_successor, restore, serve};
pub use state_folder::{Ownership, OwnershipError, has_locks};
pub use store::StoreError;
pub use tasks::folder::Folder;
pub use tasks::site::{Membership, RestrictionFiles};
