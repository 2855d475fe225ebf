//! Great Britain's Carbon Intensity API, national and regional, and its CSV downloads.

use itertools::Itertools;

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::table::{Clock, Table};
use crate::unit::UnitClues;

const FORECAST: &str = "forecast";
const ACTUAL: &str = "actual";

pub fn in_tree(root: &Node) -> Found<'_> {
    let mut readings = Vec::new();
    collect(root, None, "", &mut readings);
    readings.first()?;
    let mut candidates = Vec::new();
    for (region, readings) in grouped(readings) {
        for field in [FORECAST, ACTUAL] {
            if readings.iter().any(|(_, intensity)| intensity.get(field).is_some()) {
                let (label, unit) = (label(region, field), UnitClues::GRAMS_PER_KWH);
                let entry = move |(times, intensity): (_, _)| {
                    Entry::from_record(times, "from", Some("to"), Node::get(intensity, field))
                };
                candidates.push(Candidate::from_items(label, unit, readings.clone(), entry));
            }
        }
    }
    Some(Ok(candidates))
}

/// Each reply nests times and regions in another order, so both are carried down to the values.
fn collect<'a>(
    node: &'a Node,
    times: Option<&'a Node>,
    region: &'a str,
    readings: &mut Vec<(&'a str, (&'a Node, &'a Node))>,
) {
    let times = node.get("from").map(|_| node).or(times);
    let region = node.get("shortname").map_or(region, |name| &name.text);
    match times.zip(node.get("intensity").filter(|values| !values.children.is_empty())) {
        Some(reading) => readings.push((region, reading)),
        None => node.children.iter().for_each(|child| collect(child, times, region, readings)),
    }
}

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    table.column("index")?;
    let forecast = table.column("forecast forecastcarbonintensitygco2kwh")?;
    let actual = table.column("actual actualcarbonintensitygco2kwh")?;
    let (clock, rows) = (clock.or_in("UTC"), table.whole());
    let candidates = [(FORECAST, forecast), (ACTUAL, actual)].into_iter().map(|(field, column)| {
        rows.candidate(&clock, column, label("", field), UnitClues::GRAMS_PER_KWH)
    });
    Some(Ok(candidates.collect_vec()))
}

fn label(region: &str, field: &str) -> Label {
    Label::new(region, field).on_request(field != FORECAST)
}
