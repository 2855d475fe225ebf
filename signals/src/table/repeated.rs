//! The flags and labels by which tables tell apart the two passes of the hour that autumn repeats.
//! Without them, the order of the rows does.

use std::borrow::Cow;

use jiff::SignedDuration;
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::Column;
use super::headers::{self, Meaning};
use crate::input::Row;
use crate::series::Records;
use crate::time::Moment;
use crate::words;

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    First,
    Second,
}

/// A column of yes and no that marks either summer time or the second pass.
#[derive(Clone, Copy)]
pub struct Flag {
    pub column: usize,
    marks_repeat: bool,
}

impl Flag {
    pub fn of(column: &Column) -> Option<Self> {
        let marks_repeat = headers::meaning(column.name) == Some(Meaning::RepeatedHour)
            || words::has_word(column.name, "repeated fold");
        let marks_summer = words::has_word(column.name, "dst isdst")
            || words::has_part(column.name, "summertime sommerzeit daylightsaving");
        let is_flag = (marks_repeat || marks_summer) && column.is_mostly(|c| truth(c).is_some());
        is_flag.then_some(Self { column: column.index, marks_repeat })
    }
}

fn truth(cell: &str) -> Option<bool> {
    match cell.to_ascii_lowercase().as_str() {
        "y" | "yes" | "true" | "1" | "ja" => Some(true),
        "n" | "no" | "false" | "0" | "nein" => Some(false),
        _ => None,
    }
}

/// Takes the label out of `2A`, `02X`, `3*`, `2B:15` or `02:00 B - 03:00 B`.
pub fn split_label(cell: &str) -> (Cow<'_, str>, Option<Pass>) {
    let is_label = |&(at, label): &(usize, &str)| {
        let before = cell[..at].strip_suffix(' ').unwrap_or(&cell[..at]);
        before.ends_with(|c: char| c.is_ascii_digit())
            && !cell[at + label.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '.')
    };
    let labels = cell.match_indices(['A', 'a', 'B', 'b', 'X', 'x', '*']).filter(is_label);
    let labels: Vec<_> = labels.collect();
    let Some(&(_, first)) = labels.first() else { return (cell.into(), None) };
    let mut plain = cell.to_owned();
    for &(at, _) in labels.iter().rev() {
        plain.replace_range(cell[..at].trim_end().len()..=at, "");
    }
    // In `01:00 - 02:00 A` the label is the end's, but it names the same pass.
    (plain.into(), Some(if first.eq_ignore_ascii_case("a") { Pass::First } else { Pass::Second }))
}

/// Gives an offset to each entry in the repeated hour whose row says which pass it is. `labelled`
/// is the column that may have labels.
pub fn resolve(
    records: &mut Records,
    rows: &[Row],
    zone: &TimeZone,
    flag: Option<Flag>,
    labelled: usize,
) {
    let is_set = |row: &Row| truth(row.cell(flag?.column));
    let into_interval = SignedDuration::from_secs(-i64::from(records.times_are_ends));
    let fold = |start: Moment| match zone
        .to_ambiguous_timestamp(start.wall.saturating_add(into_interval))
        .offset()
    {
        AmbiguousOffset::Fold { before, after } if start.offset.is_none() => Some((before, after)),
        _ => None,
    };
    // A flag that is set in other hours too marks summer time, whatever it is called.
    let marks_repeat = flag.is_some_and(|flag| flag.marks_repeat)
        && (records.entries.iter().zip(rows))
            .all(|(entry, row)| is_set(row) != Some(true) || fold(entry.start).is_some());
    for (entry, row) in records.entries.iter_mut().zip(rows) {
        let flagged =
            is_set(row).map(|set| if set == marks_repeat { Pass::Second } else { Pass::First });
        let Some(pass) = split_label(row.cell(labelled)).1.or(flagged) else { continue };
        if let Some((first, second)) = fold(entry.start) {
            entry.start.offset = Some(if pass == Pass::First { first } else { second });
        }
    }
}
