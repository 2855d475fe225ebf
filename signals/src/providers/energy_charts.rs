//! Energy-Charts: the CSV export of its price charts, and its API's `price` and `co2eq`.

use jiff::tz::{AmbiguousOffset, TimeZone};

use super::Found;
use crate::input::Node;
use crate::series::{Candidate, Entry, Label, Records, Tally};
use crate::table::{Clock, Column, Table};
use crate::time::{Moment, zones};
use crate::unit::UnitClues;
use crate::{Cause, words};

/// The zones that its charts are drawn in.
const ZONES: [&str; 4] = [zones::CENTRAL_EUROPE, "UTC", "Europe/Lisbon", "Europe/Helsinki"];

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let date = table.columns[clock.start.date].name;
    let is_day_ahead = |column: &Column| words::has_part(column.name, "dayaheadau");
    let is_price = |column: &Column| words::has_part(column.unit, "eurmwh") || is_day_ahead(column);
    let has_its_units = table.columns.iter().any(|c| words::has_part(c.unit, "eurmwheurtco2"));
    let has_its_names = words::has_word(date, "gmt mez") && table.columns.iter().any(is_day_ahead);
    (has_its_units || has_its_names).then_some(())?;

    // The offset in the header is that of the day of the download.
    let zone = clock.zone.filter(|zone| zone.iana_name().is_some());
    let (clock, rows) = (Clock { zone, ..clock }, table.whole());
    let prices = table.columns.iter().filter(|c| is_price(c) && !words::has_part(c.name, "co2"));
    let candidates = prices.map(|column| {
        let (market, zone) = column.name.split_once('(').unwrap_or((column.name, ""));
        let label = Label::new(zone.trim_end_matches(')'), market.trim()).alias(column.name);
        let unit = UnitClues::find(&column.heading()).or(UnitClues::find("EUR/MWh"));
        let label = label.on_request(!is_day_ahead(column));
        rows.candidate(&clock, column, label, unit).amended(mend_offsets)
    });
    Some(Ok(candidates.collect()))
}

/// The export has shipped stray offsets beside a wall clock that was right.
fn mend_offsets(records: &mut Records) {
    let fits = |zone: &TimeZone, start: Moment| {
        start.instant().is_some_and(|at| Some(zone.to_offset(at.timestamp())) == start.offset)
    };
    let fitting = |zone: &TimeZone| records.entries.iter().filter(|e| fits(zone, e.start)).count();
    let zones = ZONES.map(zones::named).into_iter().rev().map(|zone| (fitting(&zone), zone));
    let best = zones.max_by_key(|&(fitting, _)| fitting);
    // A file at one fixed offset fits a zone for half of the year, and is not to be mended.
    let strays_allowed = (records.entries.len() / 10).max(2).min(records.entries.len() / 2);
    let Some((_, zone)) =
        best.filter(|(fitting, _)| records.entries.len() - fitting <= strays_allowed)
    else {
        return;
    };
    let mut mended = Tally::default();
    for Entry { start, line, .. } in records.entries.iter_mut().filter(|e| !fits(&zone, e.start)) {
        if let AmbiguousOffset::Unambiguous { offset } =
            zone.to_ambiguous_timestamp(start.wall).offset()
        {
            start.offset = Some(offset);
            mended.extend([*line]);
        }
    }
    records.warnings.extend(mended.warning("the UTC offset is wrong, so the wall clock is read"));
}

pub fn in_tree(root: &Node) -> Found<'_> {
    let times = root.get("unix_seconds")?;
    let series = [
        ("price", UnitClues::find(root.text_of("unit")).or(UnitClues::find("EUR/MWh"))),
        ("co2eq", UnitClues::GRAMS_PER_KWH),
    ];
    let Some((values, unit)) =
        series.iter().find_map(|&(name, unit)| Some((root.get(name)?, unit)))
    else {
        return Some(Err(Cause::NoValueColumn.into()));
    };
    if values.children.len() != times.children.len() {
        return Some(Err(Cause::Truncated.at(values.line)));
    }
    // The forecast carries on where the measurements end.
    let forecast = root.get("co2eq_forecast").map_or(&[][..], |forecast| &forecast.children);
    let points = times.children.iter().zip(&values.children).enumerate().collect();
    let label = Label::new("", &values.name);
    let candidate = Candidate::from_items(label, unit, points, |(index, (time, value))| {
        let forecast = forecast.get(index).filter(|_| value.text.is_empty());
        Entry::from_nodes(time, None, forecast.or(Some(value)))
    });
    Some(Ok(vec![candidate]))
}
