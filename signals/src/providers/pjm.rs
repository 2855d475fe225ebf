//! PJM's Data Miner feeds of day-ahead and real-time LMPs, as CSV or JSON.

use itertools::Itertools;

use super::Found;
use crate::DateOrder;
use crate::series::Label;
use crate::table::{Clock, Table};
use crate::unit::UnitClues;

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    table.column("datetimebeginningutc datetimebeginningept")?;
    table.columns_with("totallmp").next()?;
    // A corrected price is published beside the one that it replaces.
    if let Some(current) = table.column("rowiscurrent").map(|column| column.index) {
        table.retain(|row| !row.cell(current).eq_ignore_ascii_case("false"));
    }
    let clock = Clock { order: Some(DateOrder::MonthFirst), ..clock };
    let (id, name) = (table.column("pnodeid"), table.column("pnodename"));
    // Day-ahead, real-time or both.
    let prices = table.columns_with("totallmp").take(2).collect_vec();
    Some(table.groups(&[id, name]).map(|groups| {
        // The buses of one substation share its name.
        let namesakes = groups.iter().map(|group| group.first(name)).counts();
        let candidates = groups.iter().cartesian_product(&prices).map(|(group, price)| {
            let (id, name) = (group.first(id), group.first(name));
            let node = if namesakes[name] > 1 { &format!("{name} {id}") } else { name };
            let label = Label::new(node, if prices.len() > 1 { price.name } else { "" });
            group.candidate(&clock, price, label.zone_alias(id), UnitClues::find("USD/MWh"))
        });
        candidates.collect()
    }))
}
