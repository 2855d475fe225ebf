//! The gRPC services, the store and the event loop.

pub mod folder;
