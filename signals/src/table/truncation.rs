//! Signs that a table was cut off in its last line. One that was cut between lines shows none.

use crate::input::{Grid, Row};
use crate::series::Records;
use crate::{Cause, ReadError};

/// Refuses a last row that lacks its line end and cells that all the rows before it have.
pub fn check_last_row(grid: &Grid, rows: &[Row]) -> Result<(), ReadError> {
    let [.., previous, last] = rows else { return Ok(()) };
    let begins_alike = previous.cell(0).starts_with(last.cell(0))
        || last.cell(0).starts_with(|c: char| c.is_ascii_digit());
    let is_short = rows[..rows.len() - 1].iter().all(|row| last.width() < row.width());
    match grid.ends_abruptly && begins_alike && is_short {
        true => Err(Cause::Truncated.at(last.line)),
        false => Ok(()),
    }
}

/// Looks at a value that the file ends in. If it has fewer digits than nearly all the others, it
/// is doubted; if a program evidently gave all the others the same decimals, the file is refused.
pub fn check_last_value(
    grid: &Grid,
    rows: &[Row],
    column: usize,
    records: &mut Records,
) -> Result<(), ReadError> {
    let Some((last, others)) = rows.split_last() else { return Ok(()) };
    let ends_file = grid.rows().next_back().is_some_and(|row| row.line == last.line);
    if !(grid.ends_abruptly && ends_file && column + 1 == last.width()) {
        return Ok(());
    }
    let decimals = |row: &Row| row.cell(column).rsplit_once(['.', ',']).map_or(0, |(_, d)| d.len());
    let longer = others.iter().filter(|row| decimals(row) > decimals(last)).count();
    let is_fixed =
        others.len() >= 10 && others.iter().all(|row| decimals(row) == decimals(&others[0]));
    if last.cell(column).ends_with(['.', ',']) || (is_fixed && longer > 0) {
        return Err(Cause::Truncated.at(last.line));
    }
    let digits = |row: &Row| row.cell(column).bytes().filter(u8::is_ascii_digit).count();
    let is_short = |longer: usize| longer >= 2 && 10 * longer >= 8 * others.len();
    // A whole number is compared with those just before it, since prices drift.
    let mut recent = others.iter().rev().take(3);
    records.last_may_be_cut = is_short(longer)
        || (decimals(last) == 0
            && !others.is_empty()
            && recent.all(|row| digits(row) > digits(last)));
    if last.cell(column).is_empty() && others.iter().all(|row| !row.cell(column).is_empty()) {
        let line = last.line;
        records.warnings.push(format!("line {line}: the file may be truncated in its last value"));
    }
    Ok(())
}
