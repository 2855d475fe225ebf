//! Puts entries on the UTC timeline: resolves wall clocks, finds lengths, refuses overlaps.

use std::collections::HashSet;

use ebbtide_scheduler::{Instant, Interval, Span};
use itertools::Itertools;
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::warnings::Tally;
use super::{Entry, Records};
use crate::time::Moment;
use crate::{Cause, Options, ReadError, Zone};

const HOUR: Span = Span::from_hours(1);
const TICK: Span = Span::from_millis(1);
/// How many equal steps in a row show a resolution, and not gaps.
const STEPS_OF_A_RESOLUTION: usize = 3;

#[derive(Clone, Copy)]
struct Point {
    line: usize,
    start: Instant,
    end: Option<Instant>,
    value: Option<f64>,
}

/// The intervals that have values, in order. `values` runs parallel to the entries.
pub fn intervals(
    records: &mut Records,
    values: &[Option<f64>],
    options: &Options,
) -> Result<Vec<Interval>, ReadError> {
    let mut points = place(records, values, options)?;
    points.sort_by_key(|point| (point.start, point.line));
    let steps = points.iter().tuple_windows().map(|(a, b)| b.start - a.start);
    let smallest_step = steps.filter(|&step| step > Span::ZERO).min().unwrap_or(HOUR);
    let points = keep_one_value_each(points, &mut records.warnings)?;

    let mut steps = points.iter().tuple_windows().map(|(a, b)| b.start - a.start).collect_vec();
    let lengths = match (records.step, records.times_are_ends) {
        (Some(step), _) => vec![step; points.len()],
        (None, false) => lengths(&steps, smallest_step),
        (None, true) => {
            steps.reverse();
            lengths(&steps, smallest_step).into_iter().rev().collect()
        }
    };
    let mut intervals = Vec::<Interval>::with_capacity(points.len());
    for (index, (point, length)) in points.iter().zip(lengths).enumerate() {
        let (start, end) = match records.times_are_ends {
            true => (point.start - length, point.start),
            false => (point.start, point.end.unwrap_or(point.start + length)),
        };
        if end <= start {
            return Err(Cause::Backwards.at(point.line));
        } else if intervals.last().is_some_and(|previous| previous.end > start) {
            let other_line = points[index - 1].line;
            return Err(Cause::TwoValues { at: start, other_line }.at(point.line));
        }
        intervals.extend(point.value.map(|value| Interval { start, end, value }));
    }
    Ok(intervals)
}

/// Drops a wall time that the clocks skipped. Of one that they repeated, the first is summer time.
fn place(
    records: &mut Records,
    values: &[Option<f64>],
    options: &Options,
) -> Result<Vec<Point>, ReadError> {
    let given = options.timezone.as_ref().map(Zone::rules);
    let zone = records.zone.as_ref().or(given);
    let mut entries = records.entries.iter().zip(values).collect_vec();
    if is_newest_first(&records.entries) {
        entries.reverse();
    }
    let mut seen_once = HashSet::new();
    let mut skipped = Tally::default();
    let mut option_differs = false;
    let mut points = Vec::with_capacity(entries.len());
    for (&Entry { line, start, end, .. }, &value) in entries {
        let zone = || zone.ok_or(Cause::NoZone.at(line));
        let offsets = match start.offset {
            Some(offset) => AmbiguousOffset::Unambiguous { offset },
            None => offsets(zone()?, start),
        };
        if start.offset.is_none() && records.zone.is_some() {
            option_differs |= given.is_some_and(|given| self::offsets(given, start) != offsets);
        }
        let start = match offsets {
            AmbiguousOffset::Unambiguous { offset } => start.at(offset),
            AmbiguousOffset::Fold { before, .. } if seen_once.insert(start.wall) => {
                start.at(before)
            }
            AmbiguousOffset::Fold { after, .. } => start.at(after),
            AmbiguousOffset::Gap { before, .. } if records.times_are_ends => start.at(before),
            AmbiguousOffset::Gap { .. } => {
                skipped.extend(value.map(|_| line));
                continue;
            }
        };
        let end = match end {
            Some(end @ Moment { offset: None, .. }) => Some(wall_end(start, end, zone()?)),
            end => end.and_then(Moment::instant),
        };
        points.push(Point { line, start, end, value });
    }
    records.warnings.extend(skipped.warning("a time that the clocks skipped is left out"));
    let unused = options.timezone.as_ref().filter(|_| option_differs);
    let unused =
        unused.map(|zone| format!("the file has its own time zone, so {zone} is not applied"));
    records.warnings.extend(unused);
    Ok(points)
}

fn offsets(zone: &TimeZone, moment: Moment) -> AmbiguousOffset {
    zone.to_ambiguous_timestamp(moment.wall).offset()
}

fn is_newest_first(entries: &[Entry]) -> bool {
    let directions = entries.iter().tuple_windows().map(|(a, b)| b.start.wall.cmp(&a.start.wall));
    directions.map(|direction| direction as i64).sum::<i64>() < 0
}

/// The first instant after `start` at which the clock reaches `end`, even if it then jumps.
fn wall_end(start: Instant, end: Moment, zone: &TimeZone) -> Instant {
    let offset = zone.to_offset(start.timestamp());
    let by_same_clock = end.at(offset);
    if by_same_clock > start && zone.to_offset((by_same_clock - TICK).timestamp()) == offset {
        return by_same_clock;
    }
    match offsets(zone, end) {
        AmbiguousOffset::Unambiguous { offset }
        | AmbiguousOffset::Fold { after: offset, .. }
        | AmbiguousOffset::Gap { before: offset, .. } => end.at(offset),
    }
}

/// Leaves out missing values and exact repeats, and refuses two different values for one start.
fn keep_one_value_each(
    points: Vec<Point>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Point>, ReadError> {
    // Blanks after the last value are just not published yet.
    let published = points.iter().rposition(|point| point.value.is_some()).map_or(0, |at| at + 1);
    let (mut missing, mut repeated) = (Tally::default(), Tally::default());
    let mut kept = Vec::<Point>::with_capacity(published);
    for &point in &points[..published] {
        match kept.last().filter(|previous| previous.start == point.start) {
            _ if point.value.is_none() => missing.extend([point.line]),
            None => kept.push(point),
            Some(twin) if (twin.end, twin.value) == (point.end, point.value) => {
                repeated.extend([point.line]);
            }
            Some(twin) => {
                let other_line = twin.line;
                return Err(Cause::TwoValues { at: point.start, other_line }.at(point.line));
            }
        }
    }
    warnings.extend(missing.warning("a time without a value is left out"));
    warnings.extend(repeated.warning("a value that is given twice is taken once"));
    Ok(kept)
}

/// One length for each of the points that `steps` lie between. It is the smallest step, except
/// that markets change their resolution, so an even run of longer steps sets a new one.
fn lengths(steps: &[Span], smallest: Span) -> Vec<Span> {
    let mut resolution = smallest;
    let mut lengths = Vec::with_capacity(steps.len() + 1);
    for run in steps.chunk_by(|a, b| a == b) {
        let step = run[0];
        if run.len() >= STEPS_OF_A_RESOLUTION && step <= HOUR {
            resolution = step;
        }
        lengths.extend(run.iter().map(|_| resolution.min(step)));
    }
    lengths.push(steps.last().map_or(resolution, |&last| resolution.min(last)));
    lengths
}
