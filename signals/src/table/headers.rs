//! What the markets mean by their column names, where the name itself does not say.

use ebbtide_scheduler::Span;

#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    /// The time at which an interval ends. One that is alone in its file has this length.
    End(Span),
    /// The number of a period of this length, within its day or its hour.
    Period(Span),
    /// Set in the second pass of the hour that autumn repeats.
    RepeatedHour,
    Price,
}

const KNOWN: [(&str, Meaning); 11] = [
    // AEMO
    ("SETTLEMENTDATE", Meaning::End(Span::from_mins(5))),
    ("INTERVAL_DATETIME", Meaning::End(Span::from_mins(5))),
    ("RRP", Meaning::Price),
    // ERCOT
    ("DeliveryInterval", Meaning::Period(Span::from_mins(15))),
    ("Delivery Interval", Meaning::Period(Span::from_mins(15))),
    ("DSTFlag", Meaning::RepeatedHour),
    ("RepeatedHourFlag", Meaning::RepeatedHour),
    ("Repeated Hour Flag", Meaning::RepeatedHour),
    // JEPX
    ("時刻コード", Meaning::Period(Span::from_mins(30))),
    // PSE
    ("rce_pln", Meaning::Price),
    // SPP
    ("GMTIntervalEnd", Meaning::End(Span::from_mins(5))),
];

/// Spaces count: `Settlement Date` is anybody's name for the day of delivery.
pub fn meaning(name: &str) -> Option<Meaning> {
    KNOWN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, meaning)| meaning)
}
