//! Reads the times of a table's rows, with what only a whole column can settle.

use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::civil::{Date, Time};
use jiff::{SignedDuration, ToSpan};

use super::clock::{Clock, When};
use crate::input::Row;
use crate::series::{Entry, Records};
use crate::time::zones::Suffix;
use crate::time::{self, Dash, Day, LocalDay, Moment, SECONDS_A_DAY, Stamp};
use crate::{Cause, DateOrder, Options, ReadError};

/// One entry for each row, still without its value.
pub fn read<'a>(clock: &Clock, rows: &[Row], options: &Options) -> Result<Records<'a>, ReadError> {
    let stamps = stamps(clock, rows)?;
    let mut days = stamps.iter().flat_map(|(start, end)| [start.day, end.and_then(|end| end.day)]);
    let order =
        days.find_map(|day| day.and_then(Day::order)).or(clock.order).or(options.date_order);
    let entry = |(row, &(start, end)): (&Row, &(Stamp, Option<Stamp>))| {
        let moments = moments(start, end, order, row.cell(clock.start.date));
        let (start, end) = moments.map_err(|cause| cause.at(row.line))?;
        Ok::<_, ReadError>(Entry { line: row.line, start, end, value: "", unit: "" })
    };
    let mut records = Records {
        entries: rows.iter().zip(&stamps).map(entry).try_collect()?,
        zone: clock.zone.clone(),
        times_are_ends: clock.times_are_ends,
        ..Records::default()
    };

    let has_time = |seconds| stamps.iter().any(|(start, _)| start.seconds == Some(seconds));
    let is_bare_date = |entry: &Entry| {
        entry.start.wall.time() == Time::MIN && entry.start.offset.is_none() && entry.end.is_none()
    };
    if let Some(column) = clock.numbers {
        number_periods(&mut records, rows, column, options)?;
    } else if has_time(SECONDS_A_DAY) && !has_time(0) && stamps.iter().all(|(_, end)| end.is_none())
    {
        records.times_are_ends = true;
        records
            .warnings
            .push("the times run to 24:00, so each is taken to end its interval".into());
    } else if records.entries.iter().all(is_bare_date) && (rows.len() > 1 || !has_time(0)) {
        for Entry { start, end, .. } in &mut records.entries {
            *end = Some(Moment { wall: start.wall.saturating_add(1.day()), offset: None });
        }
    }
    Ok(records)
}

fn stamps(clock: &Clock, rows: &[Row]) -> Result<Vec<(Stamp, Option<Stamp>)>, ReadError> {
    let dash = dash(rows, clock.start.time.unwrap_or(clock.start.date));
    let mut day_above = None;
    let mut stamps_of = |row: Row| {
        let (mut start, range_end) = stamp(row, clock.start, dash)?;
        // People write the date only beside a day's first hour.
        if clock.start.time.or(clock.numbers).is_some() {
            start.day = start.day.or(day_above);
            day_above = start.day;
        }
        let end = clock.end.filter(|end| !row.cell(end.date).is_empty());
        let end = end.map(|end| stamp(row, end, Dash::Offset)).transpose()?.map(|(end, _)| end);
        if let Some(cell) = clock.suffixes.map(|c| row.cell(c)).filter(|_| start.zone.is_none()) {
            start.zone = Some(Suffix::parse(cell).ok_or_else(|| Cause::NotATime(cell.into()))?);
        }
        Ok((start, end.or(range_end)))
    };
    rows.iter().map(|&row| stamps_of(row).map_err(|cause: Cause| cause.at(row.line))).collect()
}

fn stamp(row: Row, when: When, dash: Dash) -> Result<(Stamp, Option<Stamp>), Cause> {
    let parse = |cell: &str| time::parse(cell, dash).ok_or_else(|| Cause::NotATime(cell.into()));
    let Some(time) = when.time else { return parse(row.cell(when.date)) };
    let day = match row.cell(when.date) {
        "" => None,
        date => parse(date)?.0.day,
    };
    let (time, end) = parse(row.cell(time))?;
    Ok((Stamp { day, ..time }, end))
}

/// An offset stays the same from row to row, and the end of a range does not.
fn dash(rows: &[Row], column: usize) -> Dash {
    let tails = rows.iter().filter_map(|row| row.cell(column).rsplit_once('-'));
    if tails.dedup().take(3).map(|(_, tail)| tail).all_unique() {
        Dash::Range
    } else {
        Dash::Offset
    }
}

fn moments(
    start: Stamp,
    end: Option<Stamp>,
    order: Option<DateOrder>,
    text: &str,
) -> Result<(Moment, Option<Moment>), Cause> {
    let from = start.moment(order, text)?;
    let Some(end) = end else { return Ok((from, None)) };
    let mut until = Stamp { day: end.day.or(start.day), ..end }.moment(order, text)?;
    if end.day.is_none() {
        until.offset = until.offset.or(from.offset);
        // 23:00-00:00 ends on the next day, but the clock change's 02:45-02:00 does not.
        let set_back = from.wall.duration_since(until.wall);
        if set_back >= SignedDuration::from_hours(1) || end.seconds == Some(0) {
            until.wall = until.wall.saturating_add(1.day());
        }
    }
    // 00:59 and 00:59:59 name the last moment of an interval, not the first one after it.
    let short_by = match (until.wall.minute() % 15, until.wall.second()) {
        (_, 59) => 1,
        (14, 0) if from.wall.minute() % 15 == 0 => 60,
        _ => 0,
    };
    until.wall = until.wall.saturating_add(SignedDuration::from_secs(short_by));
    Ok((from, Some(until)))
}

/// Hours 0 to 23 are the clock's. Periods from 1 on are elapsed time, and fill their day.
fn number_periods(
    records: &mut Records,
    rows: &[Row],
    column: usize,
    options: &Options,
) -> Result<(), ReadError> {
    let not_a_time = |row: &Row| Cause::NotATime(row.cell(column).into()).at(row.line);
    let number = |row: &Row| row.cell(column).parse::<u16>().map_err(|_| not_a_time(row));
    let numbers: Vec<u16> = rows.iter().map(number).try_collect()?;
    let named_as_ends = std::mem::take(&mut records.times_are_ends);
    if numbers.contains(&0) && !named_as_ends {
        for ((entry, &hour), row) in records.entries.iter_mut().zip(&numbers).zip(rows) {
            let time = i8::try_from(hour).ok().and_then(|hour| Time::new(hour, 0, 0, 0).ok());
            entry.start.wall =
                entry.start.wall.date().to_datetime(time.ok_or_else(|| not_a_time(row))?);
        }
        return Ok(());
    }
    let zone = records.zone.as_ref().or(options.timezone.as_ref().map(|zone| zone.rules()));
    let zone = zone.ok_or(Cause::NoZone)?;
    let mut counts = BTreeMap::<Date, u16>::new();
    for (entry, &number) in records.entries.iter().zip(&numbers) {
        let count = counts.entry(entry.start.wall.date()).or_default();
        *count = number.max(*count);
    }
    for ((entry, &number), row) in records.entries.iter_mut().zip(&numbers).zip(rows) {
        let date = entry.start.wall.date();
        let day = LocalDay::new(date, zone);
        let hourly = day.resolution(24).filter(|_| named_as_ends);
        let resolution = day.resolution(counts[&date]).or(hourly);
        let resolution = resolution.ok_or(Cause::IncompleteDay(date).at(row.line))?;
        let period = number.checked_sub(1).and_then(|index| day.period(index, resolution));
        let (start, end) = period.ok_or_else(|| not_a_time(row))?;
        (entry.start, entry.end) = (start.into(), Some(end.into()));
    }
    Ok(())
}
