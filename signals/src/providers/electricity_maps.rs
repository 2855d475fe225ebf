//! Electricity Maps: the CSV files of its data portal, and its API's history, forecast and latest.

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::table::{Clock, Table};
use crate::unit::UnitClues;
use crate::{Cause, words};

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let zone = Some(table.column("zoneid")?);
    let columns: Vec<_> = table.columns_with("carbonintensity").take(2).collect();
    columns.first()?;
    Some(table.groups(&[zone]).map(|groups| {
        let pairs = itertools::iproduct!(&groups, &columns);
        let candidates = pairs.map(|(group, column)| {
            let is_direct = words::has_part(column.name, "direct");
            let label = label(group.first(zone), is_direct).on_request(is_direct);
            let unit = UnitClues::find(column.name).or(UnitClues::GRAMS_PER_KWH);
            group.candidate(&clock, column, label.alias(column.name), unit)
        });
        candidates.collect()
    }))
}

pub fn in_tree(root: &Node) -> Found<'_> {
    let records = root.records_with("carbonIntensity")?;
    let records: Vec<_> = records.into_iter().filter(|record| &*record.name != "units").collect();
    if records.is_empty() {
        return Some(Err(Cause::NoData.into()));
    }
    records.iter().find(|record| record.get("datetime").is_some())?;
    let common_zone = root.get("zone").or(root.get("countryCode"));
    let keyed = records.into_iter().map(|record| {
        let zone = record.get("zone").or(common_zone).map_or("", |zone| &zone.text);
        ((zone, record.text_of("emissionFactorType") == "direct"), record)
    });
    let candidates = grouped(keyed).map(|((zone, is_direct), records)| {
        Candidate::from_items(label(zone, is_direct), UnitClues::GRAMS_PER_KWH, records, |record| {
            Entry::from_record(record, "datetime", None, record.get("carbonIntensity"))
        })
    });
    Some(Ok(candidates.collect()))
}

fn label(zone: &str, is_direct: bool) -> Label {
    match is_direct {
        true => Label::new(zone, "direct"),
        false => Label::new(zone, "life cycle").alias("LCA"),
    }
}
