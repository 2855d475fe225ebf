//! The CSV exports of ENTSO-E's Transparency Platform.
//!
//! The old layout has the zone as the name of an empty column, and a column of currencies. The
//! new one has columns for the zone and the auction.

use super::Found;
use crate::DateOrder;
use crate::series::Label;
use crate::table::{Clock, Table, When};
use crate::time::zones;
use crate::unit::UnitClues;
use crate::words;

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let time = table.columns.iter().find(|column| words::has_word(column.name, "mtu"))?;
    let price = table.columns_with("dayahead").next()?;
    let clock = Clock {
        start: When { date: time.index, time: None },
        zone: zones::find(time.name),
        order: Some(DateOrder::DayFirst),
        ..clock
    };
    let (area, sequence) = (table.column("area"), table.column("sequence"));
    let area_in_header = table.columns_with("bzn").next().map(|column| column.name);
    let unit = UnitClues::find(&price.heading());
    let currency = table.column("currency");
    // A zone's only auction is `Without Sequence`, and `Sequence 1` once it has a second.
    let meaning = |cell: &str| words::fold(cell).replace("without", "1").replace("sequence", "");
    Some(table.groups_by(&[area, sequence], meaning).map(|groups| {
        let candidates = groups.iter().map(|group| {
            let area = area_in_header.unwrap_or(group.first(area));
            let number = group.first(sequence).rsplit(' ').next().and_then(|n| n.parse().ok());
            let label = label(area.rsplit('|').next().unwrap_or(area), number.unwrap_or(1));
            let label = label.zone_alias(area);
            group.candidate_with_units(&clock, price, label, unit, currency)
        });
        candidates.collect()
    }))
}

/// Sequence 1 is the coupled European auction, which contracts settle on. Germany and Austria also
/// have EXAA's earlier and much smaller one.
pub fn label(zone: &str, sequence: u32) -> Label {
    Label::new(zone, &format!("sequence {sequence}")).on_request(sequence != 1)
}
