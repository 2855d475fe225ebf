//! Results on stdout, diagnostics on stderr.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::Context;
use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, presets};
pub use ebbtide_proto::plain;
use serde::{Serialize, Serializer};

/// A column this narrow holds numbers or single words.
const NEVER_WRAPPED: u16 = 10;

/// Prints `text` as it is, and a line break. A reader that has left, such as `head`, is no error.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Prints a diagnostic, which may have several lines and hold users' text.
pub fn note(text: impl Display) {
    for line in text.to_string().lines() {
        // There is nowhere left to complain about a closed stderr.
        let _ = writeln!(io::stderr(), "{}", plain(line));
    }
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// As one word to a shell.
pub fn quoted(word: &str) -> String {
    let bare = |it: char| it.is_alphanumeric() || "-_=+./:,@%".contains(it);
    if !word.is_empty() && word.chars().all(bare) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// `1 job`, `2 jobs`.
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

impl From<ebbtide_report::Table> for Table {
    fn from(cells: ebbtide_report::Table) -> Self {
        let mut table = Self::new(&cells.header);
        cells.rows.iter().for_each(|row| table.row(row));
        table.numeric(cells.text_columns..cells.header.len())
    }
}

/// The wire has no absent text, only empty text.
pub fn given(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// A count that may have a fraction. A whole one is an integer in JSON.
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let whole = self.0 as i64;
        if whole as f64 == self.0 {
            whole.serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

/// The width of the terminal, if stdout is one.
pub fn terminal_width() -> Option<u16> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0)
}

/// Columns that wrap to fit a terminal. In a pipe, each row is one line.
pub struct Table(comfy_table::Table);

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = comfy_table::Table::new();
        table.set_header(cells(header));
        Self(table)
    }

    /// Aligns these columns, counted from 0, to the right.
    pub fn numeric(mut self, columns: impl IntoIterator<Item = usize>) -> Self {
        for index in columns {
            if let Some(column) = self.0.column_mut(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        self
    }

    /// Each cell goes through [`plain`].
    pub fn row(&mut self, row: impl IntoIterator<Item = impl Display>) {
        self.0.add_row(cells(row));
    }
}

fn lay_out(mut table: comfy_table::Table, width: Option<u16>) -> String {
    let widths = table.column_max_content_widths();
    for (column, width) in table.load_style(presets::NOTHING).column_iter_mut().zip(widths) {
        column.set_padding((0, 2));
        if width <= NEVER_WRAPPED {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    if let Some(width) = width {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    table.trim_fmt()
}

fn cells(row: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    row.into_iter().map(|cell| plain(&cell.to_string())).collect()
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&lay_out(self.0.clone(), terminal_width()))
    }
}

/// Labelled values, one below the other. Those with nothing to say are left out.
#[derive(Default)]
pub struct Facts(comfy_table::Table);

impl Facts {
    pub fn add(&mut self, label: &str, value: impl Display) {
        let value = value.to_string();
        if !value.is_empty() {
            self.0.add_row(cells([label, &value]));
        }
    }

    pub fn add_some(&mut self, label: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.add(label, value);
        }
    }
}

impl Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&lay_out(self.0.clone(), terminal_width()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_steer_the_terminal() {
        let mut table = Table::new(["NAME"]);
        table.row(["größe\x1b[2J\n\u{9b}\u{202e}"]);
        assert!(table.to_string().ends_with(r"größe\u{1b}[2J\n\u{9b}\u{202e}"));
    }

    #[test]
    fn a_table_fits_by_wrapping_its_long_cells_and_no_short_one() {
        let mut table = Table::new(["STATE", "WHY"]);
        table.row(["succeeded", "all of its steps are done"]);
        let text = lay_out(table.0, Some(24));
        assert!(text.contains("succeeded") && text.lines().all(|line| line.len() <= 24), "{text}");
    }
}
