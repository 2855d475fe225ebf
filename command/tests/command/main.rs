//! Commands are prepared in a temporary folder, and scripts are run by real shells.

// Clippy's allowance for tests does not reach their helpers.
#![allow(clippy::unwrap_used)]

mod batch_files;
mod code;
mod launchers;
mod rig;
