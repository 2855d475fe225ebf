//! aWATTar's `marketdata` JSON. It does not name its zone.

use super::Found;
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::unit::UnitClues;

pub fn in_tree(root: &Node) -> Found<'_> {
    let data = root.get("data").unwrap_or(root);
    let records: Vec<&Node> = data.children.iter().collect();
    records.iter().find(|record| record.get("marketprice").is_some())?;
    let unit = records.iter().map(|record| record.text_of("unit")).find(|unit| !unit.is_empty());
    let unit = UnitClues::find(unit.unwrap_or_default());
    let candidate =
        Candidate::from_items(Label::new("", "market price"), unit, records, |record| {
            let price = record.get("marketprice");
            let entry =
                Entry::from_record(record, "start_timestamp", Some("end_timestamp"), price)?;
            Ok(Entry { unit: record.text_of("unit"), ..entry })
        });
    Some(Ok(vec![candidate]))
}
