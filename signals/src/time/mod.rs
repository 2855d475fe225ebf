//! From the spelling of a time to an instant.

mod day;
mod spelling;
pub mod zones;

pub use day::LocalDay;
use ebbtide_scheduler::Instant;
use jiff::SignedDuration;
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
pub use spelling::{Dash, parse};
use zones::Suffix;

use crate::{Cause, DateOrder};

pub const SECONDS_A_DAY: i32 = 86_400;

/// What one cell says: a date, a time of day, or both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    pub day: Option<Day>,
    /// Since midnight, up to and including 24:00, or 25:00 in a range of whole hours.
    pub seconds: Option<i32>,
    pub zone: Option<Suffix>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Day {
    Known(Date),
    /// As in 01/02/2026, where the rest of the column must tell the day from the month.
    Unordered {
        first: i8,
        second: i8,
        year: i16,
    },
}

/// A reading of a wall clock, which is an instant once its offset is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    pub wall: DateTime,
    pub offset: Option<Offset>,
}

impl Day {
    /// The one order in which this is a date, if there is only one.
    pub fn order(self) -> Option<DateOrder> {
        match self {
            Self::Unordered { first: 13.., .. } => Some(DateOrder::DayFirst),
            Self::Unordered { second: 13.., .. } => Some(DateOrder::MonthFirst),
            _ => None,
        }
    }

    /// `text` is the cell, for the error.
    pub fn date(self, order: Option<DateOrder>, text: &str) -> Result<Date, Cause> {
        let (year, month, day) = match (self, order) {
            (Self::Known(date), _) => return Ok(date),
            (Self::Unordered { first, second, .. }, None) if first != second => {
                return Err(Cause::AmbiguousDate(text.into()));
            }
            (Self::Unordered { first, second, year }, Some(DateOrder::MonthFirst)) => {
                (year, first, second)
            }
            (Self::Unordered { first, second, year }, _) => (year, second, first),
        };
        Date::new(year, month, day).map_err(|_| Cause::NotATime(text.into()))
    }
}

impl Stamp {
    /// A date alone is its midnight. `text` is the cell, for the error.
    pub fn moment(self, order: Option<DateOrder>, text: &str) -> Result<Moment, Cause> {
        let date = self.day.ok_or_else(|| Cause::NotATime(text.into()))?.date(order, text)?;
        let since_midnight = SignedDuration::from_secs(self.seconds.unwrap_or(0).into());
        let wall = DateTime::from(date).saturating_add(since_midnight);
        Ok(Moment { wall, offset: self.zone.map(|zone| zone.offset(wall)).transpose()? })
    }
}

impl Moment {
    /// Reads a time that stands alone, as in JSON and XML.
    pub fn parse(text: &str) -> Result<Self, Cause> {
        let (stamp, _) = parse(text, Dash::Offset).ok_or_else(|| Cause::NotATime(text.into()))?;
        stamp.moment(stamp.day.and_then(Day::order), text)
    }

    pub fn instant(self) -> Option<Instant> {
        self.offset.map(|offset| self.at(offset))
    }

    /// The instant at which a clock that is `offset` from UTC shows this time.
    pub fn at(self, offset: Offset) -> Instant {
        offset.to_timestamp(self.wall).map_or(Instant::NEVER, Instant::from)
    }
}

impl From<Instant> for Moment {
    fn from(instant: Instant) -> Self {
        Self { wall: Offset::UTC.to_datetime(instant.timestamp()), offset: Some(Offset::UTC) }
    }
}
