//! Octopus Energy's `standard-unit-rates` JSON, in pence per kWh.

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::unit::UnitClues;

const RATES: [(&str, &str); 2] =
    [("value_inc_vat", "including VAT"), ("value_exc_vat", "excluding VAT")];

pub fn in_tree(root: &Node) -> Found<'_> {
    let records = root.records_with(RATES[0].0)?;
    let has_more_pages = !root.text_of("next").is_empty();
    let mut candidates = Vec::new();
    for (payment, records) in grouped(records.into_iter().map(|r| (r.text_of("payment_method"), r)))
    {
        for (field, name) in RATES {
            let label = Label::new(payment, name).alias(field).alias(&field["value_".len()..]);
            let label = label.on_request(field != RATES[0].0);
            let unit = UnitClues::find("GBP pence/kWh");
            let candidate = Candidate::from_items(label, unit, records.clone(), move |record| {
                Entry::from_record(record, "valid_from", Some("valid_to"), record.get(field))
            });
            candidates.push(candidate.amended(move |records| {
                let warning = "the reply has further pages; ask with a larger page_size";
                records.warnings.extend(has_more_pages.then(|| warning.into()));
            }));
        }
    }
    Some(Ok(candidates))
}
