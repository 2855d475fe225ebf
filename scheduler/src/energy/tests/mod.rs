mod ledger;
mod outlook;
mod restrictions;

use crate::{Instant, Interval, Signal, SignalUnit, Span};

const HOUR: Span = Span::from_hours(1);

fn hour(number: i64) -> Instant {
    Instant::from_secs(number * 3600)
}

fn time(text: &str) -> Instant {
    text.parse::<jiff::Timestamp>().unwrap().into()
}

fn signal(unit: SignalUnit, start: Instant, step: Span, values: &[f64]) -> Signal {
    let edge = |index: i64| start + Span::from_millis(step.millis() * index);
    let intervals = (0..).zip(values).filter(|(_, value)| !value.is_nan());
    let intervals =
        intervals.map(|(i, &value)| Interval { start: edge(i), end: edge(i + 1), value });
    Signal::new(unit, intervals.collect()).unwrap()
}

/// Hourly from the epoch, with a gap for each NaN.
fn prices(values: &[f64]) -> Option<Signal> {
    Some(signal(SignalUnit::PerMwh("EUR".into()), Instant::EPOCH, HOUR, values))
}

fn intensities(values: &[f64]) -> Option<Signal> {
    Some(signal(SignalUnit::GramsPerKwh, Instant::EPOCH, HOUR, values))
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 1e-9 * expected.abs().max(1.0), "{actual} != {expected}");
}
