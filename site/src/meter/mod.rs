//! The centre's own meter.

mod table;

use std::collections::BTreeMap;

use ebbtide_scheduler::energy::PERIOD;
use ebbtide_scheduler::{Instant, Span};
use itertools::Itertools;

pub use self::table::read;
use crate::proof::{Sample, spans};

/// The other load is the highest of this time. A meter that has been silent for [`STALE`] says
/// little of the present, so then it is the highest of its last day.
const RECENT: Span = Span::from_mins(15);
pub const STALE: Span = Span::from_mins(30);
pub const DAY: Span = Span::from_hours(24);
/// The instances' draw is partly estimated, so it may come to this many times the meter's reading.
const CREDIBLE: f64 = 1.1;

/// The mean draw in `start..end`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub start: Instant,
    pub end: Instant,
    pub watts: f64,
}

/// Several files' readings in order and without overlap. Of two for one time, the later counts.
pub fn merged<'a>(files: impl Iterator<Item = &'a Vec<Reading>>) -> Vec<Reading> {
    let by_end: BTreeMap<_, _> = files.flatten().map(|reading| (reading.end, *reading)).collect();
    let mut last = Instant::DAWN;
    let clip =
        |it: Reading| Reading { start: it.start.max(std::mem::replace(&mut last, it.end)), ..it };
    by_end.into_values().map(clip).collect()
}

/// What the meter shows beyond the instances. Without a reading for which their draw is known, that
/// stays as `known`. If nothing is, it is all that the meter shows.
pub fn other_watts(
    readings: &[Reading],
    samples: &[Sample],
    known: Option<i64>,
    now: Instant,
) -> Option<i64> {
    let past = &readings[..readings.partition_point(|reading| reading.end <= now)];
    let Some(&Reading { end: last, .. }) = past.last() else { return known };
    let since = last - if now - last > STALE { DAY } else { RECENT };
    let other = |&Reading { start, end, watts }: &Reading| {
        let sum = |of: fn(&Sample) -> f64| -> f64 {
            spans(samples, start, end).map(|(from, until, it)| of(it) * (until - from).secs()).sum()
        };
        let seen = Some(sum(|_| 1.0)).filter(|&seen| seen > (end - start).secs() / 2.0)?;
        let own = Some(sum(|it| it.own_watts) / seen).filter(|&own| own <= watts * CREDIBLE);
        Some(watts - own.unwrap_or_else(|| sum(|it| it.allowed_watts) / seen))
    };
    let recent = past.iter().rev().take_while(|reading| reading.end > since);
    let whole = |watts: f64| watts.max(0.0).ceil() as i64;
    let seen = recent.clone().filter_map(other).map(whole).max();
    seen.or(known).or_else(|| recent.map(|reading| whole(reading.watts)).max())
}

/// How long the readings that lie wholly within `from..until` were above `watts`.
pub fn time_above(readings: &[Reading], from: Instant, until: Instant, watts: f64) -> Span {
    let later = &readings[readings.partition_point(|reading| reading.start < from)..];
    let above = later.iter().take_while(|it| it.end <= until).filter(|it| it.watts > watts);
    above.fold(Span::ZERO, |sum, it| sum + (it.end - it.start))
}

/// The kWh within `from..until`, and how much of that time has readings.
pub fn energy(readings: &[Reading], from: Instant, until: Instant) -> (f64, Span) {
    let later = &readings[readings.partition_point(|reading| reading.end <= from)..];
    later.iter().take_while(|it| it.start < until).fold((0.0, Span::ZERO), |(kwh, covered), it| {
        let length = it.end.min(until) - it.start.max(from);
        (kwh + it.watts * length.hours() / 1e3, covered + length)
    })
}

/// The highest mean over a quarter of an hour by the clock, within `from..until`. A small hole is
/// left out of its mean. Other time without readings counts as no draw, since plans take the peak
/// for paid.
pub fn peak_watts(readings: &[Reading], from: Instant, until: Instant) -> Option<i64> {
    let until = until.min(readings.last()?.end);
    let within = readings.iter().filter(|it| it.end > from && it.start < until);
    let quarters = within.map(|it| it.start.max(from).floor(PERIOD)).dedup();
    let mean = |start: Instant| {
        let end = (start + PERIOD).min(until);
        let (kwh, covered) = energy(readings, start, end);
        let hole = Some(end - start - covered).filter(|_| covered * 2.0 >= PERIOD);
        (kwh * 1e3 / (PERIOD - hole.unwrap_or_default()).hours()).round() as i64
    };
    quarters.map(mean).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn time(text: &str) -> Instant {
        format!("2026-10-25T{text}:00Z").parse::<jiff::Timestamp>().unwrap().into()
    }

    #[test]
    fn the_other_load_is_the_recent_highest_less_the_instances_draw() {
        let text = "time,kW\n2026-10-25T00:15Z,90\n2026-10-25T00:30Z,60\n2026-10-25T00:45Z,50\n";
        let readings = read(text.as_bytes(), None).unwrap();
        let sample = |tens: i64| Sample {
            at: time("00:00") + Span::from_secs(10 * tens),
            own_watts: 20e3,
            ..Sample::default()
        };
        let samples = (0..270).map(sample).collect_vec();
        let other = |now| other_watts(&readings, &samples, None, time(now));
        assert_eq!(
            ["00:10", "00:40", "00:50", "02:00"].map(other),
            [None, Some(40_000), Some(30_000), Some(70_000)]
        );
        assert_eq!(peak_watts(&readings, time("00:15"), time("02:00")), Some(60_000));
        assert_eq!(time_above(&readings, time("00:05"), time("02:00"), 55e3), Span::from_mins(15));
    }

    #[test]
    fn a_small_hole_does_not_lower_the_peak_and_a_few_readings_are_not_extrapolated() {
        let peak = |minutes: std::ops::Range<u32>| {
            let rows = minutes.map(|minute| format!("2026-10-25T00:{minute:02}Z,450\n")).join("");
            let readings = read(format!("time,kW\n{rows}").as_bytes(), None).unwrap();
            peak_watts(&readings, time("00:00"), time("02:00"))
        };
        assert_eq!([4..16, 1..3, 14..16].map(peak), [450_000, 60_000, 60_000].map(Some));
    }

    /// Five minutes at 95 kW, of which the instances draw 55 and say `own_watts` for `seconds`.
    fn other(own_watts: f64, seconds: i64, known: Option<i64>) -> Option<i64> {
        let at = Instant::from_secs;
        let minute = |it: i64| Reading { start: at(60 * it), end: at(60 * it + 60), watts: 95e3 };
        let sample = |it| Sample { at: at(it), own_watts, allowed_watts: 50e3, ..<_>::default() };
        let samples = (0..seconds).step_by(10).map(sample).collect_vec();
        other_watts(&(0..5).map(minute).collect_vec(), &samples, known, at(300))
    }

    #[test]
    fn neither_an_outage_nor_a_lost_file_changes_the_other_load() {
        for seconds in [0, 70, 100, 300] {
            assert_eq!(other(55e3, seconds, Some(40_000)), Some(40_000), "{seconds}");
        }
        assert_eq!(other(55e3, 0, None), Some(95_000));
        assert_eq!(other_watts(&[], &[], Some(40_000), time("00:00")), Some(40_000));
    }

    #[test]
    fn a_draw_that_the_meter_belies_hides_no_other_load() {
        assert_eq!(other(1e10, 300, None), Some(45_000));
    }
}
