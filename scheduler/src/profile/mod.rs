//! How long a job is, how fast it goes and what it draws: declared, then learned.

mod declared;
mod forecast;
mod learned;
mod power;
mod progress;
mod speed;
#[cfg(test)]
mod tests;
mod workload;

pub use declared::{Declared, Row, TablePhase};
pub use forecast::Offer;
pub use learned::Profile;
pub use progress::{AnnouncedPhase, Progress};
pub use workload::Workload;
