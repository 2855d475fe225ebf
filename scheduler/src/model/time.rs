//! Points and lengths of time, in whole milliseconds so that plans compare exactly.
//!
//! Arithmetic saturates: an absurd deadline or step time ends at [`Instant::NEVER`].

use std::fmt;
use std::ops::{Add, AddAssign, Mul, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Instant(i64);

/// Far enough from the ends of `i64` that adding two values cannot overflow.
const LIMIT_MS: i64 = 1 << 52;

const fn bounded(millis: i64) -> i64 {
    if millis > LIMIT_MS {
        LIMIT_MS
    } else if millis < -LIMIT_MS {
        -LIMIT_MS
    } else {
        millis
    }
}

impl Instant {
    pub const EPOCH: Self = Self(0);
    /// Before everything else.
    pub const DAWN: Self = Self(-LIMIT_MS);
    /// After everything else.
    pub const NEVER: Self = Self(LIMIT_MS);

    pub const fn from_millis(millis: i64) -> Self {
        Self(bounded(millis))
    }

    pub const fn from_secs(seconds: i64) -> Self {
        Self::from_millis(seconds.saturating_mul(1000))
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    /// The latest multiple of `step` that is not after this instant.
    pub fn floor(self, step: Span) -> Self {
        Self::from_millis(self.0 - self.0.rem_euclid(step.0.max(1)))
    }

    /// The nearest instant that the calendar can name.
    pub fn timestamp(self) -> jiff::Timestamp {
        let beyond = if self.0 < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
        jiff::Timestamp::from_millisecond(self.0).unwrap_or(beyond)
    }
}

impl From<jiff::Timestamp> for Instant {
    fn from(timestamp: jiff::Timestamp) -> Self {
        Self::from_millis(timestamp.as_millisecond())
    }
}

/// RFC 3339 in UTC, to the second.
impl fmt::Display for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}", self.timestamp())
    }
}

/// A signed length of time. Config files and the store spell it as people do: `90s`, `1h 30m`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Span(i64);

impl Span {
    pub const ZERO: Self = Self(0);

    pub const fn from_millis(millis: i64) -> Self {
        Self(bounded(millis))
    }

    pub const fn from_secs(seconds: i64) -> Self {
        Self::from_millis(seconds.saturating_mul(1000))
    }

    pub const fn from_mins(minutes: i64) -> Self {
        Self::from_secs(minutes.saturating_mul(60))
    }

    pub const fn from_hours(hours: i64) -> Self {
        Self::from_secs(hours.saturating_mul(3600))
    }

    /// Rounds up, so that work given this long is done. Floating-point error does not count.
    pub fn from_secs_f64(seconds: f64) -> Self {
        Self::from_millis((seconds * 1000.0 - 1e-4).ceil() as i64)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub fn secs(self) -> f64 {
        self.0 as f64 / 1e3
    }

    pub fn hours(self) -> f64 {
        self.0 as f64 / 3.6e6
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self::from_millis(i64::try_from(duration.as_millis()).unwrap_or(i64::MAX))
    }
}

/// A negative span is no time at all.
impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_millis(u64::try_from(span.0).unwrap_or(0))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a length of time; write it like 90s, 15m, 1h30m, 2d, 12:00:00 or 1-12:00:00")]
pub struct SpanError(String);

impl FromStr for Span {
    type Err = SpanError;

    /// Reads `1h30m`, and those of Slurm's forms that can mean only one thing.
    fn from_str(text: &str) -> Result<Self, SpanError> {
        // In capitals, humantime would take `30M` for months.
        let text = text.trim().to_lowercase();
        let span = humantime::parse_duration(&text).ok().map(Self::from);
        span.or_else(|| from_slurm(&text)).ok_or(SpanError(text))
    }
}

/// To Slurm `30` is minutes and `1:30` is minutes and seconds, which few people expect.
fn from_slurm(text: &str) -> Option<Span> {
    let (days, clock) = match text.split_once('-') {
        // Four digits are a year, in a date that lacks its day.
        Some((days, clock)) if days.len() < 4 => (days, clock),
        None if text.matches(':').count() == 2 => ("0", text),
        _ => return None,
    };
    let mut parts = std::iter::once(days).chain(clock.split(':'));
    let mut seconds = 0;
    for (unit, part) in [86_400, 3600, 60, 1].into_iter().zip(&mut parts) {
        seconds += unit * i64::from(part.parse::<u32>().ok()?);
    }
    parts.next().is_none().then_some(Span::from_secs(seconds))
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration((*self).into()).fmt(f)
    }
}

impl TryFrom<String> for Span {
    type Error = SpanError;

    fn try_from(text: String) -> Result<Self, SpanError> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl Add<Span> for Instant {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self::from_millis(self.0 + span.0)
    }
}

impl Sub<Span> for Instant {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self::from_millis(self.0 - span.0)
    }
}

impl Sub for Instant {
    type Output = Span;

    fn sub(self, earlier: Self) -> Span {
        Span::from_millis(self.0 - earlier.0)
    }
}

impl Add for Span {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_millis(self.0 + other.0)
    }
}

impl AddAssign for Span {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Span {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_millis(self.0 - other.0)
    }
}

impl Mul<f64> for Span {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self::from_secs_f64(self.secs() * factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_reads_back_what_it_prints() {
        for span in [Span::ZERO, Span::from_millis(1250), Span::from_hours(24 * 45)] {
            assert_eq!(span.to_string().parse::<Span>().unwrap(), span);
        }
    }

    #[test]
    fn a_length_is_read_as_people_and_slurm_write_it() {
        for text in
            ["36h", "36H", "2160M", "1d 12h", "1.5d", "1-12", "1-12:00", "1-12:00:00", "36:00:00"]
        {
            assert_eq!(text.parse::<Span>().unwrap(), Span::from_hours(36), "{text}");
        }
    }

    #[test]
    fn a_length_that_could_mean_two_things_is_refused() {
        for text in ["30", "1:30", "2026-12", "-5m", "1-2:3:4:5", ""] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_absurd_length_ends_at_never() {
        assert_eq!(Instant::from_secs(5) + Span::from_secs_f64(1e300), Instant::NEVER);
    }

    #[test]
    fn fractions_round_up_but_float_error_does_not() {
        assert_eq!(Span::from_secs_f64(0.0012).millis(), 2);
        assert_eq!(Span::from_secs_f64(0.1 + 0.2).millis(), 300);
    }
}
