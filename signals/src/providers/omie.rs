//! OMIE's day-ahead prices for Spain and Portugal: `marginalpdbc`, and the daily results report.
//!
//! Periods are numbered through the Spanish day in elapsed time, and only their count tells hours
//! from quarter-hours.

use itertools::Itertools;
use jiff::civil::Date;

use super::{Found, grouped};
use crate::input::{Grid, Row};
use crate::series::{Candidate, Entry, Label, Records};
use crate::table::{Clock, Numbering, Table};
use crate::time::{self, Dash, LocalDay, zones};
use crate::unit::UnitClues;
use crate::{Cause, DateOrder, ReadError, words};

const ZONE: &str = "Europe/Madrid";
const PRICE: &str = "preciomarginal";

struct Period<'a> {
    line: usize,
    date: Date,
    number: u16,
    value: &'a str,
}

pub fn in_grid(grid: &Grid) -> Found<'_> {
    let mut top = grid.rows().take(10).enumerate();
    top.find_map(|(at, row)| match words::fold(row.cell(0)) {
        name if name.starts_with("marginalpdbc") => Some(Some(marginal_prices(grid, at + 1))),
        name if name.starts_with("omiemercado") => Some(report(grid, row)),
        _ => None,
    })?
}

/// Rows of `year;month;day;period;Portugal;Spain;`, closed by `*`.
fn marginal_prices(grid: &Grid, titles: usize) -> Result<Vec<Candidate<'_>>, ReadError> {
    let rows = grid.rows().skip(titles);
    let last_mark =
        rows.clone().filter(|row| row.cell(0) == "*" || row.cell(3).parse::<u16>().is_ok());
    if let Some(last) = last_mark.last().filter(|row| row.cell(0) != "*") {
        return Err(Cause::Truncated.at(last.line));
    }
    let rows = rows.filter(|row| !row.cell(1).is_empty());
    let candidates = [("ES", 5), ("PT", 4)].map(|(zone, column)| {
        let rows = rows.clone();
        Candidate::new(label(zone), UnitClues::find("EUR/MWh"), move |_| {
            let period = |row| marginal_period(row, column);
            records(rows.map(period).try_collect()?)
        })
    });
    Ok(candidates.into())
}

fn marginal_period(row: Row<'_>, column: usize) -> Result<Period<'_>, ReadError> {
    let when = || {
        let (start, _) = time::parse(&row.cells().take(3).join("-"), Dash::Offset)?;
        Some((start.day?.date(None, "").ok()?, row.cell(3).parse().ok()?))
    };
    let not_a_time = || Cause::NotATime(row.cells().take(4).join(";")[..].into()).at(row.line);
    let (date, number) = when().ok_or_else(not_a_time)?;
    Ok(Period { line: row.line, date, number, value: row.cell(column) })
}

/// The report with the day in its title, and each country's prices along one row.
fn report<'a>(grid: &'a Grid, title: Row) -> Found<'a> {
    let day = title.cells().find_map(|cell| time::parse(cell, Dash::Offset)?.0.day)?;
    let date = day.date(Some(DateOrder::DayFirst), "").ok()?;
    let rows = grid.rows().take(50).filter(|row| words::fold(row.cell(0)).starts_with(PRICE));
    let candidates = rows.map(|row| {
        Candidate::new(label_of(row.cell(0)), UnitClues::find(row.cell(0)), move |_| {
            let values = row.cells().skip(1).take_while(|cell| !cell.is_empty());
            let period = |(value, number)| Period { line: row.line, date, number, value };
            records(values.zip(1..).map(period).collect())
        })
    });
    Some(candidates.collect_vec()).filter(|found| !found.is_empty()).map(Ok)
}

/// The same report with a row for each period.
pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    // Its days are always whole, so 24 periods are hours.
    let numbering =
        clock.numbering.map(|numbering| Numbering { counts_hours: true, ..numbering })?;
    let clock =
        Clock { order: Some(DateOrder::DayFirst), numbering: Some(numbering), ..clock.or_in(ZONE) };
    let rows = table.whole();
    let candidates = table.columns_with(PRICE).map(|column| {
        rows.candidate(&clock, column, label_of(column.name), UnitClues::find(column.name))
    });
    Some(candidates.collect_vec()).filter(|found| !found.is_empty()).map(Ok)
}

fn label_of(heading: &str) -> Label {
    label(if words::has_part(heading, "portug") { "PT" } else { "ES" })
}

fn label(zone: &str) -> Label {
    let names: &[&str] = if zone == "ES" { &["Spain", "España"] } else { &["Portugal"] };
    names.iter().fold(Label::new(zone, ""), |label, name| label.zone_alias(name))
}

fn records(periods: Vec<Period<'_>>) -> Result<Records<'_>, ReadError> {
    let zone = zones::named(ZONE);
    let mut records = Records::default();
    for (date, periods) in grouped(periods.into_iter().map(|period| (period.date, period))) {
        let day = LocalDay::new(date, &zone);
        let resolution = periods.iter().map(|p| p.number).max().and_then(|n| day.resolution(n));
        for Period { line, number, value, .. } in periods {
            let period = resolution.zip(number.checked_sub(1));
            let period = period.and_then(|(resolution, index)| day.period(index, resolution));
            let (start, end) = period.ok_or(Cause::IncompleteDay(date).at(line))?;
            let (start, end) = (start.into(), Some(end.into()));
            records.entries.push(Entry { line, start, end, value, unit: "" });
        }
    }
    Ok(records)
}
