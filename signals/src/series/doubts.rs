//! Values that are more likely a fault of the file than the truth. They are read, but must not be
//! used until someone confirms them.

use std::ops::Range;

use ebbtide_scheduler::{Instant, Interval, Signal, SignalKind, Span};
use itertools::Itertools;

use super::Records;
use super::timeline::Placed;
use crate::unit::Conversion;

/// Providers send zeros for what they have not published yet.
const MIN_ZERO_TAIL: Span = Span::from_hours(4);
/// The shortest day.
const DAY: Span = Span::from_hours(23);
/// A value that lasts a day, and this many times as long as is usual in its file, is doubted.
const OVERLONG_FACTOR: f64 = 12.0;
/// A single price may be this many times what prices can be for hours on end.
const SPIKE_FACTOR: f64 = 2.0;
/// A jump by this factor at the edge of a day of tiny values shows a change of unit.
const UNIT_JUMP: f64 = 100.0;

/// Some values of a series, and why they may be wrong.
#[derive(Clone, Debug, PartialEq)]
pub struct Doubt {
    pub reason: String,
    /// In order and not empty. Each is covered by whole intervals of the series.
    pub periods: Vec<Range<Instant>>,
}

impl Doubt {
    /// `None` if there are no `intervals`. `reason` is given the first of them.
    fn about(
        intervals: impl IntoIterator<Item = Interval>,
        reason: impl FnOnce(Interval) -> String,
    ) -> Option<Self> {
        let mut intervals = intervals.into_iter().peekable();
        let reason = reason(*intervals.peek()?);
        let periods = intervals.map(|interval| interval.start..interval.end);
        let periods = periods
            .coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) });
        Some(Self { reason, periods: periods.collect() })
    }

    /// The values of `signal` that it is about.
    pub fn values(&self, signal: &Signal) -> Signal {
        part(signal, |interval| self.covers(interval))
    }

    fn covers(&self, interval: &Interval) -> bool {
        let next = self.periods.partition_point(|period| period.end <= interval.start);
        self.periods.get(next).is_some_and(|period| period.contains(&interval.start))
    }
}

pub fn without_doubted(signal: &Signal, doubts: &[Doubt]) -> Signal {
    part(signal, |interval| !doubts.iter().any(|doubt| doubt.covers(interval)))
}

fn part(signal: &Signal, keep: impl FnMut(&Interval) -> bool) -> Signal {
    let kept = signal.intervals().iter().copied().filter(keep).collect();
    Signal::new(signal.unit().clone(), kept).expect("some intervals of a signal are a signal")
}

pub fn compare(signal: &Signal, doubts: &mut Vec<Doubt>, in_force: &Signal) {
    let is_new = |i: &Interval| !in_force.within(i.start, i.end).eq([*i]);
    let still = |doubt: Doubt| {
        let values = doubt.values(signal);
        Doubt::about(values.intervals().iter().copied().filter(is_new), |_| doubt.reason)
    };
    *doubts = doubts.drain(..).filter_map(still).collect();
    let is_coarse = |i: &Interval| {
        i.end - i.start >= DAY && in_force.within(i.start, i.end).count() as f64 >= OVERLONG_FACTOR
    };
    let trusted = without_doubted(signal, doubts);
    doubts.extend(Doubt::about(trusted.intervals().iter().copied().filter(is_coarse), |first| {
        let (kind, Interval { start, end, .. }) = (signal.kind(), first);
        format!("one {kind} value would replace all those of {start} to {end}; check its time")
    }));
}

pub(super) fn find(placed: &[Placed], records: &Records, conversion: &Conversion) -> Vec<Doubt> {
    let intervals = placed.iter().map(|placed| placed.interval).collect_vec();
    let kind = conversion.to.kind();
    let implausible = Doubt::about(implausible(&intervals, conversion), |first| {
        let (value, unit, start) = (first.value, &conversion.to, first.start);
        format!("the {kind} is {value} {unit} at {start}, which is implausible; check the unit")
    });
    let doubts =
        [implausible, zero_tail(&intervals, kind), overlong(placed, kind), cut(placed, records)];
    doubts.into_iter().flatten().collect()
}

/// A wrong unit shows in all values or in whole days, and a placeholder such as 99999 in single
/// ones. A real spike is within the markets' caps.
fn implausible(intervals: &[Interval], conversion: &Conversion) -> Vec<Interval> {
    let (floor, cap) = conversion.plausible().into_inner();
    let is_price = conversion.to.kind() == SignalKind::Price;
    let sizes = intervals.iter().map(|interval| interval.value.abs()).filter(|&size| size > 0.0);
    let sizes = sizes.sorted_by(f64::total_cmp).collect_vec();
    let Some(&largest) = sizes.last() else { return Vec::new() };
    // On a day of surplus, a market clears around zero in whole cents.
    let is_surplus = is_price
        && 4 * intervals.iter().filter(|interval| interval.value <= 0.0).count() >= intervals.len()
        && sizes.iter().all(|size| (size * 100.0 - (size * 100.0).round()).abs() < 1e-6);
    if sizes[(sizes.len() - 1) / 2] > cap || (largest < floor && !is_surplus) {
        return intervals.into();
    }

    let possible = if is_price { -cap..=SPIKE_FACTOR * cap } else { 0.0..=cap };
    let is_tiny = |interval: &Interval| interval.value != 0.0 && interval.value.abs() < floor;
    let (mut found, mut first) = (Vec::new(), 0_usize);
    for run in intervals.chunk_by(|a, b| is_tiny(a) == is_tiny(b)) {
        let peak = run.iter().map(|interval| interval.value.abs()).fold(0.0, f64::max);
        let beside = first.checked_sub(1).into_iter().chain([first + run.len()]);
        let mut beside = beside.filter_map(|index| intervals.get(index));
        let changes_unit = is_tiny(&run[0])
            && run[run.len() - 1].end - run[0].start >= DAY
            && beside.any(|interval| interval.value.abs() >= (UNIT_JUMP * peak).max(floor));
        found.extend(run.iter().filter(|i| changes_unit || !possible.contains(&i.value)));
        first += run.len();
    }
    found
}

fn zero_tail(intervals: &[Interval], kind: SignalKind) -> Option<Doubt> {
    let zeros = intervals.iter().rev().take_while(|interval| interval.value == 0.0).count();
    let tail = &intervals[intervals.len() - zeros..];
    (tail.last()?.end - tail[0].start >= MIN_ZERO_TAIL).then_some(())?;
    Doubt::about(tail.iter().copied(), |first| {
        format!("the {kind} is zero from {} to the end; it may not be published yet", first.start)
    })
}

fn overlong(placed: &[Placed], kind: SignalKind) -> Option<Doubt> {
    let length = |interval: Interval| interval.end - interval.start;
    let lengths = placed.iter().map(|placed| length(placed.interval)).sorted().collect_vec();
    let usual = *lengths.get(lengths.len().checked_sub(1)? / 2)?;
    let is_overlong = |placed: &&Placed| {
        placed.length_is_guessed || length(placed.interval) >= DAY.max(usual * OVERLONG_FACTOR)
    };
    Doubt::about(placed.iter().filter(is_overlong).map(|placed| placed.interval), |first| {
        let Interval { start, end, .. } = first;
        format!(
            "one {kind} value fills all of {start} to {end}; check its time, or give --interval"
        )
    })
}

fn cut(placed: &[Placed], records: &Records) -> Option<Doubt> {
    let line = records.entries.last().filter(|_| records.last_may_be_cut)?.line;
    let last = placed.iter().find(|placed| placed.entry + 1 == records.entries.len())?;
    Doubt::about([last.interval], |_| {
        format!("line {line}: the file may be truncated in its last value; if not, end the line")
    })
}
