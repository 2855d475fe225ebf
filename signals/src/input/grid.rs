//! Rows of text cells, stored compactly.

use super::tidy;
use crate::number::{self, Mark};
use crate::{Limit, ReadError};

/// The rows of a table that are not empty, with their cells trimmed.
#[derive(Default)]
pub struct Grid {
    /// The sheet's name, in a workbook.
    pub name: String,
    /// Whether `1.234` is sure to have decimals, because the file keeps the comma for itself.
    pub point_is_decimal: bool,
    /// Of a text file.
    pub separator: Option<char>,
    /// Whether the last row lacks a line end, as it does when a file is cut short.
    pub ends_abruptly: bool,
    text: String,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    /// Each row's line, and the index of its first cell.
    rows: Vec<(usize, usize)>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub line: usize,
    text: &'a str,
    start: usize,
    ends: &'a [usize],
}

impl Grid {
    /// Adds a row with its cells tidied, unless all of them are empty.
    pub(crate) fn push<'c>(
        &mut self,
        line: usize,
        cells: impl IntoIterator<Item = &'c str>,
    ) -> Result<(), ReadError> {
        let (first, length) = (self.ends.len(), self.text.len());
        for cell in cells {
            self.text.push_str(&tidy(cell));
            self.ends.push(self.text.len());
            Limit::Columns.check(self.ends.len() - first)?;
            // A workbook can name one long string in every cell.
            Limit::Bytes.check(self.text.len())?;
        }
        if self.text.len() == length {
            self.ends.truncate(first);
        } else {
            self.rows.push((line, first));
        }
        Limit::Rows.check(self.rows.len())?;
        Limit::Cells.check(self.ends.len())
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + Clone {
        self.rows.iter().enumerate().map(|(index, &(line, first))| {
            let next = self.rows.get(index + 1).map_or(self.ends.len(), |&(_, next)| next);
            let start = first.checked_sub(1).map_or(0, |before| self.ends[before]);
            Row { line, text: &self.text, start, ends: &self.ends[first..next] }
        })
    }

    /// The decimal mark that the grid's numbers show. `None` if `1.234` and `1,234` could be
    /// either a little over one or over a thousand.
    pub fn decimal_mark(&self) -> Option<char> {
        let shows = |mark| {
            let cells = self.rows().flat_map(Row::cells).filter(|cell| cell.contains(mark));
            cells.filter_map(number::parse).any(|number| number.mark == Mark::Decimal(mark))
        };
        let marks = if self.separator == Some(';') { [',', '.'] } else { ['.', ','] };
        marks.into_iter().find(|&mark| shows(mark)).or(self.point_is_decimal.then_some('.'))
    }

    /// An empty grid for this one's cells in another arrangement.
    pub(crate) fn emptied(&self) -> Self {
        let Self { point_is_decimal, separator, ends_abruptly, .. } = *self;
        let name = self.name.clone();
        Self { name, point_is_decimal, separator, ends_abruptly, ..Self::default() }
    }

    /// The number of cells and of bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.ends.len(), self.text.len())
    }
}

impl<'a> Row<'a> {
    pub fn width(self) -> usize {
        self.ends.len()
    }

    /// Empty beyond the end of the row.
    pub fn cell(self, column: usize) -> &'a str {
        let Some(&end) = self.ends.get(column) else { return "" };
        &self.text[column.checked_sub(1).map_or(self.start, |before| self.ends[before])..end]
    }

    pub fn cells(self) -> impl Iterator<Item = &'a str> + Clone {
        (0..self.width()).map(move |column| self.cell(column))
    }
}
