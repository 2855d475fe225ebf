//! A virtual clock around the scheduler, with baselines and reports.

mod outcome;
pub mod scenario;
mod work;

pub use outcome::{JobOutcome, Outcome};
pub use scenario::Scenario;
pub use work::Draw;
