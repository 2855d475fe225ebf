//! Tells headers, data and footers apart.

use itertools::Itertools;

use crate::input::Row;
use crate::time::{self, Dash, Stamp};
use crate::unit::UnitClues;
use crate::{number, words};

/// How far down the header may be.
pub const MAX_TITLE_ROWS: usize = 200;
const SUMMARIES: &str = "total totals subtotal sum average avg mean median min minimum max maximum \
    count summe gesamt mittelwert durchschnitt moyenne somme media";

/// The start that a cell names, whatever a dash in it may turn out to mean.
pub fn stamp(cell: &str) -> Option<Stamp> {
    let parsed = time::parse(cell, Dash::Range).or_else(|| time::parse(cell, Dash::Offset));
    parsed.map(|(start, _)| start)
}

pub fn is_date(cell: &str) -> bool {
    stamp(cell).is_some_and(|stamp| stamp.day.is_some())
}

fn is_number(cell: &str) -> bool {
    number::parse(cell).is_some()
}

/// The index of a row that surely is data, and the column of its date.
pub fn first_data_row(rows: &[Row]) -> Option<(usize, usize)> {
    let dated = |at: usize| {
        let row = rows[at];
        // A price such as 45000 could pass for a date, so a spelled-out date comes first.
        let dates = row.cells().positions(is_date);
        dates.min_by_key(|&column| is_number(row.cell(column))).map(|column| (at, column))
    };
    let has_value = |&(at, date): &(usize, usize)| {
        rows[at].cells().enumerate().any(|(column, cell)| column != date && is_number(cell))
    };
    let goes_on = |&(at, date): &(usize, usize)| {
        rows.get(at + 1).is_some_and(|next| is_date(next.cell(date)))
    };
    let dated = (0..rows.len().min(MAX_TITLE_ROWS)).filter_map(dated);
    let mut best = dated.clone().filter(has_value).filter(goes_on);
    (best.next())
        .or_else(|| dated.clone().find(has_value))
        .or_else(|| dated.clone().rfind(|&(at, _)| rows[at].width() > 1))
}

pub fn is_header(row: Row) -> bool {
    // pandas names its columns 0, 1 and so on, after an index without a name.
    let mut numbered = row.cells().skip(1).enumerate();
    if row.width() > 1 && row.cell(0).is_empty() && numbered.all(|(n, cell)| cell == n.to_string())
    {
        return true;
    }
    let filled = row.cells().filter(|cell| !cell.is_empty()).count();
    let is_value = |cell: &str| is_number(cell) || is_date(cell) || is_mostly_digits(cell);
    row.width() > 1
        && (filled > 1 || row.cell(0).is_empty() || UnitClues::find(row.cell(0)).kind.is_some())
        && !row.cells().any(is_value)
}

pub fn is_unit_row(names: Row, units: Row, date_column: usize) -> bool {
    let under_date = units.cell(date_column);
    let says_format = words::has_part(under_date, "yyyy jjjj hhmm");
    let says_zone = time::zones::find(under_date).is_some() && words::fold(under_date).len() <= 3
        || under_date.starts_with(['(', '[']);
    let all_named =
        (0..units.width()).all(|c| units.cell(c).is_empty() || !names.cell(c).is_empty());
    (number::is_missing(under_date) || says_format || says_zone) && all_named && is_header(names)
}

/// Leaves out summaries, comments and the footer. Any other row might be damaged data, and stays
/// so that it is refused and not passed over.
pub fn data_rows<'a>(rows: &[Row<'a>], date_column: usize) -> Vec<Row<'a>> {
    let is_dated =
        |row: Row| is_mostly_digits(row.cell(date_column)) || is_date(row.cell(date_column));
    let is_remark = |row: Row| {
        row.cell(0).starts_with("# ")
            || row.cell(0).ends_with(':')
            || row.cells().any(|cell| words::has_word(cell, SUMMARIES))
    };
    let mut rows =
        rows.iter().copied().filter(|&row| is_dated(row) || !is_remark(row)).collect_vec();
    let last = rows.iter().rposition(|&row| is_dated(row) || row.cells().any(is_number));
    rows.truncate(last.map_or(0, |last| last + 1));
    rows
}

fn is_mostly_digits(cell: &str) -> bool {
    let count = |test: fn(&u8) -> bool| cell.bytes().filter(test).count();
    cell.starts_with(|c: char| c.is_ascii_digit())
        && count(u8::is_ascii_digit) > count(u8::is_ascii_alphabetic)
}
