//! The versioned gRPC contract and how to connect.

mod connect;
mod state_dir;
mod views;

pub use connect::{ConnectError, Connection, Token, connect};
pub use state_dir::StateDir;
pub use views::{Word, plain};

/// The code generated from `ebbtide/v1/*.proto`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("ebbtide.v1");
}

/// The contract's descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// Raised only if an agent and a manager of different releases could not work together.
pub const AGENT_PROTOCOL: u32 = 2;

/// The name in the manager's certificate, which therefore holds on whichever host it runs.
pub const SERVER_NAME: &str = "ebbtide";

/// The largest message that the Control service takes or sends. Signal files set the size.
pub const LARGEST_MESSAGE_BYTES: usize = 256 << 20;

/// The archive in a job's bundle that agents put on its PYTHONPATH.
pub const BUNDLE_ARCHIVE: &str = "python.zip";
