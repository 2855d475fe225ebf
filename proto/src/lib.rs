//! The versioned gRPC contract and how to connect.
