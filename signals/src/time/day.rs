//! Days whose periods are numbered instead of timed.

use ebbtide_scheduler::{Instant, Span};
use jiff::civil::Date;
use jiff::tz::TimeZone;

/// From one midnight to the next, which is 23, 24 or 25 hours.
#[derive(Clone, Copy)]
pub struct LocalDay {
    pub start: Instant,
    end: Instant,
}

impl LocalDay {
    pub fn new(date: Date, zone: &TimeZone) -> Self {
        let [start, end] = [date, date.tomorrow().unwrap_or(date)]
            .map(|date| zone.to_timestamp(date.into()).map_or(Instant::NEVER, Instant::from));
        Self { start, end }
    }

    pub fn length(self) -> Span {
        self.end - self.start
    }

    /// The market resolution at which `count` periods fill this day.
    pub fn resolution(self, count: u16) -> Option<Span> {
        let minutes = [60, 30, 15, 5]
            .into_iter()
            .find(|minutes| Span::from_mins(minutes * i64::from(count)) == self.length());
        minutes.map(Span::from_mins)
    }

    /// The start and end of a period, counted from 0 in elapsed time, if the day has it.
    pub fn period(self, index: u16, resolution: Span) -> Option<(Instant, Instant)> {
        let start = self.start + Span::from_millis(resolution.millis() * i64::from(index));
        (start < self.end).then_some((start, start + resolution))
    }
}
