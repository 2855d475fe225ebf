//! Tables that number each day's hours or periods instead of giving times.

use std::collections::BTreeMap;

use ebbtide_scheduler::Span;
use itertools::{Itertools, izip};
use jiff::SignedDuration;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::repeated::split_label;
use crate::input::Row;
use crate::series::Records;
use crate::time::LocalDay;
use crate::{Cause, Edge, ReadError};

const HOUR: Span = Span::from_hours(1);
/// Higher numbers in a column of hours are those of shorter periods.
const MAX_HOURS: u16 = 25;

#[derive(Clone, Copy)]
pub struct Numbering {
    pub column: usize,
    /// Whether the column is named for hours. A period may have any length.
    pub counts_hours: bool,
    /// The length of a period, or of a part of an hour, if the header is known to have one.
    pub length: Option<Span>,
    pub part: Option<Part>,
}

/// A column that divides the hours.
#[derive(Clone, Copy)]
pub enum Part {
    /// Numbered from 1 within each hour.
    Interval(usize),
    Minute(usize),
}

impl Part {
    pub fn column(self) -> usize {
        let (Self::Interval(column) | Self::Minute(column)) = self;
        column
    }
}

/// Rows whose entries so far start at their day's midnight.
pub struct NumberedRows<'a> {
    pub numbering: Numbering,
    pub rows: &'a [Row<'a>],
    pub zone: &'a TimeZone,
    /// Whether hour 1 starts or ends at 01:00, if the header or the user says.
    pub edge: Option<Edge>,
    /// The user's length of a period.
    pub given_length: Option<Span>,
}

impl NumberedRows<'_> {
    /// Moves each entry to its hour or period.
    pub fn place(&self, records: &mut Records) -> Result<(), ReadError> {
        let numbers = self.numbers(self.numbering.column)?;
        if self.numbering.counts_hours && numbers.iter().all(|&number| number <= MAX_HOURS) {
            self.place_hours(records, &numbers)
        } else {
            self.place_periods(records, &numbers)
        }
    }

    fn numbers(&self, column: usize) -> Result<Vec<u16>, ReadError> {
        let number = |row: &Row| count(row.cell(column)).ok_or_else(|| not_a_time(row, column));
        self.rows.iter().map(number).collect()
    }

    /// On a day when the clocks change, numbers that fill the day count elapsed hours. Numbers that
    /// skip or repeat one, or run to 24, follow the clock.
    fn place_hours(&self, records: &mut Records, numbers: &[u16]) -> Result<(), ReadError> {
        let column = self.numbering.column;
        let from_zero = match self.edge {
            Some(Edge::Start) => numbers.iter().all(|&number| number < 24) || numbers.contains(&0),
            Some(Edge::End) => false,
            None => numbers.contains(&0),
        };
        let index = |(&number, row): (&u16, &Row)| {
            number.checked_sub(u16::from(!from_zero)).ok_or_else(|| not_a_time(row, column))
        };
        let indices: Vec<u16> = numbers.iter().zip(self.rows).map(index).try_collect()?;
        let (into_hour, step) = self.parts()?;
        records.step = step.or(Some(HOUR).filter(|_| !from_zero && self.numbering.part.is_none()));

        let mut days = BTreeMap::<Date, Vec<(u16, Span)>>::new();
        for (entry, &index, &into_hour) in izip!(&records.entries, &indices, &into_hour) {
            days.entry(entry.start.wall.date()).or_default().push((index, into_hour));
        }
        let count = |times: &[(u16, Span)]| times.iter().map(|time| time.0 + 1).max().unwrap_or(0);
        let hours = |date| LocalDay::new(date, self.zone).length().hours() as u16;
        let shows_base = from_zero
            || self.edge.is_some()
            || days.iter().any(|(&date, times)| count(times) >= hours(date).min(24));
        let last_day = days.keys().next_back().copied();
        let counts_elapsed = |(&date, times): (&Date, &Vec<(u16, Span)>)| {
            let (count, hours) = (count(times), hours(date));
            let repeats = !times.iter().all_unique();
            let skips = times.iter().map(|time| time.0).unique().count() < count.into();
            // The last day may have been cut off before its 25th hour.
            let runs_to_24 = count == 24 && (hours < 24 || Some(date) != last_day);
            let elapsed = if !shows_base {
                Err(Cause::UnclearHours(date))
            } else if hours != 24 && count == hours && !(from_zero && skips && hours < 24) {
                Ok(true)
            } else if hours == 24 || from_zero || repeats || runs_to_24 {
                Ok(false)
            } else {
                Err(Cause::IncompleteDay(date))
            };
            (date, elapsed)
        };
        let counts_elapsed: BTreeMap<_, _> = days.iter().map(counts_elapsed).collect();

        for (entry, index, into_hour, row) in
            izip!(&mut records.entries, indices, into_hour, self.rows)
        {
            let date = entry.start.wall.date();
            let start = if counts_elapsed[&date].clone().map_err(|cause| cause.at(row.line))? {
                let hour = LocalDay::new(date, self.zone).period(index, HOUR);
                hour.map(|(start, _)| (start + into_hour).into())
            } else {
                let since_midnight = Span::from_hours(index.into()) + into_hour;
                let since_midnight = SignedDuration::from_millis(since_midnight.millis());
                entry.start.wall = entry.start.wall.saturating_add(since_midnight);
                Some(entry.start).filter(|_| index < 24)
            };
            entry.start = start.ok_or_else(|| not_a_time(row, column))?;
        }
        Ok(())
    }

    /// How far into its hour each row starts, and the length of a numbered part.
    fn parts(&self) -> Result<(Vec<Span>, Option<Span>), ReadError> {
        let Some(part) = self.numbering.part else {
            return Ok((vec![Span::ZERO; self.rows.len()], None));
        };
        let numbers = self.numbers(part.column())?;
        let (first, length) = match part {
            Part::Minute(_) => (0, Span::from_mins(1)),
            Part::Interval(_) => {
                // The highest number is an hour's last only if another hour has it too.
                let max = numbers.iter().copied().max().unwrap_or(1);
                let is_shown = numbers.iter().filter(|&&number| number == max).count() > 1;
                let shown = Some(max).filter(|max| is_shown && [2, 4, 12].contains(max));
                let shown = shown.map(|count| Span::from_mins(60 / i64::from(count)));
                let length = self.numbering.length.or(shown).or(self.given_length);
                (1, length.ok_or(Cause::UnclearLength)?)
            }
        };
        let into_hour = |(&number, row): (&u16, &Row)| {
            let offset = number.checked_sub(first).map(|index| length * f64::from(index));
            offset.filter(|&offset| offset < HOUR).ok_or_else(|| not_a_time(row, part.column()))
        };
        let into_hour = numbers.iter().zip(self.rows).map(into_hour).try_collect()?;
        Ok((into_hour, matches!(part, Part::Interval(_)).then_some(length)))
    }

    /// Periods count elapsed time. Markets only ever move to shorter ones, so a day with fewer
    /// than the day before it is incomplete.
    fn place_periods(&self, records: &mut Records, numbers: &[u16]) -> Result<(), ReadError> {
        let first = u16::from(!numbers.contains(&0));
        let mut counts = BTreeMap::<Date, u16>::new();
        for (entry, &number) in records.entries.iter().zip(numbers) {
            let count = counts.entry(entry.start.wall.date()).or_default();
            *count = (number - first).saturating_add(1).max(*count);
        }
        let filling = |(&date, &count)| LocalDay::new(date, self.zone).resolution(count);
        // One day of 24 periods may be half a day of half-hours.
        let shows_hours = self.numbering.counts_hours
            || counts.iter().filter(|&day| filling(day) == Some(HOUR)).count() > 1;
        let (mut lengths, mut shown) = (BTreeMap::new(), None);
        for day in &counts {
            let own = filling(day).filter(|&length| length < HOUR || shows_hours);
            shown = shown.into_iter().chain(own).min();
            // Only a single day can be mistaken for another resolution's.
            let given = self
                .given_length
                .filter(|&given| shown.is_none_or(|shown| counts.len() == 1 && given < shown));
            lengths.insert(*day.0, self.numbering.length.or(given).or(shown));
        }
        for (entry, &number, row) in izip!(&mut records.entries, numbers, self.rows) {
            let date = entry.start.wall.date();
            let length = lengths[&date].ok_or(Cause::UnclearLength.at(row.line))?;
            let period = LocalDay::new(date, self.zone).period(number - first, length);
            let (start, end) = period.ok_or_else(|| not_a_time(row, self.numbering.column))?;
            (entry.start, entry.end) = (start.into(), Some(end.into()));
        }
        Ok(())
    }
}

/// The number of an hour or period, which a spreadsheet may have given decimals.
pub fn count(cell: &str) -> Option<u16> {
    let (cell, _) = split_label(cell);
    let (whole, decimals) = cell.split_once(['.', ',']).unwrap_or((&cell, ""));
    let is_whole = decimals.len() < 3 && decimals.bytes().all(|digit| digit == b'0');
    whole.parse().ok().filter(|_| is_whole)
}

fn not_a_time(row: &Row, column: usize) -> ReadError {
    Cause::NotATime(row.cell(column).into()).at(row.line)
}
