//! Times as people type and read them, and as the wire carries them.

mod when;

use std::time::SystemTime;

use ebbtide_scheduler::{Instant, Span};
use jiff::tz::TimeZone;
pub use when::When;

pub fn now() -> Instant {
    Instant::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into()
}

/// In this machine's zone: `Fri 2026-12-25 18:00:00 CET`.
pub fn local(instant: Instant) -> String {
    instant.timestamp().to_zoned_datetime(TimeZone::system()).strftime("%a %F %T %Z").to_string()
}

/// For tables, in this machine's zone: `18:00 CET` today, and `Dec 27 18:00 CET` on other days.
pub fn brief(instant: Instant) -> String {
    let [then, today] =
        [instant, now()].map(|at| at.timestamp().to_zoned_datetime(TimeZone::system()));
    let format = if then.date() == today.date() {
        "%H:%M %Z"
    } else if (instant - now()).hours().abs() < 300.0 * 24.0 {
        "%b %-d %H:%M %Z"
    } else {
        "%F %H:%M %Z"
    };
    then.strftime(format).to_string()
}

/// `in 6h` or `2m ago`.
pub fn from_now(instant: Instant) -> String {
    let ahead = instant - now();
    if ahead > Span::ZERO {
        format!("in {}", rough(ahead))
    } else {
        format!("{} ago", rough(ahead))
    }
}

/// To the nearest of its two largest units: `45s`, `12m 5s`, `6h`, `2d 3h`.
pub fn rough(span: Span) -> String {
    let seconds = span.secs().abs();
    let (large, per_large, small, small_seconds) = match seconds {
        ..3600.0 => ('m', 60, 's', 1.0),
        ..86400.0 => ('h', 60, 'm', 60.0),
        _ => ('d', 24, 'h', 3600.0),
    };
    let count = (seconds / small_seconds).round() as u64;
    match (count / per_large, count % per_large) {
        (0, rest) => format!("{rest}{small}"),
        (whole, 0) => format!("{whole}{large}"),
        (whole, rest) => format!("{whole}{large} {rest}{small}"),
    }
}

pub fn from_wire(timestamp: prost_types::Timestamp) -> Instant {
    Instant::from_secs(timestamp.seconds) + Span::from_millis((timestamp.nanos / 1_000_000).into())
}

pub fn to_wire(instant: Instant) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: instant.millis().div_euclid(1000),
        nanos: instant.millis().rem_euclid(1000) as i32 * 1_000_000,
    }
}

/// RFC 3339 in UTC, as JSON output has it.
pub fn rfc3339(timestamp: Option<prost_types::Timestamp>) -> Option<String> {
    timestamp.map(|timestamp| from_wire(timestamp).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rough_length_keeps_its_two_largest_units() {
        let shown = [45, 725, 21_599, 183_600].map(|seconds| rough(Span::from_secs(seconds)));
        assert_eq!(shown, ["45s", "12m 5s", "6h", "2d 3h"]);
    }

    #[test]
    fn an_instant_survives_the_wire() {
        for instant in [-1_250, 0, 1_798_182_715_123].map(Instant::from_millis) {
            assert_eq!(from_wire(to_wire(instant)), instant);
        }
    }
}
