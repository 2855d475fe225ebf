//! Text with commas, semicolons or tabs between its cells.

use std::borrow::Cow;

use super::{Grid, Lines, malformed};
use crate::{Cause, Limit, ReadError};

/// The comma comes last, since it also turns up in numbers and dates.
const SEPARATORS: [char; 3] = ['\t', ';', ','];

pub fn parse(text: &str) -> Result<Grid, ReadError> {
    let separator = separator(text);
    // Checked ahead of the parser, which would first hold all of an absurd line in memory.
    for (count, line) in text.lines().enumerate() {
        Limit::Rows.check(count)?;
        if line.len() > 1 << 16 {
            Limit::Columns.check(line.matches(separator).take(1 << 16).count())?;
        }
    }
    // The parser takes a quote after a space for an ordinary character.
    let spaced = format!("{separator} \"");
    let text: Cow<str> = match text.contains(&spaced) {
        true => text.replace(&spaced, &format!("{separator}\"")).into(),
        false => text.into(),
    };
    let mut reader = csv_reader(&text, separator);

    let mut grid = Grid::default();
    grid.point_is_decimal = separator == ',';
    grid.split_at_commas = separator == ',';
    grid.ends_abruptly = !text.trim_end_matches(' ').ends_with('\n');
    let mut lines = Lines::new(&text);
    let mut record = csv::StringRecord::new();
    let mut last = "";
    while reader.read_record(&mut record).map_err(|error| malformed("CSV", error))? {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        last = text.get(start..).unwrap_or_default().trim_start_matches('\n');
        grid.push(lines.at(text.len() - last.len()), &record)?;
    }
    // A quote that is still open swallows whatever follows.
    if csv_reader(&format!("{last}\nmore"), separator).records().count() < 2 && !last.is_empty() {
        return Err(Cause::Truncated.at(lines.line));
    }
    Ok(grid)
}

fn csv_reader(text: &str, separator: char) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .delimiter(separator as u8)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

/// The first separator that most of the lines with a digit have outside quotes.
fn separator(text: &str) -> char {
    let lines = text.lines().take(300).filter(|line| line.contains(|c: char| c.is_ascii_digit()));
    let lines_with = SEPARATORS.map(|separator| {
        let has = |line: &&str| line.trim().split('"').step_by(2).any(|t| t.contains(separator));
        (separator, lines.clone().filter(has).count())
    });
    let most = lines_with.iter().map(|&(_, count)| count).max().unwrap_or(0);
    lines_with.iter().find(|&&(_, count)| 2 * count > most).map_or(',', |&(separator, _)| separator)
}
