//! A comma-separated table with RFC 3339 times in its first column.

use ebbtide_scheduler::{Instant, Interval, Signal, SignalKind, Span};
use itertools::Itertools;

use crate::unit::UnitClues;
use crate::{Cause, Options, ReadError, Reading, Series};

pub fn read(text: &str, options: &Options) -> Result<Reading, ReadError> {
    let mut rows = text.lines().map(|line| line.split(',').map(str::trim).collect_vec());
    let header = rows.next().ok_or(Cause::NoData)?;
    let rows = rows.zip(2..).filter(|(row, _)| row.len() == header.len()).collect_vec();
    let start = |(row, line): &(Vec<&str>, usize)| {
        let time = row[0].parse::<jiff::Timestamp>();
        time.map(Instant::from).map_err(|_| Cause::NotATime(row[0].into()).at(*line))
    };
    let starts: Vec<Instant> = rows.iter().map(start).try_collect()?;
    let step = starts.iter().sorted().tuple_windows().map(|(&a, &b)| b - a).min();
    let step = step.unwrap_or(Span::from_hours(1));
    let given = options.unit.as_ref().map(|unit| unit.clues).unwrap_or_default();

    let mut series = Vec::new();
    for kind in [SignalKind::Price, SignalKind::Carbon] {
        let mut columns = (1..header.len())
            .filter_map(|at| Some((at, UnitClues::find(header[at]).or(given).conversion()?)))
            .filter(|(_, conversion)| conversion.to.kind() == kind)
            .collect_vec();
        let named = |at: usize| options.series.iter().any(|name| header[at].contains(name));
        if columns.iter().any(|&(at, _)| named(at)) {
            columns.retain(|&(at, _)| named(at));
        } else if columns.iter().any(|&(at, _)| header[at].contains("lca")) {
            columns.retain(|&(at, _)| header[at].contains("lca"));
        }
        let (at, conversion) = match &columns[..] {
            [] => continue,
            [column] => column,
            _ => {
                let names = columns.iter().map(|&(at, _)| header[at].into()).collect();
                return Err(Cause::SeveralSeries(names).into());
            }
        };
        let mut intervals = Vec::new();
        for ((row, line), &start) in rows.iter().zip(&starts).filter(|r| !r.0.0[*at].is_empty()) {
            let value = row[*at].parse().map_err(|_| Cause::NotANumber(row[*at].into()).at(*line));
            intervals.push(Interval { start, end: start + step, value: conversion.apply(value?) });
        }
        let signal = Signal::new(conversion.to.clone(), intervals).map_err(Cause::from)?;
        series.extend(signal.coverage().map(|_| Series { name: header[*at].into(), signal }));
    }
    if series.is_empty() {
        return Err(Cause::NoData.into());
    }
    Ok(Reading { provider: "plain table", series, warnings: Vec::new() })
}
