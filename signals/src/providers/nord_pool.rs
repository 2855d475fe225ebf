//! Nord Pool: the JSON of its data portal and of its v2 API, and the portal's CSV export.

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::table::{Clock, Table};
use crate::unit::UnitClues;
use crate::words;

pub fn in_tree(root: &Node) -> Found<'_> {
    let mut prices = Vec::new();
    for day in root.records_with("deliveryDateCET")? {
        let currency = day.text_of("currency");
        // Blocks and averages have delivery times too, so only these lists are looked at.
        if let Some(list) = day.get("multiAreaEntries").or(day.get("multiIndexEntries")) {
            for record in &list.children {
                let areas = record.get("entryPerArea").into_iter().flat_map(|a| &a.children);
                prices.extend(areas.map(|price| (&*price.name, (record, Some(price), currency))));
            }
        } else if let Some(list) = day.get("prices") {
            let area = day.text_of("deliveryArea");
            prices.extend(list.children.iter().map(|r| (area, (r, r.get("price"), currency))));
        }
    }
    let candidates = grouped(prices).map(|(area, prices)| {
        let unit = UnitClues::find(&format!("{}/MWh", prices[0].2));
        Candidate::from_items(Label::new(area, ""), unit, prices, |(record, price, unit)| {
            let entry = Entry::from_record(record, "deliveryStart", Some("deliveryEnd"), price)?;
            Ok(Entry { unit, ..entry })
        })
    });
    Some(Ok(candidates.collect()))
}

/// Its columns are named like `SE3 Price (EUR)`.
pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    table.column("deliverystartcet")?;
    let rows = table.whole();
    let candidates = table.columns_with("price").map(|column| {
        let name = words::before_bracket(column.name);
        let area = name.rsplit_once(' ').map_or(name, |(area, _)| area);
        let unit = UnitClues::find(&column.heading()).or(UnitClues::find("per MWh"));
        rows.candidate(&clock, column, Label::new(area, "").alias(column.name), unit)
    });
    Some(candidates.collect::<Vec<_>>()).filter(|found| !found.is_empty()).map(Ok)
}
