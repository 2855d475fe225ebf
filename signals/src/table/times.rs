//! Reads the times of a table's rows, with what only a whole column can settle.

use std::collections::BTreeSet;

use ebbtide_scheduler::Span;
use itertools::Itertools;
use jiff::civil::Time;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, ToSpan};

use super::clock::{Clock, When};
use super::numbered::NumberedRows;
use super::repeated::{self, split_label};
use crate::input::Row;
use crate::series::{Entry, Records};
use crate::time::zones::Suffix;
use crate::time::{self, Dash, Day, LocalDay, Moment, SECONDS_A_DAY, Stamp};
use crate::{Cause, DateOrder, Edge, Options, ReadError, Zone};

/// A row's time, and its end if it has one.
type RowStamps = (Stamp, Option<Stamp>);

const SECONDS_AN_HOUR: i32 = 3600;

/// One entry for each row, still without its value.
pub fn read<'a>(clock: &Clock, rows: &[Row], options: &Options) -> Result<Records<'a>, ReadError> {
    let mut stamps = stamps(clock, rows)?;
    move_closing_midnights(&mut stamps);
    let mut days = stamps.iter().flat_map(|(start, end)| [start.day, end.and_then(|end| end.day)]);
    let order =
        days.find_map(|day| day.and_then(Day::order)).or(clock.order).or(options.date_order);
    let entry = |(row, &(start, end)): (&Row, &RowStamps)| {
        let moments = moments(start, end, order, row.cell(clock.start.date));
        let (start, end) = moments.map_err(|cause| cause.at(row.line))?;
        Ok::<_, ReadError>(Entry { line: row.line, start, end, value: "", unit: "" })
    };
    let mut records = Records {
        entries: rows.iter().zip(&stamps).map(entry).try_collect()?,
        zone: clock.zone.clone(),
        ..Records::default()
    };
    let has_ends = stamps.iter().any(|(_, end)| end.is_some());
    if has_ends {
        extend_last_moments(&mut records.entries);
    }
    let zone = clock.zone.as_ref().or(options.timezone.as_ref().map(Zone::rules));
    let given_edge = options.stamps.filter(|_| !clock.is_providers);
    let edge = clock.edge.or(given_edge);
    let has_time = |seconds| stamps.iter().any(|(start, _)| start.seconds == Some(seconds));
    let is_bare_date = |entry: &Entry| {
        entry.start.wall.time() == Time::MIN && entry.start.offset.is_none() && entry.end.is_none()
    };
    if let Some(numbering) = clock.numbering {
        let (zone, given_length) = (zone.ok_or(Cause::NoZone)?, options.interval.map(|i| i.0));
        NumberedRows { numbering, rows, zone, edge, given_length }.place(&mut records)?;
    } else if has_ends {
        zone.into_iter().for_each(|zone| place_elapsed_ranges(&mut records, &stamps, zone));
    } else if records.entries.iter().all(is_bare_date)
        && !has_time(SECONDS_A_DAY)
        && (rows.len() > 1 || !has_time(0))
    {
        records.ends_are_assumed = true;
        for Entry { start, end, .. } in &mut records.entries {
            *end = Some(Moment { wall: start.wall.saturating_add(1.day()), offset: None });
        }
    } else {
        if edge.is_none() && has_time(SECONDS_A_DAY) && !has_time(0) {
            records.times_are_ends = true;
            let warning = "the times run to 24:00, so each is taken to end its interval";
            records.warnings.push(warning.into());
        } else if edge.is_none() && !clock.is_providers && closes_whole_days(&records.entries) {
            return Err(Cause::UnclearStamps.into());
        } else {
            records.times_are_ends = edge == Some(Edge::End);
        }
        if let Ok(lone) = records.entries.iter().map(|entry| entry.start).all_equal_value() {
            records.step = clock.lone_length.or(options.interval.map(|length| length.0));
            // Markets' short intervals begin on such minutes. Another time is just someone's "now".
            let (minute, second) = (lone.wall.minute(), lone.wall.second());
            let is_short = minute != 0 && minute % 5 == 0 && second == 0;
            if records.step.is_none() && is_short && !clock.is_providers {
                return Err(Cause::UnclearLength.into());
            }
        }
    }
    if let Some(given) = given_edge.filter(|&given| edge != Some(given)) {
        let warning = format!("the header says where its times lie, so `{given}` is not applied");
        records.warnings.push(warning);
    }
    if let Some(zone) = zone {
        let numbers = clock.numbering.map(|numbering| numbering.column);
        let labelled = numbers.or(clock.start.time).unwrap_or(clock.start.date);
        repeated::resolve(&mut records, rows, zone, clock.flag, labelled);
    }
    Ok(records)
}

/// Whether the times run from one step after a midnight to a midnight, as the ends of whole days'
/// intervals do.
fn closes_whole_days(entries: &[Entry]) -> bool {
    let walls = entries.iter().map(|entry| entry.start.wall).sorted().dedup().collect_vec();
    let [first, second, .., last] = walls[..] else { return false };
    last.time() == Time::MIN
        && first.time().duration_since(Time::MIN) == second.duration_since(first)
}

/// Where each day's rows run from 01:00 to 00:00 under one date, that midnight is its 24:00.
fn move_closing_midnights(stamps: &mut [RowStamps]) {
    let closes_day = |day: &[RowStamps]| {
        let [before @ .., (last, None)] = day else { return false };
        let seconds = || before.iter().map(|(stamp, _)| stamp.seconds.unwrap_or(0));
        // The clocks go back by an hour at most.
        last.seconds == Some(0)
            && before.len() > 1
            && seconds().all(|seconds| seconds > 0)
            && seconds().tuple_windows().all(|(a, b)| b > a - SECONDS_AN_HOUR)
            && seconds().next_back() >= Some(SECONDS_A_DAY - SECONDS_AN_HOUR)
    };
    let days = stamps.chunk_by_mut(|a, b| a.0.day == b.0.day);
    for day in days.filter(|day| closes_day(day)) {
        day[day.len() - 1].0.seconds = Some(SECONDS_A_DAY);
    }
}

/// On a day when the clocks change, ranges such as `02-03` count elapsed time if they run to
/// `24-25`, or if they include the skipped hour and stop at `22-23`.
fn place_elapsed_ranges(records: &mut Records, stamps: &[RowStamps], zone: &TimeZone) {
    let seconds = |entry: &Entry, &(start, end): &RowStamps| {
        end.filter(|end| end.day.is_none() && start.zone.is_none())?.seconds?;
        let length = entry.end?.wall.duration_since(entry.start.wall).as_secs();
        Some((start.seconds?, start.seconds? + i32::try_from(length).ok()?))
    };
    let date = |entry: &Entry, start: i32| {
        entry.start.wall.saturating_sub(SignedDuration::from_secs(start.into())).date()
    };
    let ranges = records.entries.iter_mut().zip(stamps);
    let ranges = ranges.filter_map(|(entry, stamps)| seconds(entry, stamps).map(|it| (entry, it)));
    for (date, ranges) in ranges.into_group_map_by(|(entry, (start, _))| date(entry, *start)) {
        let day = LocalDay::new(date, zone);
        let last_end =
            ranges.iter().map(|&(_, (start, end))| end.max(start + 1)).max().unwrap_or(0);
        let is_skipped = |entry: &Entry| {
            let offset = zone.to_ambiguous_timestamp(entry.start.wall).offset();
            matches!(offset, AmbiguousOffset::Gap { .. })
        };
        let is_elapsed = day.length() == Span::from_secs(last_end.into())
            && (last_end > SECONDS_A_DAY || ranges.iter().any(|(entry, _)| is_skipped(entry)));
        for (entry, (start, end)) in ranges.into_iter().filter(|_| is_elapsed) {
            let at = |seconds: i32| Moment::from(day.start + Span::from_secs(seconds.into()));
            (entry.start, entry.end) = (at(start), Some(at(end)));
        }
    }
}

fn stamps(clock: &Clock, rows: &[Row]) -> Result<Vec<RowStamps>, ReadError> {
    let dash = dash(rows, clock.start.time.unwrap_or(clock.start.date));
    let mut day_above = None;
    let mut stamps_of = |row: Row| {
        let (mut start, range_end) = stamp(row, clock.start, dash)?;
        // People write the date only beside a day's first hour.
        if clock.start.time.is_some() || clock.numbering.is_some() {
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

fn stamp(row: Row, when: When, dash: Dash) -> Result<RowStamps, Cause> {
    let parse = |cell: &str| {
        let parsed = time::parse(cell, dash).or_else(|| time::parse(&split_label(cell).0, dash));
        parsed.ok_or_else(|| Cause::NotATime(cell.into()))
    };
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
    Ok((from, Some(until)))
}

/// 00:59 and 00:59:59 name the last moment of an interval, unless that would reach into the next.
/// 00:04 does so only if the next one starts at 00:05.
fn extend_last_moments(entries: &mut [Entry]) {
    let utc = |moment: Moment| moment.at(moment.offset.unwrap_or(Offset::UTC));
    let starts: BTreeSet<_> = entries.iter().map(|entry| utc(entry.start)).collect();
    for Entry { start, end, .. } in entries {
        let Some(end) = end else { continue };
        let (from, minute) = (start.wall, end.wall.minute());
        let (short_by, is_evident) = match (minute % 5, end.wall.second()) {
            (_, 59) => (1, from.second() != 59),
            (4, 0) => (60, minute % 15 == 14 && from.minute() % 5 == 0),
            _ => continue,
        };
        let room =
            starts.range(utc(*end)..).next().map_or(Span::from_hours(1), |&it| it - utc(*end));
        let needed = Span::from_secs(short_by);
        if room == needed || is_evident && room > needed {
            end.wall = end.wall.saturating_add(SignedDuration::from_secs(short_by));
        }
    }
}
