//! Puts entries on the UTC timeline: resolves wall clocks, finds lengths, refuses overlaps.

use std::cell::LazyCell;
use std::collections::HashSet;

use ebbtide_scheduler::{Instant, Interval, Span};
use itertools::Itertools;
use jiff::SignedDuration;
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::warnings::Tally;
use super::{Entry, Records};
use crate::time::Moment;
use crate::{Cause, Options, ReadError, Zone};

const HOUR: Span = Span::from_hours(1);
const HALF_A_DAY: Span = Span::from_hours(12);
/// The day on which the clocks go back.
const LONGEST_DAY: Span = Span::from_hours(25);
const TICK: Span = Span::from_millis(1);
/// How many equal steps in a row show a resolution, and not gaps.
const STEPS_OF_A_RESOLUTION: usize = 3;

#[derive(Clone, Copy)]
struct Point {
    entry: usize,
    line: usize,
    start: Instant,
    end: Option<Instant>,
    value: Option<f64>,
}

/// An interval, and how it came about.
pub struct Placed {
    pub interval: Interval,
    /// Its index among the records' entries.
    pub entry: usize,
    /// Whether it lasts over half a day, although nothing says so and the file's times do not show it.
    pub length_is_guessed: bool,
}

/// The intervals that have values, in order. `values` runs parallel to the entries.
pub fn intervals(
    records: &mut Records,
    values: &[Option<f64>],
    options: &Options,
) -> Result<Vec<Placed>, ReadError> {
    let mut points = place(records, values, options)?;
    points.sort_by_key(|point| (point.start, point.line));
    let steps = points.iter().tuple_windows().map(|(a, b)| b.start - a.start);
    let steps = steps.filter(|&step| step > Span::ZERO).collect_vec();
    let smallest_step = steps.iter().copied().min().unwrap_or(HOUR);
    let shows_resolution = steps.len() >= 2 && smallest_step <= LONGEST_DAY;
    let given = options.interval.map(|length| length.0);
    let applies = |&given: &Span| !shows_resolution && steps.iter().all(|&step| given <= step);
    let step = records.step.or(given.filter(applies));
    let points = keep_one_value_each(points, &mut records.warnings)?;

    let mut steps = points.iter().tuple_windows().map(|(a, b)| b.start - a.start).collect_vec();
    let lengths = match (step, records.times_are_ends) {
        (Some(step), _) => vec![step; points.len()],
        (None, false) => lengths(&steps, smallest_step),
        (None, true) => {
            steps.reverse();
            lengths(&steps, smallest_step).into_iter().rev().collect()
        }
    };
    let mut intervals = Vec::<Placed>::with_capacity(points.len());
    for (index, (point, length)) in points.iter().zip(lengths).enumerate() {
        let (start, end) = match records.times_are_ends {
            true => (point.start - length, point.start),
            false => (point.start, point.end.unwrap_or(point.start + length)),
        };
        if end <= start {
            return Err(Cause::Backwards.at(point.line));
        } else if intervals.last().is_some_and(|previous| previous.interval.end > start) {
            let other_line = points[index - 1].line;
            return Err(Cause::TwoValues { at: start, other_line }.at(point.line));
        }
        let is_stated = match point.end {
            Some(_) => !records.ends_are_assumed || given == Some(Span::from_hours(24)),
            None => step.is_some(),
        };
        let length_is_guessed = !is_stated && !shows_resolution && end - start > HALF_A_DAY;
        intervals.extend(point.value.map(|value| Placed {
            interval: Interval { start, end, value },
            entry: point.entry,
            length_is_guessed,
        }));
    }
    let has_length = |given| intervals.iter().any(|p| p.interval.end - p.interval.start == given);
    let unused = options.interval.filter(|given| !has_length(given.0));
    let unused =
        unused.map(|given| format!("the file has its own intervals, so {given} is not applied"));
    records.warnings.extend(unused);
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
    let mut entries = records.entries.iter().zip(values).enumerate().collect_vec();
    if is_newest_first(&records.entries) {
        entries.reverse();
    }
    let mut seen_once = HashSet::new();
    let walls = || records.entries.iter().map(|entry| entry.start.wall);
    let repeated = LazyCell::new(|| walls().duplicates().collect::<HashSet<_>>());
    let (mut previous, mut turned_back_on) = (None, None);
    let mut skipped = Tally::default();
    let mut option_differs = false;
    let mut points = Vec::with_capacity(entries.len());
    for (entry, (&Entry { line, start, end, .. }, &value)) in entries {
        let zone = || zone.ok_or(Cause::NoZone.at(line));
        let offsets = match start.offset {
            Some(offset) => AmbiguousOffset::Unambiguous { offset },
            // Some markets end both passes of the repeated hour when the second one ends.
            None if records.times_are_ends && repeated.contains(&start.wall) => {
                offsets_before(zone()?, start)
            }
            None => offsets(zone()?, start),
        };
        if let Some((given, own)) = given.zip(records.zone.as_ref()) {
            option_differs |=
                start.offset.is_none() && self::offsets(given, start) != self::offsets(own, start);
        }
        let stepped_back = previous.replace(start.wall).map(|it| it.duration_since(start.wall));
        if matches!(offsets, AmbiguousOffset::Fold { .. })
            && stepped_back.is_some_and(|it| it.is_positive() && it < SignedDuration::from_hours(1))
        {
            turned_back_on = Some(start.wall.date());
        }
        // A time that is there only once belongs to the second pass if the rows have turned back.
        let is_second =
            || turned_back_on == Some(start.wall.date()) && !repeated.contains(&start.wall);
        let start = match offsets {
            AmbiguousOffset::Unambiguous { offset } => start.at(offset),
            AmbiguousOffset::Fold { before, .. }
                if seen_once.insert(start.wall) && !is_second() =>
            {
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
        points.push(Point { entry, line, start, end, value });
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

/// The offsets just before `moment`, if the clocks passed that time twice.
fn offsets_before(zone: &TimeZone, moment: Moment) -> AmbiguousOffset {
    let wall = moment.wall.saturating_sub(SignedDuration::from_secs(1));
    match offsets(zone, Moment { wall, ..moment }) {
        fold @ AmbiguousOffset::Fold { .. } => fold,
        _ => offsets(zone, moment),
    }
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
