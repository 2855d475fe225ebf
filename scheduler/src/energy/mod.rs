//! From signals and the site's rules to a budget, and from power readings to a bill.

mod estimate;
mod ledger;
mod outlook;
mod recurrence;
mod restriction;
mod restriction_file;
mod rules;
mod settings;
mod signals;
#[cfg(test)]
mod tests;

pub use estimate::{SignalForecast, Status};
pub use ledger::{Account, Draw, Ledger, PERIOD, Rates, Sample, Usage, UsageRow};
pub use outlook::Outlook;
pub use recurrence::{Recurrence, RecurrenceError};
pub use restriction::{Limit, Restriction, RestrictionError, limits};
pub use restriction_file::RestrictionFile;
pub use rules::ClusterTotals;
pub use settings::{Capacity, Objective, Settings, SettingsError, Step};
pub use signals::Signals;
