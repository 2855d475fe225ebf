//! A virtual clock around the scheduler, with baselines and reports.

mod generate;
mod outcome;
pub mod scenario;
mod summary;
mod work;

pub use generate::Recipe;
pub use outcome::{JobOutcome, Outcome};
pub use scenario::Scenario;
pub use summary::Summary;
pub use work::Draw;
