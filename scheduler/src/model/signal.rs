//! Price or carbon intensity over UTC time.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Instant, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SignalKind {
    Price,
    Carbon,
}

impl fmt::Display for SignalKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Price => "price",
            Self::Carbon => "carbon",
        })
    }
}

/// Readers convert to these two, so nothing after them knows cents or pounds of CO2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SignalUnit {
    /// Holds the currency's ISO 4217 code.
    PerMwh(String),
    GramsPerKwh,
}

impl SignalUnit {
    pub fn kind(&self) -> SignalKind {
        match self {
            Self::PerMwh(_) => SignalKind::Price,
            Self::GramsPerKwh => SignalKind::Carbon,
        }
    }
}

impl fmt::Display for SignalUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerMwh(currency) => write!(f, "{currency}/MWh"),
            Self::GramsPerKwh => f.write_str("gCO2/kWh"),
        }
    }
}

/// `value` holds from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub start: Instant,
    pub end: Instant,
    pub value: f64,
}

/// Intervals in order, without overlap. A gap between two is a time whose value is unknown.
#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    unit: SignalUnit,
    intervals: Vec<Interval>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SignalError {
    #[error("the interval that starts at {0} has no length")]
    Empty(Instant),
    #[error("there are two values for {0}")]
    Overlap(Instant),
    #[error("the value for {0} is not a finite number")]
    NotFinite(Instant),
    #[error("it is in {new}, but the signal in force is in {old}; one instance uses one currency")]
    UnitMismatch { old: SignalUnit, new: SignalUnit },
}

impl Signal {
    /// Takes the intervals in any order.
    pub fn new(unit: SignalUnit, mut intervals: Vec<Interval>) -> Result<Self, SignalError> {
        intervals.sort_by_key(|interval| interval.start);
        let mut covered_until = Instant::DAWN;
        for &Interval { start, end, value } in &intervals {
            if end <= start {
                return Err(SignalError::Empty(start));
            } else if start < covered_until {
                return Err(SignalError::Overlap(start));
            } else if !value.is_finite() {
                return Err(SignalError::NotFinite(start));
            }
            covered_until = end;
        }
        Ok(Self { unit, intervals })
    }

    pub fn unit(&self) -> &SignalUnit {
        &self.unit
    }

    pub fn kind(&self) -> SignalKind {
        self.unit.kind()
    }

    pub fn intervals(&self) -> &[Interval] {
        &self.intervals
    }

    /// From the first interval's start to the last one's end.
    pub fn coverage(&self) -> Option<(Instant, Instant)> {
        Some((self.intervals.first()?.start, self.intervals.last()?.end))
    }

    pub fn at(&self, when: Instant) -> Option<f64> {
        let interval = self.intervals.get(self.intervals.partition_point(|i| i.end <= when))?;
        (interval.start <= when).then_some(interval.value)
    }

    /// The intervals within `from..until`, cut to fit.
    pub fn within(&self, from: Instant, until: Instant) -> impl Iterator<Item = Interval> {
        self.intervals[self.intervals.partition_point(|i| i.end <= from)..]
            .iter()
            .map(move |i| Interval { start: i.start.max(from), end: i.end.min(until), ..*i })
            .take_while(|i| i.start < i.end)
    }

    /// The values times their hours over `from..until`, if all of that time has one.
    pub fn integral(&self, from: Instant, until: Instant) -> Option<f64> {
        let (mut sum, mut covered) = (0.0, Span::ZERO);
        for Interval { start, end, value } in self.within(from, until) {
            sum += value * (end - start).hours();
            covered += end - start;
        }
        (covered == until - from).then_some(sum)
    }

    /// The part of this signal within `from..until`.
    pub fn slice(&self, from: Instant, until: Instant) -> Self {
        Self { unit: self.unit.clone(), intervals: self.within(from, until).collect() }
    }

    /// This signal where `other` has no value.
    pub fn without(&self, other: &Self) -> Self {
        let mut intervals = Vec::new();
        let mut done_until = Instant::DAWN;
        for interval in &other.intervals {
            intervals.extend(self.within(done_until, interval.start));
            done_until = interval.end;
        }
        intervals.extend(self.within(done_until, Instant::NEVER));
        Self { unit: self.unit.clone(), intervals }
    }

    /// Fails if `newer` cannot be laid over this signal.
    pub fn admit(&self, newer: &Self) -> Result<(), SignalError> {
        let mismatch =
            || SignalError::UnitMismatch { old: self.unit.clone(), new: newer.unit.clone() };
        (self.unit == newer.unit).then_some(()).ok_or_else(mismatch)
    }

    /// Takes `newer`'s values wherever it has any. Only the time that it spans is gone through.
    pub fn overlay(&mut self, newer: &Self) -> Result<(), SignalError> {
        self.admit(newer)?;
        let Some((from, until)) = newer.coverage() else { return Ok(()) };
        let touched = self.intervals.partition_point(|old| old.end <= from)
            ..self.intervals.partition_point(|old| old.start < until);
        let old =
            Self { unit: self.unit.clone(), intervals: self.intervals[touched.clone()].into() };
        let kept = old.without(newer).intervals.into_iter();
        let merged = kept.merge_by(newer.intervals.iter().copied(), |a, b| a.start < b.start);
        self.intervals.splice(touched, merged);
        Ok(())
    }

    pub fn overlaid(&self, newer: &Self) -> Result<Self, SignalError> {
        let mut both = self.clone();
        both.overlay(newer).map(|()| both)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signal(currency: &str, rows: &[(i64, i64, f64)]) -> Result<Signal, SignalError> {
        let interval = |&(start, end, value)| Interval {
            start: Instant::from_secs(start),
            end: Instant::from_secs(end),
            value,
        };
        Signal::new(SignalUnit::PerMwh(currency.into()), rows.iter().map(interval).collect())
    }

    #[test]
    fn newer_values_replace_older_ones_only_where_they_overlap() {
        let old = signal("EUR", &[(0, 60, 1.0), (60, 120, 2.0)]).unwrap();
        let new = signal("EUR", &[(30, 45, 7.0), (100, 180, 8.0)]).unwrap();
        let rows = [(0, 30, 1.0), (30, 45, 7.0), (45, 60, 1.0), (60, 100, 2.0), (100, 180, 8.0)];
        assert_eq!(old.overlaid(&new), signal("EUR", &rows));
    }

    #[test]
    fn currencies_do_not_mix() {
        let [euros, crowns] = ["EUR", "SEK"].map(|c| signal(c, &[(0, 60, 1.0)]).unwrap());
        assert!(matches!(euros.overlaid(&crowns), Err(SignalError::UnitMismatch { .. })));
    }

    #[test]
    fn a_gap_is_unknown_and_an_overlap_is_refused() {
        let gappy = signal("EUR", &[(20, 30, 0.0), (0, 10, -5.0)]).unwrap();
        assert_eq!(
            [5, 10, 20].map(|s| gappy.at(Instant::from_secs(s))),
            [Some(-5.0), None, Some(0.0)]
        );
        let overlap = signal("EUR", &[(0, 10, 1.0), (5, 15, 1.0)]);
        assert_eq!(overlap, Err(SignalError::Overlap(Instant::from_secs(5))));
    }
}
