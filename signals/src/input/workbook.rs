//! The sheets of an `.xlsx` file, with each cell spelled as text.

use std::borrow::Cow;
use std::io::Cursor;

use calamine::{DataRef, ExcelDateTime, Reader, Xlsx, XlsxError};

use super::{Grid, malformed};
use crate::{Limit, ReadError};

pub fn parse(bytes: &[u8]) -> Result<Vec<Grid>, ReadError> {
    let invalid = |error: XlsxError| malformed("xlsx", error);
    let mut workbook = Xlsx::new(Cursor::new(bytes)).map_err(invalid)?;
    let mut grids = Vec::new();
    let (mut cells_read, mut bytes_read) = (0, 0);
    let names = workbook.sheet_names();
    Limit::Sheets.check(names.len())?;
    for name in names {
        // Cell by cell, because calamine's ranges allocate every cell between two far corners.
        let mut cells = match workbook.worksheet_cells_reader(&name) {
            Err(XlsxError::NotAWorksheet(_)) => continue,
            cells => cells.map_err(invalid)?,
        };
        let mut grid = Grid::default();
        (grid.name, grid.point_is_decimal) = (name, true);
        let (mut line, mut row) = (0, Vec::<Cow<str>>::new());
        while let Some(cell) = cells.next_cell().map_err(invalid)? {
            let text = spell(cell.get_value());
            if text.trim().is_empty() {
                continue;
            }
            let (row_index, column) = cell.get_position();
            let (cell_line, column) = (row_index as usize + 1, column as usize);
            if cell_line != line {
                grid.push(line, row.iter().map(AsRef::as_ref))?;
                row.clear();
                line = cell_line;
            }
            Limit::Columns.check(column + 1)?;
            row.resize(row.len().max(column + 1), "".into());
            row[column] = text;
        }
        grid.push(line, row.iter().map(AsRef::as_ref))?;
        (cells_read, bytes_read) = (cells_read + grid.size().0, bytes_read + grid.size().1);
        Limit::Cells.check(cells_read)?;
        Limit::Bytes.check(bytes_read)?;
        grids.push(grid);
    }
    Ok(grids)
}

fn spell<'a>(value: &DataRef<'a>) -> Cow<'a, str> {
    match value {
        DataRef::Empty => "".into(),
        DataRef::SharedString(text) => (*text).into(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text.clone().into()
        }
        DataRef::Int(number) => number.to_string().into(),
        DataRef::Float(number) => number.to_string().into(),
        DataRef::Bool(truth) => truth.to_string().into(),
        DataRef::Error(error) => error.to_string().into(),
        DataRef::DateTime(time) => spell_time(time).into(),
    }
}

fn spell_time(time: &ExcelDateTime) -> String {
    let days = time.as_f64();
    let seconds = (days * 86_400.0).round();
    if (0.0..=1.0).contains(&days) {
        let seconds = seconds as u32;
        return format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    } else if !(1.0..1e6).contains(&days) {
        return days.to_string();
    }
    // Only calamine knows whether the workbook counts from 1900 or from 1904.
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    // Times that were filled down a column drift, and 23:59:59.997 means the next midnight.
    let [hour, minute, second] = [hour, minute, second].map(i64::from);
    let seconds = (hour * 60 + minute) * 60 + second + i64::from(milli >= 500);
    jiff::civil::Date::new(year as i16, month as i8, day as i8)
        .map(jiff::civil::DateTime::from)
        .and_then(|midnight| midnight.checked_add(jiff::SignedDuration::from_secs(seconds)))
        .map_or_else(|_| days.to_string(), |time| time.to_string())
}
