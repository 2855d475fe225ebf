//! Periods by a time zone's clock, so a day may have 23 or 25 hours.

use std::fmt;

use ebbtide_scheduler::{Instant, Span};
use jiff::ToSpan;
use jiff::tz::TimeZone;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grain {
    Hour,
    Day,
    /// From Monday.
    Week,
    Month,
}

impl Grain {
    pub(crate) fn suiting(length: Span) -> Self {
        match length.hours() / 24.0 {
            ..=2.0 => Self::Hour,
            ..=70.0 => Self::Day,
            ..=400.0 => Self::Week,
            _ => Self::Month,
        }
    }

    /// The start and end of the period that holds `when`.
    pub(crate) fn around(self, when: Instant, zone: &TimeZone) -> (Instant, Instant) {
        let clock = zone.to_datetime(when.timestamp());
        let date = clock.date();
        let (first, length) = match self {
            Self::Hour => {
                let start = when.floor(Span::from_mins(1)) - Span::from_mins(clock.minute().into());
                return (start, start + Span::from_hours(1));
            }
            Self::Day => (date, 1.day()),
            Self::Week => {
                (date.saturating_sub(date.weekday().to_monday_zero_offset().days()), 1.week())
            }
            Self::Month => (date.first_of_month(), 1.month()),
        };
        let midnight = |date: jiff::civil::Date| zone.to_timestamp(date.into()).map(Instant::from);
        let end = midnight(first.saturating_add(length)).unwrap_or(Instant::NEVER);
        (midnight(first).unwrap_or(when), end)
    }

    pub(crate) fn label(self, start: Instant, zone: &TimeZone) -> String {
        let format = match self {
            // The zone tells the two hours apart that a change of clocks gives one name.
            Self::Hour => "%F %H:%M %Z",
            Self::Day => "%a %F",
            Self::Week => "%G-W%V",
            Self::Month => "%Y-%m",
        };
        local(start, zone, format)
    }
}

impl fmt::Display for Grain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub(crate) fn local(when: Instant, zone: &TimeZone, format: &str) -> String {
    when.timestamp().to_zoned_datetime(zone.clone()).strftime(format).to_string()
}

/// Round times within `from..=until`, with labels, for an axis.
pub(crate) fn ticks(from: Instant, until: Instant, zone: &TimeZone) -> Vec<(Instant, String)> {
    const MAX_TICKS: i64 = 10;
    let length = until - from;
    let short = [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600].map(Span::from_secs);
    let (instants, format): (Vec<_>, _) =
        match short.into_iter().find(|step| step.millis() * MAX_TICKS >= length.millis()) {
            Some(step) => {
                let offset = Span::from_secs(zone.to_offset(from.timestamp()).seconds().into());
                let first = (from + offset).floor(step) - offset;
                let all = std::iter::successors(Some(first), |&tick| Some(tick + step));
                let format = if step < Span::from_mins(1) { "%T" } else { "%a %H:%M" };
                (all.take(MAX_TICKS as usize + 2).collect(), format)
            }
            None => {
                let grain = if length.hours() > 100.0 * 24.0 { Grain::Month } else { Grain::Day };
                let next = |&tick: &Instant| (tick < until).then(|| grain.around(tick, zone).1);
                let all = std::iter::successors(Some(grain.around(from, zone).0), next);
                (all.collect(), if grain == Grain::Day { "%a %-d %b" } else { "%b %Y" })
            }
        };
    let inside: Vec<_> = instants.into_iter().filter(|at| (from..=until).contains(at)).collect();
    let stride = inside.len().div_ceil(MAX_TICKS as usize + 1).max(1);
    inside.into_iter().step_by(stride).map(|at| (at, local(at, zone, format))).collect()
}
