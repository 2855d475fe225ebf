//! Turns a provider's bytes into a price or carbon signal.

mod error;
mod options;
mod replay;
mod table;
mod tariff;
mod unit;

use ebbtide_scheduler::{Signal, SignalKind};

pub use error::{Cause, ReadError};
pub use options::{DateOrder, OptionError, Options, Zone, one_or_many};
pub use replay::Replay;
pub use tariff::Tariff;
pub use unit::Unit;

/// The largest file that is read. Ten years of quarter-hours in SMARD's 19 columns take 45 MB.
pub const MAX_BYTES: usize = 256 << 20;

/// What a file was understood to say.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub provider: &'static str,
    /// One series, or a price and then a carbon series. None is empty.
    pub series: Vec<Series>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    /// The zone, node or column, as the file spells it.
    pub name: String,
    pub signal: Signal,
}

impl Reading {
    pub fn signal(&self, kind: SignalKind) -> Option<&Signal> {
        self.series.iter().map(|series| &series.signal).find(|signal| signal.kind() == kind)
    }
}

/// Reads a file of any known layout, which is told from its content alone.
pub fn read(bytes: &[u8], options: &Options) -> Result<Reading, ReadError> {
    table::read(&String::from_utf8_lossy(bytes), options)
}
