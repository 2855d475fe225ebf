//! CAISO's OASIS price reports, as CSV or XML. Each price comes with its components, which are
//! passed over.

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::table::{Clock, Table};
use crate::unit::UnitClues;

const UNIT: &str = "USD/MWh";

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    table.column("intervalstarttimegmt")?;
    let component = table.column("lmptype")?.index;
    table.retain(|row| row.cell(component).eq_ignore_ascii_case("LMP"));
    // Each market's report has another name for the price.
    let price = table.column("mw prc value")?;
    let (node, market) = (table.column("node nodeid nodeidxml"), table.column("marketrunid"));
    Some(table.groups(&[node, market]).map(|groups| {
        let candidates = groups.iter().map(|group| {
            let label = Label::new(group.first(node), group.first(market));
            group.candidate(&clock, price, label, UnitClues::find(UNIT))
        });
        candidates.collect()
    }))
}

pub fn in_tree(root: &Node) -> Found<'_> {
    let report = root.get("OASISReport")?;
    report.named("REPORT_DATA").next()?;
    let prices = report.named("REPORT_DATA").filter(|data| data.text_of("DATA_ITEM") == "LMP_PRC");
    let nodes = grouped(prices.map(|data| (data.text_of("RESOURCE_NAME"), data)));
    let candidates = nodes.map(|(node, records)| {
        Candidate::from_items(Label::new(node, ""), UnitClues::find(UNIT), records, |data| {
            let end = Some("INTERVAL_END_GMT");
            Entry::from_record(data, "INTERVAL_START_GMT", end, data.get("VALUE"))
        })
    });
    Some(Ok(candidates.collect()))
}
