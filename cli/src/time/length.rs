//! Lengths of time as people type them.

use std::str::FromStr;

use ebbtide_scheduler::Span;

/// A length of time as an option's value.
#[derive(Clone, Copy, Debug)]
pub struct Length(pub Span);

impl FromStr for Length {
    type Err = LengthError;

    fn from_str(text: &str) -> Result<Self, LengthError> {
        length(text).map(Self)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a length of time; write it like 90s, 15m, 1h30m, 2d, 12:00:00 or 1-12:00:00")]
pub struct LengthError(String);

/// Reads `1h30m`, and those of Slurm's forms that can mean only one thing.
pub fn length(text: &str) -> Result<Span, LengthError> {
    let text = text.trim();
    text.parse().ok().or_else(|| slurm(text)).ok_or_else(|| LengthError(text.into()))
}

/// To Slurm `30` is minutes and `1:30` is minutes and seconds, which few people expect.
fn slurm(text: &str) -> Option<Span> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_is_read_as_people_and_slurm_write_it() {
        for text in ["36h", "1d 12h", "1.5d", "1-12", "1-12:00", "1-12:00:00", "36:00:00"] {
            assert_eq!(length(text).unwrap(), Span::from_hours(36), "{text}");
        }
    }

    #[test]
    fn a_length_that_could_mean_two_things_is_refused() {
        for text in ["30", "1:30", "2026-12", "-5m", "1-2:3:4:5", ""] {
            assert!(length(text).is_err(), "{text}");
        }
    }
}
