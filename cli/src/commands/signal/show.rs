//! `ebbtide signal show`

use anyhow::Context;
use ebbtide_scheduler::{Interval, Signal, SignalKind};
use ebbtide_signals::{Reading, Series};
use itertools::Itertools;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::{Global, Source};
use crate::chart::Chart;
use crate::output::{self, Facts};
use crate::time;

const CHART_HEIGHT: usize = 8;
const GAPS_SHOWN: usize = 3;

pub fn run(source: &Source, global: &Global) -> anyhow::Result<()> {
    let reading = ebbtide_signals::read(&source.bytes()?, &source.options());
    let reading = reading.with_context(|| source.name())?;
    if global.json {
        return output::json(&ReadingJson::new(&reading).context("the file has no series")?);
    }
    let described = reading.series.iter().filter_map(|series| describe(reading.provider, series));
    output::print(described.format("\n\n"))?;
    reading.warnings.iter().for_each(output::warn);
    Ok(())
}

/// All times are in UTC, so that the text is the same wherever the file is checked.
fn describe(provider: &str, Series { name, signal, .. }: &Series) -> Option<String> {
    let (from, until) = signal.coverage()?;
    let intervals = signal.intervals();
    let (low, high) = intervals.iter().map(|interval| interval.value).minmax().into_option()?;
    let lengths = intervals.iter().map(|interval| interval.end - interval.start);
    let lengths = <[_; 2]>::from(lengths.minmax().into_option()?).into_iter().dedup();
    let count = output::count(intervals.len(), "interval");

    let mut facts = Facts::default();
    facts.add("Provider", provider);
    facts.add("Series", name);
    facts.add("Unit", format_args!("{} ({})", signal.unit(), signal.kind()));
    facts.add("Coverage", format_args!("{from} to {until}"));
    facts.add("Steps", format_args!("{count} of {}", lengths.map(time::rough).join(" to ")));
    facts.add("Gaps", gaps(intervals));
    facts.add("Range", format_args!("{low} to {high}, mean {:.2}", mean(signal)));
    let chart = Chart::new(from, until);
    let curve = chart.curve(intervals, CHART_HEIGHT, |_| false);
    Some(format!("{facts}\n\n{curve}\n{}", chart.axis(&TimeZone::UTC)))
}

fn gaps(intervals: &[Interval]) -> String {
    let gaps = intervals.iter().tuple_windows().filter(|(before, after)| before.end < after.start);
    let mut gaps = gaps.map(|(before, after)| format!("{} to {}", before.end, after.start));
    let shown = gaps.by_ref().take(GAPS_SHOWN).join(", ");
    match gaps.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Weighted by time.
fn mean(signal: &Signal) -> f64 {
    let hours = |interval: &Interval| (interval.end - interval.start).hours();
    let total: f64 = signal.intervals().iter().map(hours).sum();
    signal.intervals().iter().map(|interval| interval.value * hours(interval) / total).sum()
}

#[derive(Serialize)]
struct ReadingJson<'a> {
    provider: &'a str,
    warnings: &'a [String],
    #[serde(flatten)]
    first: SeriesJson<'a>,
    /// The other kind, in a file that has both.
    also: Option<SeriesJson<'a>>,
}

#[derive(Serialize)]
struct SeriesJson<'a> {
    series: &'a str,
    kind: SignalKind,
    unit: String,
    intervals: Vec<IntervalJson>,
}

#[derive(Serialize)]
struct IntervalJson {
    start: Timestamp,
    end: Timestamp,
    value: f64,
}

impl<'a> ReadingJson<'a> {
    fn new(reading: &'a Reading) -> Option<Self> {
        let mut series = reading.series.iter().map(SeriesJson::from);
        let (provider, warnings) = (reading.provider, &reading.warnings);
        Some(Self { provider, warnings, first: series.next()?, also: series.next() })
    }
}

impl<'a> From<&'a Series> for SeriesJson<'a> {
    fn from(Series { name, signal, .. }: &'a Series) -> Self {
        let intervals = signal.intervals().iter().map(|&Interval { start, end, value }| {
            IntervalJson { start: start.timestamp(), end: end.timestamp(), value }
        });
        let unit = signal.unit().to_string();
        Self { series: name, kind: signal.kind(), unit, intervals: intervals.collect() }
    }
}
