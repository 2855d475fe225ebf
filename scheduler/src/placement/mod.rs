//! Which devices on which nodes.
//!
//! A [`Placer`] keeps a `history` of requests, and from it estimates the `waste` (fragmentation)
//! that they will leave and the `reserve` of empty nodes that they need. With these and the hosts'
//! `load`, the strategy's `pricing` says what it costs to put more on a host. The `greedy` answer
//! for a request is the cheapest host on which it can `fit`, and the `genetic` algorithm improves
//! on those answers for a whole `batch`.

mod batch;
mod fit;
mod genetic;
mod greedy;
mod history;
mod host;
mod load;
mod misfit;
mod placer;
mod pricing;
mod request;
mod reserve;
mod settings;
mod surplus;
mod tentative;
#[cfg(test)]
mod tests;
mod waste;

pub use host::{Device, Host};
pub use load::imbalance;
pub use misfit::Misfit;
pub use placer::Placer;
pub use request::{Layout, Request, Slot};
pub use settings::{Settings, SettingsError, Strategy, Weights};
pub use surplus::surplus;
