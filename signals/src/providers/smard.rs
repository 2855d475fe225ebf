//! SMARD: its downloads of wholesale prices, in German or English, and its `chart_data` JSON.

use itertools::Itertools;

use super::Found;
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::table::{Clock, Table};
use crate::time::zones::CENTRAL_EUROPE;
use crate::unit::UnitClues;
use crate::words;

/// What follows the unit in a column's name since 2022.
const RESOLUTIONS: &str = "auflosungen resolutions";
const GERMANY: [&str; 2] = ["Deutschland/Luxemburg", "Germany/Luxembourg"];

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let prices = table.columns.iter().filter(|column| {
        let unit = &column.name[words::before_bracket(column.name).len()..];
        // Saving as Latin-1 loses the euro sign.
        words::has_part(unit, "mwh") && unit.contains('/')
    });
    let prices = prices.collect_vec();
    // `Datum;Uhrzeit;Preis [€/MWh]` is anybody's table, whose time zone is not known.
    let signature = format!("{RESOLUTIONS} {} deatlu", GERMANY.map(words::fold).join(" "));
    table.column("datum date datumvon startdate")?;
    prices.iter().find(|column| words::has_part(column.name, &signature))?;

    // The end column names the wrong day at the clock changes.
    let (clock, rows) = (Clock { end: None, ..clock.or_in(CENTRAL_EUROPE) }, table.whole());
    let candidates = prices.iter().map(|column| {
        let (zone, _) = column.name.rsplit_once(['[', '［', '(']).unwrap_or_default();
        let mut label = Label::new(zone.trim(), "").alias(column.name);
        if GERMANY.iter().any(|name| words::fold(name) == words::fold(zone)) {
            label = label.zone_alias("DE-LU").zone_alias(GERMANY[0]).zone_alias(GERMANY[1]);
        }
        let unit = UnitClues::find(column.name).or(UnitClues::find("EUR/MWh"));
        rows.candidate(&clock, column, label, unit)
    });
    Some(Ok(candidates.collect()))
}

/// Prices, load and generation all look the same here, so the unit is left to the user.
pub fn in_tree(root: &Node) -> Found<'_> {
    root.get("meta_data")?;
    let pairs = root.get("series")?.children.iter().collect();
    let label = Label::new("", "series");
    let candidate = Candidate::from_items(label, UnitClues::default(), pairs, |pair| {
        Entry::from_nodes(pair.children.first().unwrap_or(pair), None, pair.children.get(1))
    });
    Some(Ok(vec![candidate]))
}
