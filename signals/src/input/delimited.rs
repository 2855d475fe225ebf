//! Text with commas, semicolons, tabs or bars between its cells.

use std::borrow::Cow;

use super::{Grid, Lines, malformed};
use crate::time::{self, Dash};
use crate::{Cause, Limit, ReadError, number};

/// Of two that fit equally well, the later one is taken.
const SEPARATORS: [char; 4] = ['|', ',', ';', '\t'];
/// Slurm's separator. Slurm quotes nothing, so a quote at the start of a job's name is a letter.
const BAR: char = '|';
const SAMPLE_BYTES: usize = 1 << 16;
const SAMPLE_ROWS: usize = 300;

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
    grid.separator = Some(separator);
    grid.ends_abruptly = !text.trim_end_matches(' ').ends_with('\n');
    let mut lines = Lines::new(&text);
    let mut record = csv::StringRecord::new();
    let mut last = "";
    while reader.read_record(&mut record).map_err(|error| malformed("CSV", error))? {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        last = text.get(start..).unwrap_or_default().trim_start_matches('\n');
        grid.push(lines.at(text.len() - last.len()), cells(&record, separator))?;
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
        .quoting(separator != BAR)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

fn cells(record: &csv::StringRecord, separator: char) -> impl Iterator<Item = &str> {
    record.iter().map(move |cell| {
        let quoted = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        quoted.filter(|_| separator == BAR).unwrap_or(cell)
    })
}

/// The separator that puts the most text into cells that are whole numbers or times. Counting the
/// characters would not do: a remark may hold a semicolon, and every number a comma.
fn separator(text: &str) -> char {
    let sample = &text[..text.floor_char_boundary(SAMPLE_BYTES)];
    let is_value =
        |cell: &&str| number::parse(cell).is_some() || time::parse(cell, Dash::Offset).is_some();
    let score = |&separator: &char| {
        let records = csv_reader(sample, separator).into_records().flatten().take(SAMPLE_ROWS);
        records.filter(|record| record.len() > 1).fold((0, 0), |(in_values, rows), record| {
            let values = cells(&record, separator).map(str::trim).filter(is_value);
            (in_values + values.map(str::len).sum::<usize>(), rows + 1)
        })
    };
    SEPARATORS.into_iter().max_by_key(score).unwrap_or(',')
}
