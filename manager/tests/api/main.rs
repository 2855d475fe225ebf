//! A real manager, called over gRPC on loopback.

mod access;
mod devices;
mod operation;
mod rig;
mod signals;
mod submissions;
mod upgrades;
