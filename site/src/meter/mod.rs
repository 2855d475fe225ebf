//! The centre's own meter.

use std::collections::BTreeMap;

use ebbtide_scheduler::energy::PERIOD;
use ebbtide_scheduler::{Instant, Span};
use ebbtide_signals::{Edge, Moment, Row, edge_named, open_grids, plain_number};
use itertools::Itertools;
use jiff::tz::TimeZone;

use crate::centre::MAX_AMOUNT;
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

/// A table with times in its first column. Each row has the mean power since the row before, unless
/// the header says that rows have a start or an end.
pub fn read(bytes: &[u8], zone: Option<&TimeZone>) -> Result<Vec<Reading>, String> {
    let grids = open_grids(bytes).map_err(|error| error.to_string())?;
    let grid = grids.first().ok_or("it is empty")?;
    let mut rows = grid.rows();
    let header = rows.find(|&row| !power_columns(row).is_empty());
    let header = header.ok_or("no column is headed W, kW or MW; begin it like `time,kW`")?;
    let [(column, factor)] = power_columns(header)[..] else {
        return Err("several columns hold a power; keep only that of the whole centre".into());
    };
    let named = |edge| {
        (0..header.width()).find(|&it| it != column && edge_named(header.cell(it)) == Some(edge))
    };
    let ends = named(Edge::End);
    let starts = named(Edge::Start).or(ends.filter(|&it| it > 0 && column > 0).map(|_| 0));
    let (mark, mut values) = (grid.decimal_mark(), BTreeMap::new());
    for row in rows {
        let at_line = |cause: String| format!("line {}: {cause}", row.line);
        let times = instants(row.cell(starts.or(ends).unwrap_or(0)), zone).map_err(at_line)?;
        let time = times.into_iter().find(|time| !values.contains_key(time));
        let time = time.ok_or_else(|| at_line("its time is repeated".into()))?;
        let end = starts.and(ends).map(|ends| {
            let later = instants(row.cell(ends), zone)?.into_iter().find(|&end| end > time);
            later.ok_or_else(|| "it does not end after its start".to_owned())
        });
        let end = end.transpose().map_err(at_line)?;
        let cell = row.cell(column);
        let value = plain_number(cell, mark).map_err(|cause| at_line(cause.to_string()))?;
        let watts = value.map(|value| value * factor).filter(|it| it.abs() <= MAX_AMOUNT as f64);
        if watts.is_none() && !cell.is_empty() {
            return Err(at_line(format!("`{cell}` is not a power")));
        } else if row.cells().skip(header.width()).any(|cell| !cell.is_empty()) {
            return Err(at_line("it has more cells than the header".into()));
        }
        values.insert(time, (end, watts));
    }
    let gaps = values.keys().tuple_windows().map(|(&a, &b)| b - a).sorted().collect_vec();
    // A longer gap is a hole in the readings.
    let usual = gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or(Span::from_mins(1));
    let readings = values.iter().filter_map(|(&time, &(end, watts))| {
        let is_near = |other: &Instant| time.max(*other) - time.min(*other) < usual * 1.5;
        let before = values.range(..time).next_back().map(|it| *it.0);
        let after = values.range(time..).nth(1).map(|it| *it.0);
        let (start, end) = match (starts, end) {
            (None, _) => (before.filter(is_near).unwrap_or(time - usual), time),
            (_, None) => (time, after.filter(is_near).unwrap_or(time + usual)),
            // 10:14 may name the last minute of a quarter of an hour.
            (_, Some(end)) => {
                let slack = Span::from_mins(1).min(usual * 0.5);
                (time, after.filter(|&after| after <= end + slack).unwrap_or(end))
            }
        };
        Some(Reading { start, end, watts: watts? })
    });
    Some(readings.collect_vec()).filter(|it| !it.is_empty()).ok_or("it holds no reading".into())
}

/// Each with the watts in its unit.
fn power_columns(header: Row) -> Vec<(usize, f64)> {
    let unit = |word: &str| match word {
        "W" | "w" => Some(1.0),
        "kW" | "kw" | "KW" => Some(1e3),
        "MW" | "mw" => Some(1e6),
        _ => None,
    };
    let unit_in = |cell: &str| cell.split(|it: char| !it.is_alphanumeric()).find_map(unit);
    header.cells().enumerate().filter_map(|(index, cell)| Some((index, unit_in(cell)?))).collect()
}

/// The two differ in the hour that a change of clocks repeats.
fn instants(text: &str, zone: Option<&TimeZone>) -> Result<[Instant; 2], String> {
    let moment = Moment::parse(text).map_err(|_| {
        format!("`{text}` is not a clear time; write it like 2026-01-15T17:00:00+01:00")
    })?;
    if let Some(instant) = moment.instant() {
        return Ok([instant; 2]);
    }
    let zone = zone.ok_or(format!("`{text}` has no offset; set `timezone` in site.toml"))?;
    let time = zone.to_ambiguous_timestamp(moment.wall);
    let (earlier, later) = time.earlier().ok().zip(time.later().ok()).ok_or("no such time")?;
    Ok([earlier.into(), later.into()])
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

    fn time(text: &str) -> Instant {
        format!("2026-10-25T{text}:00Z").parse::<jiff::Timestamp>().unwrap().into()
    }

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let clean = "time,kW\n2026-10-25T00:45Z,1.5\n2026-10-25T01:00Z,2\n2026-10-25T01:15Z,3\n";
        let typed = "\u{feff}Main meter\r\nZeit;Leistung [W];\r\n25.10.2026 02:45;1500,0;\r\n\
                     2026-10-25T01:00Z;2000\r\n2026-10-25T02:15+01:00;3000";
        let readings = read(clean.as_bytes(), None).unwrap();
        assert_eq!(
            readings[0],
            Reading { start: time("00:30"), end: time("00:45"), watts: 1500.0 }
        );
        assert_eq!(
            read(typed.as_bytes(), TimeZone::get("Europe/Berlin").ok().as_ref()),
            Ok(readings)
        );
    }

    #[test]
    fn a_header_may_say_that_rows_have_a_start_or_an_end() {
        let spans = |table: &str| {
            let text = table.replace('@', "2026-10-25T").replace('|', "\n");
            let readings = read(text.as_bytes(), Some(&TimeZone::UTC)).unwrap();
            readings.iter().map(|it| (it.start, it.end, it.watts)).collect_vec()
        };
        let expected =
            |last| vec![(time("10:00"), time("10:15"), 1.0), (time("10:15"), time(last), 2.0)];
        for table in [
            "start,end,W|@10:00,@10:15,1|@10:15,@11:00,2",
            "time,until,W|@10:00,@10:14,1|@10:15,@11:00,2",
            "W,Bis,Von|2,@11:00,@10:15|1,@10:15,@10:00",
        ] {
            assert_eq!(spans(table), expected("11:00"), "{table}");
        }
        assert_eq!(spans("from,W|@10:00,1|@10:15,2"), expected("10:30"));
        assert_eq!(spans("interval end,W|@10:15,1|@10:30,2"), expected("10:30"));
    }

    #[test]
    fn a_table_that_could_mean_something_else_is_refused() {
        for (text, cause) in [
            ("time,kWh\n2026-10-25T00:45Z,1\n", "no column is headed"),
            ("time,hall kW,cooling kW\n2026-10-25T00:45Z,1,2\n", "several columns"),
            ("time,kW\n2026-10-25 00:45,1\n", "line 2: `2026-10-25 00:45` has no offset"),
            ("time,kW\n2026-10-25T00:45Z,1\n2026-10-25T00:45Z,2\n", "line 3: its time"),
            ("time,kW\n2026-10-25T00:45Z,#REF!\n", "is not a power"),
            ("from,to,kW\n2026-10-25T00:45Z,2026-10-25T00:30Z,1\n", "does not end after"),
        ] {
            let refusal = read(text.as_bytes(), None).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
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
