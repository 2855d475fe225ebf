//! NYISO's LBMP files, for zones or generators, day-ahead or real-time.

use super::Found;
use crate::DateOrder;
use crate::series::{Label, Records};
use crate::table::{Clock, Table};
use crate::time::zones::US_EASTERN;
use crate::unit::UnitClues;

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let price = table.columns_with("lbmp").find(|column| column.name.contains('$'))?;
    let (name, id) = (Some(table.column("name zonename")?), table.column("ptid zoneptid"));
    let clock = Clock { order: Some(DateOrder::MonthFirst), ..clock.or_in(US_EASTERN) };
    Some(table.groups(&[name]).map(|groups| {
        let candidates = groups.iter().map(|group| {
            let label = Label::new(group.first(name), "").zone_alias(group.first(id));
            group.candidate(&clock, price, label, UnitClues::find(price.name)).amended(real_time)
        });
        candidates.collect()
    }))
}

/// Hourly files give the start of each hour, but five-minute ones the end of each dispatch.
fn real_time(records: &mut Records) {
    records.times_are_ends |= records.entries.iter().any(|entry| entry.start.wall.minute() != 0);
}
