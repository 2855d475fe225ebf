//! Hours that come back on some days of the week, by a time zone's clock.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use jiff::SignedDuration;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::{Instant, Span, WEEKDAYS, weekdays};

const MINUTES_A_DAY: u16 = 24 * 60;

/// Written like `mon-fri 17:00-20:00 Europe/Berlin`, `sat,sun 22:00-06:00 UTC` or
/// `daily 08:00-09:30 Asia/Tokyo`. Hours that pass midnight belong to the day they start on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Recurrence {
    /// From Monday.
    days: [bool; 7],
    /// Minutes on the clock since midnight.
    start: u16,
    end: u16,
    zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RecurrenceError {
    #[error("`{0}` is not a recurrence; write it like `mon-fri 17:00-20:00 Europe/Berlin`")]
    Unreadable(String),
    #[error("`{0}` names no days; write `daily`, or days like `mon-fri` or `sat,sun`")]
    Days(String),
    #[error("`{0}` is not a range of hours; write two different times like 17:00-20:00")]
    Hours(String),
    #[error("`{0}` is not a time zone; write a name like Europe/Berlin or UTC")]
    Zone(String),
    #[error("`{0}` does not say whose clock it means; add a time zone like Europe/Berlin or UTC")]
    NoZone(String),
}

impl Recurrence {
    /// Reads `text`, in the zone `local` unless it names its own.
    pub fn parse_in(text: &str, local: Option<&TimeZone>) -> Result<Self, RecurrenceError> {
        let (days, hours, zone) = match text.split_whitespace().collect_vec()[..] {
            [days, hours] => (days, hours, None),
            [days, hours, zone] => (days, hours, Some(zone)),
            _ => return Err(RecurrenceError::Unreadable(text.into())),
        };
        let days = parse_days(days).ok_or_else(|| RecurrenceError::Days(days.into()))?;
        let (start, end) =
            parse_hours(hours).ok_or_else(|| RecurrenceError::Hours(hours.into()))?;
        // Only a zone with a name can be stored.
        let name = zone.or_else(|| local?.iana_name());
        let name = name.ok_or_else(|| RecurrenceError::NoZone(text.into()))?;
        let zone = TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some());
        Ok(Self { days, start, end, zone: zone.ok_or_else(|| RecurrenceError::Zone(name.into()))? })
    }

    /// The occurrences within `from..until`, cut to fit.
    pub fn windows(
        &self,
        from: Instant,
        until: Instant,
    ) -> impl Iterator<Item = (Instant, Instant)> {
        let first = self.zone.to_datetime((from - Span::from_hours(48)).timestamp()).date();
        std::iter::successors(Some(first), |date| date.tomorrow().ok())
            .filter(|date| self.days[date.weekday().to_monday_zero_offset() as usize])
            .map_while(|date| self.window_on(date))
            .take_while(move |&(start, _)| start < until)
            .map(move |(start, end)| (start.max(from), end.min(until)))
            .filter(|(start, end)| start < end)
    }

    /// A time that a change of clocks skips or repeats is read so that the window is longest.
    fn window_on(&self, date: Date) -> Option<(Instant, Instant)> {
        let at = |minutes: u16| {
            let since_midnight = SignedDuration::from_mins(minutes.into());
            let clock = date.at(0, 0, 0, 0).checked_add(since_midnight).ok()?;
            Some(self.zone.to_ambiguous_timestamp(clock))
        };
        let end = if self.end > self.start { self.end } else { self.end + MINUTES_A_DAY };
        Some((at(self.start)?.earlier().ok()?.into(), at(end)?.later().ok()?.into()))
    }
}

fn parse_days(text: &str) -> Option<[bool; 7]> {
    let days = weekdays(text)?;
    Some(std::array::from_fn(|day| days.contains(&day)))
}

fn parse_hours(text: &str) -> Option<(u16, u16)> {
    let minutes = |time: &str| {
        let (hour, minute) = time.split_once(':')?;
        let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok()?);
        (minute < 60).then_some(u16::from(hour) * 60 + u16::from(minute))
    };
    let (start, end) = text.split_once('-')?;
    let (start, end) = (minutes(start)?, minutes(end)?);
    (start < MINUTES_A_DAY && end <= MINUTES_A_DAY && start != end).then_some((start, end))
}

/// The zone is required: a hard limit at the wrong hours is worse than an error.
impl FromStr for Recurrence {
    type Err = RecurrenceError;

    fn from_str(text: &str) -> Result<Self, RecurrenceError> {
        Self::parse_in(text, None)
    }
}

impl fmt::Display for Recurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs =
            WEEKDAYS.iter().map(|day| &day[..3]).zip(self.days).chunk_by(|&(_, included)| included);
        let mut runs = runs.into_iter().filter(|run| run.0).map(|(_, run)| {
            let names = run.map(|(name, _)| name).collect_vec();
            match names[..] {
                [first, _, .., last] => format!("{first}-{last}"),
                _ => names.join(","),
            }
        });
        let days = if self.days == [true; 7] { "daily".into() } else { runs.join(",") };
        let clock = |minutes: u16| format!("{:02}:{:02}", minutes / 60, minutes % 60);
        let zone = self.zone.iana_name().unwrap_or("UTC");
        write!(f, "{days} {}-{} {zone}", clock(self.start), clock(self.end))
    }
}

impl TryFrom<String> for Recurrence {
    type Error = RecurrenceError;

    fn try_from(text: String) -> Result<Self, RecurrenceError> {
        text.parse()
    }
}

impl From<Recurrence> for String {
    fn from(recurrence: Recurrence) -> Self {
        recurrence.to_string()
    }
}
