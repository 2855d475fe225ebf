//! The grammar of dates, times and ranges. A format string cannot do this job: a column's format
//! is not known ahead, and may change from row to row.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, date};
use jiff::tz::Offset;

use super::zones::Suffix;
use super::{Day, SECONDS_A_DAY, Stamp};
use crate::words;

/// In English, German, French, Spanish, Italian and Dutch. The first three letters or more do.
const MONTHS: [&str; 12] = [
    "january januar janvier enero gennaio januari janner",
    "february februar fevrier febrero febbraio februari",
    "march marz mrz mars marzo maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio mei",
    "june juni juin junio giugno",
    "july juli juillet julio luglio",
    "august aout agosto augustus",
    "september septembre septiembre settembre",
    "october oktober octobre octubre ottobre",
    "november novembre noviembre",
    "december dezember decembre diciembre dicembre",
];
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday \
    montag dienstag mittwoch donnerstag freitag samstag sonntag";
const YEARS: std::ops::RangeInclusive<i16> = 1970..=2200;

/// What the dash means in `2026-01-31 04:00-05:00`, which only the whole column can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Dash {
    Offset,
    Range,
}

/// Reads a whole cell as a time, and as an end too if it is a range.
pub fn parse(cell: &str, dash: Dash) -> Option<(Stamp, Option<Stamp>)> {
    let mut text = Scanner { rest: cell, dash };
    let Some(start) = text.stamp().filter(|_| text.rest.is_empty() || text.range_mark()) else {
        return counted(cell).map(|stamp| (stamp, None)).or_else(|| hours(cell));
    };
    let is_range = !text.rest.is_empty();
    let end = if is_range { Some(text.stamp()?) } else { None };
    text.rest.is_empty().then_some((start, end))
}

/// A range of whole hours, such as `13-14`, or `24-25` on the day when the clocks go back.
fn hours(cell: &str) -> Option<(Stamp, Option<Stamp>)> {
    let hour = |digits: &str| {
        let hour = small(digits.trim()).filter(|hour| (0..=25).contains(hour))?;
        Some(Stamp { seconds: Some(i32::from(hour) * 3600), ..Stamp::default() })
    };
    let (start, end) = cell.split_once(['-', '–'])?;
    Some((hour(start)?, Some(hour(end)?)))
}

/// Unix time in seconds or milliseconds, or a spreadsheet's count of days.
fn counted(cell: &str) -> Option<Stamp> {
    let count: f64 = cell.parse().ok().or_else(|| cell.replace(',', ".").parse().ok())?;
    let utc = Some(Suffix::Offset(Offset::UTC));
    let (epoch, seconds, zone) = match count {
        30_000.0..80_000.0 => (date(1899, 12, 30), count * f64::from(SECONDS_A_DAY), None),
        // 2026013101 is more likely a date and an hour than a second in 2034.
        1.9e9..4e9 if count % 60.0 != 0.0 => return None,
        9e8..4e9 => (date(1970, 1, 1), count, utc),
        9e11..4e12 => (date(1970, 1, 1), count / 1000.0, utc),
        _ => return None,
    };
    // A count of days with five decimals is only good to a second or so.
    let seconds = if zone.is_none() { (seconds / 60.0).round() * 60.0 } else { seconds.round() };
    let wall = DateTime::from(epoch).checked_add(SignedDuration::from_secs(seconds as i64)).ok()?;
    let seconds = Some((seconds as i64 % i64::from(SECONDS_A_DAY)) as i32);
    Some(Stamp { day: Some(Day::Known(wall.date())), seconds, zone })
}

#[derive(Clone, Copy)]
struct Scanner<'a> {
    rest: &'a str,
    dash: Dash,
}

#[derive(Clone, Copy)]
enum Field<'a> {
    Digits(&'a str),
    Month(i8),
}

impl<'a> Scanner<'a> {
    fn stamp(&mut self) -> Option<Stamp> {
        let day = self.attempt(Self::day).or_else(|| {
            self.attempt(|text| {
                text.weekday()?;
                text.day()
            })
        });
        let before_time = self.rest;
        let seconds = self.attempt(|text| text.time(day.is_some()));
        let time = &before_time[..before_time.len() - self.rest.len()];
        let is_range = self.dash == Dash::Range
            && self.rest.starts_with('-')
            && !time.starts_with('T')
            && (time.matches(':').count() < 2 || day.is_none());
        let zone = seconds.filter(|_| !is_range).and_then(|_| self.attempt(Self::zone));
        (day.is_some() || seconds.is_some()).then_some(Stamp { day, seconds, zone })
    }

    fn weekday(&mut self) -> Option<()> {
        let word = Some(self.word()).filter(|word| word.len() >= 2)?.to_lowercase();
        self.take(|c| matches!(c, ' ' | ',' | '.'));
        WEEKDAYS.split(' ').any(|day| day.starts_with(&word)).then_some(())
    }

    fn day(&mut self) -> Option<Day> {
        let is_separator = |c| matches!(c, '-' | '/' | '.' | ' ' | ',');
        let before = self.rest;
        let first = self.field()?;
        if let Field::Digits(digits) = first
            && matches!(digits.len(), 8 | 12 | 14)
        {
            self.rest = &before[8..];
            return known(year(&digits[..4])?, small(&digits[4..6])?, small(&digits[6..8])?);
        }
        let separator = self.take(is_separator).trim();
        let second = self.field()?;
        let same_separator = self.take(is_separator).trim() == separator;
        let Field::Digits(last) = self.field()? else { return None };
        match (first, second) {
            (Field::Month(month), Field::Digits(day)) => known(year(last)?, month, small(day)?),
            (Field::Digits(first), Field::Month(month)) if first.len() == 4 => {
                known(year(first)?, month, small(last)?)
            }
            (Field::Digits(day), Field::Month(month)) => known(year(last)?, month, small(day)?),
            (Field::Digits(first), Field::Digits(second)) if same_separator => match separator {
                "-" | "/" | "." if first.len() == 4 => {
                    known(year(first)?, small(second)?, small(last)?)
                }
                // Nobody who writes dots puts the month first.
                "." => known(year(last)?, small(second)?, small(first)?),
                "-" | "/" if separator == "/" || last.len() == 4 => {
                    let (first, second, year) = (small(first)?, small(second)?, year(last)?);
                    Some(Day::Unordered { first, second, year })
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn field(&mut self) -> Option<Field<'a>> {
        match self.digits() {
            "" => month(self.word()).map(Field::Month),
            digits => Some(Field::Digits(digits)),
        }
    }

    /// Without a date before it, `1.30` or `1300` is a number and not a time.
    fn time(&mut self, after_date: bool) -> Option<i32> {
        self.rest = self.rest.strip_prefix(" at ").unwrap_or(self.rest);
        self.take(|c| after_date && matches!(c, ' ' | ',' | '_' | 'T' | 't' | '\u{a0}'));
        let digits = self.digits();
        let (hour, minute, second) = if after_date && matches!(digits.len(), 4 | 6) {
            (&digits[..2], Some(&digits[2..4]), Some(&digits[4..]).filter(|s| !s.is_empty()))
        } else {
            let mut part = || {
                self.attempt(|text| {
                    let mark = text.take(|c| c == ':' || c == 'h' || (after_date && c == '.'));
                    Some(text.digits()).filter(|digits| mark.len() == 1 && digits.len() == 2)
                })
            };
            (digits, part(), part())
        };
        let fraction = second.and_then(|_| {
            self.attempt(|text| {
                text.rest = text.rest.strip_prefix('.')?;
                Some(text.digits())
            })
        });
        let marker = self.attempt(|text| {
            text.take(char::is_whitespace);
            let word = text.take(|c| c.is_alphabetic() || c == '.');
            let markers = ["am", "a.m.", "pm", "p.m.", "h", "uhr"];
            markers.into_iter().find(|marker| marker.eq_ignore_ascii_case(word))
        });
        let hour = match (small(hour)?, marker) {
            (hour @ 1..=12, Some("am" | "a.m.")) => hour % 12,
            (hour @ 1..=12, Some("pm" | "p.m.")) => hour % 12 + 12,
            (hour, Some("h" | "uhr")) => hour,
            (hour, None) if minute.is_some() => hour,
            _ => return None,
        };
        let [minute, second] = [minute, second].map(|part| part.map_or(Some(0), small));
        let (minute, second) = (minute.filter(|&m| m < 60)?, second.filter(|&s| s < 60)?);
        let rounding = fraction.is_some_and(|digits| digits >= "5");
        let seconds = i32::from(hour) * 3600 + i32::from(minute) * 60 + i32::from(second);
        Some(seconds + i32::from(rounding)).filter(|&seconds| seconds <= SECONDS_A_DAY)
    }

    fn zone(&mut self) -> Option<Suffix> {
        let bracketed = self.take(|c| c == ' ' || c == '(').contains('(');
        let before = self.rest;
        self.word();
        if self.rest.starts_with(['+', '-']) {
            self.rest = &self.rest[1..];
            self.take(|c| c.is_ascii_digit() || c == ':');
        }
        let suffix = Suffix::parse(&before[..before.len() - self.rest.len()])?;
        self.take(|c| bracketed && c == ')');
        // The offset has settled the instant, so `[Europe/Paris]` adds nothing.
        if self.rest.starts_with('[') {
            self.rest = self.rest.split_once(']')?.1;
        }
        Some(suffix)
    }

    /// Passes the dash or word between a start and an end, if there is one and an end follows.
    fn range_mark(&mut self) -> bool {
        self.take(char::is_whitespace);
        let found = !self.take(|c| matches!(c, '-' | '–' | '—' | '/')).is_empty()
            || matches!(self.word(), "to" | "bis");
        self.take(char::is_whitespace);
        found && !self.rest.is_empty()
    }

    /// Runs `parse`, and gives back what it took if it fails.
    fn attempt<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = *self;
        parse(&mut ahead).inspect(|_| *self = ahead)
    }

    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn digits(&mut self) -> &'a str {
        self.take(|c| c.is_ascii_digit())
    }

    fn word(&mut self) -> &'a str {
        self.take(char::is_alphabetic)
    }
}

fn known(year: i16, month: i8, day: i8) -> Option<Day> {
    Date::new(year, month, day).ok().map(Day::Known)
}

fn small(digits: &str) -> Option<i8> {
    digits.parse().ok().filter(|_| digits.len() <= 2)
}

fn year(digits: &str) -> Option<i16> {
    let year: i16 = digits.parse().ok()?;
    Some(if digits.len() == 2 { 2000 + year } else { year }).filter(|year| YEARS.contains(year))
}

fn month(word: &str) -> Option<i8> {
    let word = Some(word).filter(|word| (3..12).contains(&word.len())).map(words::fold)?;
    let is_named = |names: &str| names.split(' ').any(|name| name.starts_with(&word));
    (1..).zip(MONTHS).find(|(_, names)| is_named(names)).map(|(month, _)| month)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Moment;

    #[test]
    fn every_usual_spelling_is_the_same_wall_time() {
        let cells = "2026-03-31T13:00|2026-03-31 13:00:00.000|2026/3/31 13:00|31.03.2026 13:00|\
            31.3.26 13.00|31. März 2026, 13 Uhr|31/03/2026 13h00|3/31/2026 1:00:00 PM|\
            Mar 31, 2026 1 pm|Tue, 31 Mar 2026 13:00|31-MAR-26 13:00|202603311300|\
            20260331T130000|46112.54167|2026-03-31T12:59:59.997";
        for cell in cells.split('|') {
            let expected = Moment { wall: date(2026, 3, 31).at(13, 0, 0, 0), offset: None };
            assert_eq!(Moment::parse(cell), Ok(expected), "{cell}");
        }
    }

    #[test]
    fn every_usual_offset_gives_the_same_instant() {
        let cells = "2026-03-31T11:00Z|2026-03-31 11:00 UTC|2026-03-31T16:30+0530|\
            2026-03-31 07:00:00 -04:00|31/03/2026 13:00:00 (CEST)|2026-03-31 13:00 GMT+2|\
            2026-03-31T13:00+02:00[Europe/Paris]|1774954800|1774954800000";
        for cell in cells.split('|') {
            let instant = Moment::parse(cell).unwrap().instant().unwrap();
            assert_eq!(instant.to_string(), "2026-03-31T11:00:00Z", "{cell}");
        }
    }

    #[test]
    fn twelve_in_the_morning_is_midnight_and_twenty_four_is_the_next() {
        let wall = |cell| Moment::parse(cell).unwrap().wall.to_string();
        assert_eq!(wall("Jan 1, 2026 12:15 AM"), "2026-01-01T00:15:00");
        assert_eq!(wall("Jan 1, 2026 12:15 PM"), "2026-01-01T12:15:00");
        assert_eq!(wall("2026-01-01 24:00"), "2026-01-02T00:00:00");
    }

    #[test]
    fn what_is_impossible_or_half_there_is_not_a_time() {
        let cells = "2026-02-30 00:00|2026-01-01 25:00|2026-01-01 13:00 PM|2026-01-01T0|\
            2026-01-01 00:00 XYZ|26-01-02 00:00|01/02/2026 00:00|2026013101|2026-07-01 00:00 CET|12.5";
        for cell in cells.split('|') {
            assert!(Moment::parse(cell).is_err(), "{cell}");
        }
    }
}
