//! Turns a provider's bytes into a price or carbon signal.
//!
//! `input` opens the bytes as a grid or a tree. One of the `providers` recognises it and lists the
//! series on offer. `series` picks those that the user means, and only then reads their numbers,
//! times and units, in the same way for every provider.
//!
//! [`decode`] and [`open_grids`] are the same first step for Ebbtide's other files.

mod error;
mod input;
mod limits;
mod number;
mod options;
mod providers;
mod replay;
mod series;
mod table;
mod tariff;
mod time;
mod unit;
mod words;

use ebbtide_scheduler::{Signal, SignalKind};

pub use error::{Cause, Excerpt, ReadError};
use input::Document;
pub use input::{Grid, Row, decode, open_grids};
pub use limits::{Limit, MAX_BYTES};
pub use number::plain_number;
pub use options::{DateOrder, Edge, IntervalLength, OptionError, Options, Zone, one_or_many};
pub use replay::Replay;
use series::Audience;
pub use series::Doubt;
pub use table::names_edge;
pub use tariff::Tariff;
pub use time::Moment;
pub use unit::Unit;

/// What a file was understood to say.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub provider: &'static str,
    /// One series, or one of each kind. None is empty. One that was asked for by name comes
    /// first, and otherwise the price.
    pub series: Vec<Series>,
    /// Oddities, and the reason of each of the series' doubts.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    /// The zone, node or column, as `--series` accepts it.
    pub name: String,
    /// The names of its bidding zone, node or region, if the file gives any.
    pub zone: Vec<String>,
    /// Every value that was read, doubted ones too.
    pub signal: Signal,
    pub doubts: Vec<Doubt>,
}

impl Series {
    /// The values that may be used without confirmation. There may be none.
    pub fn trusted(&self) -> Signal {
        series::without_doubted(&self.signal, &self.doubts)
    }

    /// Weighs the doubts against the signal `in_force`. A value that is in force already is doubted
    /// no more. One that would replace many with one for a whole day is.
    pub fn compare_with(&mut self, in_force: &Signal) {
        series::compare(&self.signal, &mut self.doubts, in_force);
    }

    /// Whether its zone has one of these `names`, regardless of case and punctuation.
    pub fn is_in(&self, names: &[String]) -> bool {
        self.zone.iter().any(|own| names.iter().any(|name| words::fold(own) == words::fold(name)))
    }
}

impl Reading {
    pub fn signal(&self, kind: SignalKind) -> Option<&Signal> {
        self.series.iter().map(|series| &series.signal).find(|signal| signal.kind() == kind)
    }
}

/// Reads a file of any known layout, which is told from its content alone.
pub fn read(bytes: &[u8], options: &Options) -> Result<Reading, ReadError> {
    read_for(Audience::ThisFile, bytes, options)
}

/// Like [`read`], with options that serve a whole folder: a name in `series` that this file lacks
/// may be meant for another file, and is no reason to refuse it.
pub fn read_from_folder(bytes: &[u8], options: &Options) -> Result<Reading, ReadError> {
    read_for(Audience::AnyFile, bytes, options)
}

fn read_for(audience: Audience, bytes: &[u8], options: &Options) -> Result<Reading, ReadError> {
    let grids = match input::open(bytes)? {
        Document::Grids(grids) => grids,
        Document::Tree(root) => match providers::in_tree(&root)? {
            Some(offer) => return series::read(offer, options, audience),
            None => table::lists::grids(&root)?,
        },
    };
    let grids = grids.into_iter().map(providers::arranged).collect::<Result<Vec<_>, _>>()?;
    series::read(providers::in_grids(&grids)?, options, audience)
}
