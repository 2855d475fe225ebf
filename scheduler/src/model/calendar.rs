//! Days and times as people write them in tariffs and restrictions.

use std::collections::BTreeMap;

use serde::Deserialize;

pub const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Reads `daily`, `sat,sun`, `Mon-Fri` or `friday-monday`, as places in [`WEEKDAYS`].
pub fn weekdays(text: &str) -> Option<Vec<usize>> {
    if text.trim().eq_ignore_ascii_case("daily") {
        return Some((0..7).collect());
    }
    let day = |name: &str| {
        let name = name.trim().to_lowercase();
        WEEKDAYS.iter().position(|day| name.len() >= 2 && day.starts_with(&name))
    };
    let mut days = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        days.extend((0..=(last + 7 - first) % 7).map(|later| (first + later) % 7));
    }
    Some(days)
}

/// A date or time in TOML. Serde has no dates, so one without quotes comes as a map of one entry.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "write a time like \"17:00\" or 2026-01-15T17:00:00+01:00")]
pub enum WrittenTime {
    Quoted(String),
    Bare(BTreeMap<String, String>),
}

impl WrittenTime {
    pub fn into_text(self) -> String {
        match self {
            Self::Quoted(text) => text,
            Self::Bare(entry) => entry.into_values().collect(),
        }
    }
}
