//! Points in time as people type them.

use std::str::FromStr;

use ebbtide_scheduler::{Instant, Span};
use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time, Weekday};
use jiff::tz::TimeZone;

use super::now;

/// A time such as `6h`, `18:00` or `friday 9:00`, which may mean a coming one or a past one.
#[derive(Clone, Debug)]
pub struct When(Form);

#[derive(Clone, Debug)]
enum Form {
    Exact(Instant),
    /// `6h`: in the direction in which the option looks.
    Away(Span),
    /// `in 6h` or `6h ago`.
    FromNow(Span),
    Calendar(Day, Time, Option<TimeZone>),
}

#[derive(Clone, Copy, Debug)]
enum Day {
    Any,
    FromToday(i8),
    Every(Weekday),
    On(Date),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is not a time; write it like 6h, 18:00, \"friday 9:00\", 2030-01-31T18:00:00Z or \
     1-12:00:00"
)]
pub struct WhenError(String);

impl When {
    /// The next such time.
    pub fn coming(&self) -> Instant {
        self.coming_after(now())
    }

    /// The first such time of day after `start`. A length still counts from now.
    pub fn coming_after(&self, start: Instant) -> Instant {
        self.resolve(now(), &TimeZone::system(), start, 1)
    }

    /// The latest such time: `6h` is six hours ago.
    pub fn past(&self) -> Instant {
        self.resolve(now(), &TimeZone::system(), now(), -1)
    }

    fn resolve(&self, now: Instant, home: &TimeZone, start: Instant, direction: i8) -> Instant {
        let (day, time, zone) = match &self.0 {
            Form::Exact(instant) => return *instant,
            Form::Away(span) => return now + *span * f64::from(direction),
            Form::FromNow(span) => return now + *span,
            Form::Calendar(day, time, zone) => (*day, *time, zone.as_ref().unwrap_or(home)),
        };
        let date_of = |instant: Instant| zone.to_datetime(instant.timestamp()).date();
        let on = |date: Date| zone.to_timestamp(date.to_datetime(time)).ok().map(Instant::from);
        let nearest = |weekday: Option<Weekday>| {
            (0..=7)
                .map(|days| date_of(start).saturating_add((days * direction).days()))
                .filter(|date| weekday.is_none_or(|weekday| date.weekday() == weekday))
                .filter_map(on)
                .find(|&instant| (instant > start) == (direction > 0))
        };
        let found = match day {
            Day::Any => nearest(None),
            Day::Every(weekday) => nearest(Some(weekday)),
            Day::FromToday(days) => on(date_of(now).saturating_add(days.days())),
            Day::On(date) => on(date),
        };
        found.unwrap_or(Instant::NEVER)
    }
}

impl FromStr for When {
    type Err = WhenError;

    fn from_str(text: &str) -> Result<Self, WhenError> {
        let text = text.trim();
        let exact = text.parse::<jiff::Timestamp>().ok().map(|exact| Form::Exact(exact.into()));
        exact
            .or_else(|| calendar(text))
            .or_else(|| relative(text))
            .map(Self)
            .ok_or_else(|| WhenError(text.into()))
    }
}

fn relative(text: &str) -> Option<Form> {
    if text == "now" {
        Some(Form::FromNow(Span::ZERO))
    } else if let Some(ahead) = ["now+", "+", "in "].iter().find_map(|&it| text.strip_prefix(it)) {
        ahead.parse::<Span>().ok().map(Form::FromNow)
    } else if let Some(back) = text.strip_suffix(" ago").or(text.strip_prefix('-')) {
        back.parse::<Span>().ok().map(|span| Form::FromNow(Span::ZERO - span))
    } else {
        text.parse::<Span>().ok().map(Form::Away)
    }
}

/// A day, a time of day or both, and then perhaps a zone.
fn calendar(text: &str) -> Option<Form> {
    let (text, zone) = text
        .rsplit_once(' ')
        .and_then(|(rest, last)| Some((rest.trim_end(), Some(TimeZone::get(last).ok()?))))
        .unwrap_or((text, None));
    let text = text.to_lowercase();
    let (day, time) = if let Ok(both) = text.parse::<DateTime>() {
        (Day::On(both.date()), both.time())
    } else if let Some(time) = time_of_day(&text) {
        (Day::Any, time)
    } else {
        let (first, rest) = text.split_once(' ').unwrap_or((&text, "midnight"));
        (day(first)?, time_of_day(rest.trim_start_matches("at "))?)
    };
    Some(Form::Calendar(day, time, zone))
}

fn day(word: &str) -> Option<Day> {
    const WEEK: [&str; 7] =
        ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
    match word {
        "yesterday" => Some(Day::FromToday(-1)),
        "today" => Some(Day::FromToday(0)),
        "tomorrow" => Some(Day::FromToday(1)),
        _ => WEEK
            .into_iter()
            .zip(Weekday::Monday.cycle_forward())
            .find(|(name, _)| word.len() >= 3 && name.starts_with(word))
            .map(|(_, weekday)| Day::Every(weekday))
            .or_else(|| word.parse().ok().map(Day::On)),
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    match text.replace(' ', "").as_str() {
        "midnight" => Some(Time::midnight()),
        "noon" => Time::new(12, 0, 0, 0).ok(),
        clock => ["%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p"]
            .into_iter()
            .find_map(|format| Time::strptime(format, clock).ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As seen from Berlin at 10:00 on the Friday before the clocks go forward.
    fn resolved(text: &str, direction: i8) -> String {
        let now = "2026-03-27T09:00:00Z".parse::<jiff::Timestamp>().unwrap().into();
        let berlin = TimeZone::get("Europe/Berlin").unwrap();
        text.parse::<When>().unwrap().resolve(now, &berlin, now, direction).to_string()
    }

    #[test]
    fn a_coming_time_is_the_next_one_on_the_local_clock() {
        for (text, expected) in [
            ("6h", "2026-03-27T15:00:00Z"),
            ("now+6hours", "2026-03-27T15:00:00Z"),
            ("1-12:00:00", "2026-03-28T21:00:00Z"),
            ("18:00", "2026-03-27T17:00:00Z"),
            ("6pm", "2026-03-27T17:00:00Z"),
            ("18:00 UTC", "2026-03-27T18:00:00Z"),
            ("9:00", "2026-03-28T08:00:00Z"),
            ("tomorrow noon", "2026-03-28T11:00:00Z"),
            ("Friday 11:00", "2026-03-27T10:00:00Z"),
            ("friday 9:00", "2026-04-03T07:00:00Z"),
            ("sun 2:30", "2026-03-29T01:30:00Z"),
            ("2026-04-01", "2026-03-31T22:00:00Z"),
            ("2026-04-01 9:00", "2026-04-01T07:00:00Z"),
            ("2026-04-01T09:00 Asia/Tokyo", "2026-04-01T00:00:00Z"),
            ("2026-04-01T09:00:00-05:00", "2026-04-01T14:00:00Z"),
        ] {
            assert_eq!(resolved(text, 1), expected, "{text}");
        }
    }

    #[test]
    fn a_past_time_is_the_latest_one() {
        for (text, expected) in [
            ("6h", "2026-03-27T03:00:00Z"),
            ("2d ago", "2026-03-25T09:00:00Z"),
            ("18:00", "2026-03-26T17:00:00Z"),
            ("monday", "2026-03-22T23:00:00Z"),
            ("yesterday", "2026-03-25T23:00:00Z"),
        ] {
            assert_eq!(resolved(text, -1), expected, "{text}");
        }
    }

    #[test]
    fn what_is_no_time_is_refused() {
        for text in ["", "6", "soon", "25:00", "t 9:00", "2026-02-30", "9:00 Mars/Olympus", "é"] {
            assert!(text.parse::<When>().is_err(), "{text}");
        }
    }
}
