//! A CSV file with named columns, as people and spreadsheets save it.

use std::path::{Path, PathBuf};

use csv::{ReaderBuilder, StringRecord, Trim};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use super::error::{Expected, Fault, ScenarioError};

/// A title and notes may stand above the header, but not more lines than this.
const MAX_LINES_ABOVE_HEADER: usize = 20;

pub(crate) struct Table {
    file: PathBuf,
    decimal_comma: bool,
    columns: Vec<String>,
    /// Each with its line.
    records: Vec<(usize, StringRecord)>,
}

pub(crate) struct Row<'a> {
    table: &'a Table,
    line: usize,
    record: &'a StringRecord,
}

pub(super) fn read_text(file: &Path) -> Result<String, ScenarioError> {
    let bytes = std::fs::read(file).map_err(|error| Fault::Unreadable(error).at(file, None))?;
    let unmarked = if str::from_utf8(&bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let encoding = Encoding::for_bom(&bytes).map_or(unmarked, |(encoding, _)| encoding);
    Ok(encoding.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

impl Table {
    pub fn read(file: &Path, needed: &'static [&'static str]) -> Result<Self, ScenarioError> {
        let text = read_text(file)?;
        let lines: Vec<_> = text.split_inclusive('\n').take(MAX_LINES_ABOVE_HEADER + 1).collect();
        let missing = |columns: &[String]| {
            needed.iter().filter(|name| !columns.iter().any(|c| c == *name)).collect::<Vec<_>>()
        };
        let (above, separator, columns) = itertools::iproduct!(0..lines.len(), *b",;\t|")
            .map(|(index, separator)| (index, separator, column_names(lines[index], separator)))
            .min_by_key(|(.., columns)| missing(columns).len())
            .unwrap_or((0, b',', Vec::new()));
        if let Some(missing) = missing(&columns).first() {
            return Err(Fault::MissingColumn { missing, needed }.at(file, above + 1));
        }
        let named = columns.iter().filter(|name| !name.is_empty());
        if let Some(name) = itertools::Itertools::duplicates(named).next() {
            return Err(Fault::RepeatedColumn(name.clone()).at(file, above + 1));
        }

        let body = &text[lines[..=above].iter().map(|line| line.len()).sum::<usize>()..];
        let mut records = Vec::new();
        for record in reader(body, separator).into_records() {
            let record = record.map_err(|error| Fault::Syntax(error.to_string()).at(file, None))?;
            // The reader's position is that of any blank lines before the record.
            let (offset, line) = record.position().map_or((0, 1), |at| (at.byte(), at.line()));
            let blank =
                body.bytes().skip(offset as usize).take_while(|&byte| byte == b'\n').count();
            let line = above + 1 + line as usize + blank;
            let (found, expected) = (record.len(), columns.len());
            if record.iter().skip(expected).any(|cell| !cell.is_empty()) {
                return Err(Fault::RowLength { found, expected }.at(file, line));
            } else if record.iter().any(|cell| !cell.is_empty()) {
                records.push((line, record));
            }
        }
        // Spreadsheets turn to semicolons where the comma is the decimal mark.
        let mut cells = records.iter().flat_map(|(_, record)| record);
        let decimal_comma =
            separator == b';' && cells.any(|cell| cell.contains(',') && with_comma(cell).is_some());
        Ok(Self { file: file.into(), decimal_comma, columns, records })
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.records.iter().map(|(line, record)| Row { table: self, line: *line, record })
    }

    /// A warning for each column that is not among the `known`, since it may be one misspelt.
    pub fn ignored_columns(&self, known: &[&str]) -> impl Iterator<Item = String> {
        let ignored = self.columns.iter().filter(|c| !c.is_empty() && !known.contains(&c.as_str()));
        ignored.map(|name| format!("{}: the column `{name}` is ignored", self.file.display()))
    }
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes())
}

/// Beside decimal commas a point marks thousands, or a mistake.
fn with_comma(text: &str) -> Option<f64> {
    text.replace(',', ".").parse().ok().filter(|_| !text.contains('.'))
}

fn column_names(line: &str, separator: u8) -> Vec<String> {
    let record = reader(line, separator).into_records().flatten().next().unwrap_or_default();
    record.iter().map(|name| name.to_lowercase().replace([' ', '-'], "_")).collect()
}

impl Row<'_> {
    pub fn refuse(&self, fault: Fault) -> ScenarioError {
        fault.at(&self.table.file, self.line)
    }

    /// Empty if the table has no such column.
    pub fn text(&self, column: &str) -> &str {
        let index = self.table.columns.iter().position(|name| name == column);
        index.and_then(|index| self.record.get(index)).unwrap_or_default()
    }

    pub fn name(&self, column: &'static str) -> Result<&str, Fault> {
        let empty = || Fault::Value { name: column, value: String::new(), expected: "a name" };
        Some(self.text(column)).filter(|text| !text.is_empty()).ok_or_else(empty)
    }

    pub fn number(&self, column: &'static str, expected: Expected) -> Result<f64, Fault> {
        let text = self.text(column);
        let number = if self.table.decimal_comma { with_comma(text) } else { text.parse().ok() };
        expected.check(column, text, number)
    }

    pub fn optional(&self, column: &'static str, expected: Expected) -> Result<Option<f64>, Fault> {
        (!self.text(column).is_empty()).then(|| self.number(column, expected)).transpose()
    }
}
