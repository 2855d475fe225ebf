//! A signal's forecast over the coming days: published where it is, estimated elsewhere.

use std::fmt;

use itertools::Itertools;

use crate::{Instant, Interval, Signal, Span, Steps};

/// How many days ahead a forecast has a shape. After them it is level.
const HORIZON_DAYS: i64 = 7;
const HISTORY_DAYS: i64 = 14;
const STALE_AFTER_DAYS: i64 = 2;
const HOURS_A_DAY: i64 = 24;
/// The part of an unusually high or low value that is left an hour later.
const PERSISTENCE: f64 = 0.95;

/// How far a signal can be trusted now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    Known {
        until: Instant,
    },
    /// Nothing is published for now, but there are values close to it.
    Estimated,
    /// The estimate rests on days long past.
    Stale {
        ended: Instant,
    },
    #[default]
    Missing,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known { until } => write!(f, "known until {until}, then estimated"),
            Self::Estimated => f.write_str("no value for now; estimated from recent days"),
            Self::Stale { ended } => {
                write!(f, "stale since it ended at {ended}; estimated from its last days")
            }
            Self::Missing => f.write_str("missing"),
        }
    }
}

/// One signal from now on, without gaps.
#[derive(Clone, Debug, PartialEq)]
pub struct SignalForecast {
    pub status: Status,
    pub values: Steps<f64>,
    /// True wherever the value is not a published one.
    pub estimated: Steps<bool>,
}

impl SignalForecast {
    /// Returns `None` for a signal without values.
    pub(super) fn new(signal: &Signal, now: Instant, day: Span) -> Option<Self> {
        let horizon = now + times(day, HORIZON_DAYS);
        let recent = RecentDays::new(signal, horizon, day)?;
        let mut values = Steps::constant(recent.mean);
        let mut estimated = Steps::constant(true);
        let mut done_until = now;
        for Interval { start, end, value } in signal.within(now, horizon) {
            recent.fill(&mut values, done_until, start);
            values.update(start, end, |_| value);
            estimated.update(start, end, |_| false);
            done_until = end;
        }
        recent.fill(&mut values, done_until, horizon);

        let status = if !estimated.at(now) {
            Status::Known { until: known_until(signal, now) }
        } else if recent.end + times(day, STALE_AFTER_DAYS) <= now {
            Status::Stale { ended: recent.end }
        } else {
            Status::Estimated
        };
        Some(Self { status, values, estimated })
    }

    /// The first instant from `now` on whose value is an estimate.
    pub(super) fn estimated_from(&self, now: Instant) -> Instant {
        if self.estimated.at(now) { now } else { self.estimated.next_change(now).unwrap_or(now) }
    }
}

fn known_until(signal: &Signal, now: Instant) -> Instant {
    let mut until = now;
    for interval in signal.within(now, Instant::NEVER) {
        if interval.start > until {
            break;
        }
        until = interval.end;
    }
    until
}

pub(super) fn times(span: Span, count: i64) -> Span {
    Span::from_millis(span.millis().saturating_mul(count))
}

/// An hour of a day of any length.
pub(super) fn hour_of(day: Span) -> Span {
    Span::from_millis((day.millis() / HOURS_A_DAY).max(1))
}

/// The hourly means of a signal's last days. Hours are numbered from the signal's start, since a
/// replayed day starts at any instant.
struct RecentDays {
    origin: Instant,
    hour: Span,
    end: Instant,
    first_hour: i64,
    hours: Vec<Option<f64>>,
    mean: f64,
    range: (f64, f64),
}

impl RecentDays {
    /// Takes the last days before `horizon`, or the first interval if none is before it.
    fn new(signal: &Signal, horizon: Instant, day: Span) -> Option<Self> {
        let intervals = signal.intervals();
        let last = intervals.get(intervals.partition_point(|i| i.start < horizon).max(1) - 1)?;
        let end = if last.start < horizon { last.end.min(horizon) } else { last.end };
        let (origin, hour) = (intervals.first()?.start, hour_of(day));
        let last_hour = ((end - origin).millis() - 1) / hour.millis();
        let first_hour = last_hour + 1 - HISTORY_DAYS * HOURS_A_DAY;
        let hours: Vec<_> = (first_hour..=last_hour)
            .map(|number| origin + times(hour, number))
            .map(|start| mean(signal.within(start, start + hour).map(by_length)))
            .collect();
        let mean = mean(hours.iter().flatten().map(|&value| (value, 1.0)))?;
        let range = hours.iter().flatten().copied().minmax().into_option()?;
        Some(Self { origin, hour, end, first_hour, hours, mean, range })
    }

    fn fill(&self, values: &mut Steps<f64>, mut from: Instant, until: Instant) {
        while from < until {
            let number = (from - self.origin).millis().div_euclid(self.hour.millis());
            let end = (self.origin + times(self.hour, number + 1)).min(until);
            values.update(from, end, |_| self.estimate(number));
            from = end;
        }
    }

    fn last_hour(&self) -> i64 {
        self.first_hour + self.hours.len() as i64 - 1
    }

    fn value(&self, number: i64) -> Option<f64> {
        *self.hours.get(usize::try_from(number - self.first_hour).ok()?)?
    }

    /// The usual value, plus what is left of the last known hour's departure from its own.
    fn estimate(&self, number: i64) -> f64 {
        let last = self.last_hour();
        let departure = self.value(last).zip(self.usual(last)).filter(|_| number >= last);
        let left = departure.map_or(0.0, |(value, usual)| {
            (value - usual) * PERSISTENCE.powf((number - last) as f64)
        });
        (self.usual(number).unwrap_or(self.mean) + left).max(self.range.0).min(self.range.1)
    }

    /// The same hour on other days. The latest count most, and so does the same weekday.
    fn usual(&self, number: i64) -> Option<f64> {
        let latest = self.last_hour() - (self.last_hour() - number).rem_euclid(HOURS_A_DAY);
        let others = (0..HISTORY_DAYS).map(|age| latest - age * HOURS_A_DAY);
        mean(others.filter(|&other| other != number).zip(2..).filter_map(|(other, age)| {
            let same_weekday = (number - other) % (7 * HOURS_A_DAY) == 0;
            Some((self.value(other)?, if same_weekday { 4.0 } else { 1.0 } / f64::from(age)))
        }))
    }
}

fn by_length(interval: Interval) -> (f64, f64) {
    (interval.value, (interval.end - interval.start).hours())
}

/// The mean of `(value, weight)` pairs. It is updated by differences, so equal values give
/// exactly that value and a level signal has a level estimate.
fn mean(samples: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (mut mean, mut total) = (0.0, 0.0);
    for (value, weight) in samples {
        total += weight;
        mean += (value - mean) * (weight / total);
    }
    (total > 0.0).then_some(mean)
}
