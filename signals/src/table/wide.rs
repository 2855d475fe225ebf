//! Tables with a row for each day and a column for each hour.

use itertools::Itertools;

use super::clock::is_bookkeeping;
use super::repeated::split_label;
use super::rows::{MAX_TITLE_ROWS, is_date, stamp};
use super::{numbered, truncation};
use crate::input::{Grid, Row};
use crate::{Cause, ReadError, number, words};

const MIN_COLUMNS: usize = 4;
/// Bare numbers are taken for a header only if they count a whole day.
const MIN_BARE_NUMBERS: usize = 23;

/// What the name of one column says of its time.
#[derive(Clone, Copy, PartialEq)]
enum Heading {
    /// `13:00` or `13-14`.
    Time,
    /// `HE 14`.
    HourEnding,
    /// `Hour 14` or `H14`.
    Hour,
    /// `14`.
    Number,
}

/// The grid with a row for each value if it is such a table, and otherwise as it is.
pub fn unpivot(grid: Grid) -> Result<Grid, ReadError> {
    let is_data = |row: &Row| row.cells().any(is_date) && row.cells().any(is_number);
    let top = grid.rows().take(MAX_TITLE_ROWS).take_while(|row| !is_data(row));
    let found = top.enumerate().find_map(|(at, row)| Some((at, time_columns(row)?)));
    let Some((at, (columns, name))) = found else { return Ok(grid) };
    let rows = grid.rows().collect_vec();
    let (titles, header, data) = (&rows[..at], rows[at], &rows[at + 1..]);
    truncation::check_last_row(&grid, &rows[at..])?;

    // Other columns of numbers are each day's mean, peak and the like.
    let is_key = |&column: &usize| {
        let cell = data.first().map_or("", |row| row.cell(column));
        !columns.contains(&column) && (is_date(cell) || !is_number(cell))
    };
    let keys = (0..header.width()).filter(is_key).collect_vec();
    let is_dated = data.iter().any(|row| keys.iter().any(|&key| is_date(row.cell(key))));
    let date = date_in_titles(titles).filter(|_| !is_dated);
    if !is_dated && date.is_none() {
        return Ok(grid);
    }

    let mut long = grid.emptied();
    for title in titles {
        long.push(title.line, title.cells())?;
    }
    let names = keys.iter().map(|&key| header.cell(key));
    // The corner may state the unit, as a title would.
    long.push(header.line, [names.clone().join(" ").as_str()])?;
    long.push(header.line, names.chain(date.map(|_| "date")).chain([name, "values"]))?;
    let times = columns.iter().map(|&column| (column, time_in(header.cell(column)))).collect_vec();
    for row in data.iter().filter(|row| !row.cells().eq(header.cells())) {
        if (header.width()..row.width()).any(|column| !row.cell(column).is_empty()) {
            return Err(Cause::ExtraCells.at(row.line));
        }
        for &(column, time) in times.iter().filter(|&&(column, _)| !row.cell(column).is_empty()) {
            let keys = keys.iter().map(|&key| row.cell(key));
            long.push(row.line, keys.chain(date).chain([time, row.cell(column)]))?;
        }
    }
    Ok(long)
}

fn is_number(cell: &str) -> bool {
    number::parse(cell).is_some()
}

/// The columns of a header that are times of day, and a name for one column that would hold them.
fn time_columns(row: Row) -> Option<(Vec<usize>, &'static str)> {
    let headings = row.cells().map(heading).collect_vec();
    let first = headings.iter().position(Option::is_some)?;
    let kind = headings[first]?;
    let run = first..first + headings[first..].iter().take_while(|h| h.is_some()).count();
    // A column of means may stand among them.
    let is_time = |column: &usize| run.contains(column) || headings[*column] == Some(kind);
    let columns = (0..headings.len()).filter(is_time).collect_vec();
    let mut others = row.cells().enumerate().filter(|(column, _)| !columns.contains(column));
    if columns.len() < MIN_COLUMNS || others.any(|(_, cell)| is_number(cell) || is_date(cell)) {
        return None;
    }
    let numbers = columns.iter().filter_map(|&column| numbered::count(time_in(row.cell(column))));
    let numbers = numbers.collect_vec();
    let counts_up = numbers.first().is_some_and(|&first| first <= 1)
        && numbers.iter().tuple_windows().all(|(&a, &b)| matches!(b.checked_sub(a), Some(0 | 1)));
    let name = match kind {
        Heading::Time => "time",
        _ if !counts_up => return None,
        Heading::Number if columns.len() < MIN_BARE_NUMBERS => return None,
        Heading::HourEnding => "hour ending",
        Heading::Hour | Heading::Number if numbers[0] == 1 => "hour ending",
        Heading::Hour | Heading::Number => "hour",
    };
    Some((columns, name))
}

fn heading(cell: &str) -> Option<Heading> {
    let time = time_in(cell);
    let prefix = words::fold(&cell[..cell.len() - time.len()]);
    if numbered::count(time).is_none() {
        let is_time = stamp(&split_label(time).0).is_some_and(|stamp| stamp.day.is_none());
        return (is_time && prefix.is_empty()).then_some(Heading::Time);
    }
    match prefix.as_str() {
        "" => Some(Heading::Number),
        "he" | "hourending" => Some(Heading::HourEnding),
        "h" | "hr" | "hour" | "stunde" | "heure" | "hora" | "ora" => Some(Heading::Hour),
        _ => None,
    }
}

/// `14` in `HE 14`.
fn time_in(heading: &str) -> &str {
    heading.trim_start_matches(|c: char| !c.is_ascii_digit())
}

/// The one date in the titles that is not that of the export.
fn date_in_titles<'a>(titles: &[Row<'a>]) -> Option<&'a str> {
    let titles = titles.iter().filter(|row| !row.cells().any(is_bookkeeping));
    let dates = titles.flat_map(|row| row.cells()).filter(|cell| is_date(cell) && !is_number(cell));
    dates.unique().exactly_one().ok()
}
