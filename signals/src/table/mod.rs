//! A grid with its titles, header and footers told from its data.

pub mod bidding_zones;
mod clock;
pub mod headers;
pub mod lists;
mod numbered;
mod repeated;
mod rows;
mod times;
mod truncation;
pub mod wide;

use std::collections::HashMap;
use std::rc::Rc;

pub use clock::{Clock, When, names_edge};
use itertools::Itertools;
pub use numbered::Numbering;
use rows::{data_rows, first_data_row, is_header, is_unit_row};

use crate::input::{Grid, Row};
use crate::series::{Candidate, Label};
use crate::unit::UnitClues;
use crate::{Cause, Limit, ReadError, number, words};

/// Words in the name of a column that says where a value applies.
pub const ZONE_WORDS: &str =
    "zone area region regionid node pnode location country hub bzn geo point";

pub struct Table<'a> {
    grid: &'a Grid,
    pub titles: Vec<Row<'a>>,
    pub columns: Vec<Column<'a>>,
    rows: Vec<Row<'a>>,
}

pub struct Column<'a> {
    pub index: usize,
    pub name: &'a str,
    /// From a row of units below the names.
    pub unit: &'a str,
    /// Some of the cells that have a value, from the top and from all over.
    pub sample: Vec<&'a str>,
}

/// The rows of one zone or node, or all of them.
pub struct Group<'a> {
    grid: &'a Grid,
    rows: Rc<[Row<'a>]>,
}

impl<'a> Table<'a> {
    pub fn find(grid: &'a Grid) -> Result<Self, ReadError> {
        let all = grid.rows().collect_vec();
        let (first_data, date_column) = first_data_row(&all).ok_or(Cause::NoTable)?;
        let header_end = all[..first_data].iter().rposition(|&row| is_header(row));
        let above = &all[..header_end.map_or(0, |last| last + 1)];
        let (titles, names, units) = match *above {
            [ref titles @ .., names, units] if is_unit_row(names, units, date_column) => {
                (titles, Some(names), Some(units))
            }
            [ref titles @ .., names] => (titles, Some(names), None),
            [] => (above, None, None),
        };
        truncation::check_last_row(grid, &all[above.len()..])?;

        let is_header_again = |row: Row| above.iter().any(|head| head.cells().eq(row.cells()));
        let mut rows = data_rows(&all[above.len()..], date_column);
        rows.retain(|&row| !is_header_again(row));
        let width = names.unwrap_or(all[first_data]).width();
        let spills = |row: &&Row| (width..row.width()).any(|column| !row.cell(column).is_empty());
        if let Some(row) = rows.iter().find(spills).filter(|_| grid.separator == Some(',')) {
            return Err(Cause::ExtraCells.at(row.line));
        }
        let sampled = rows.iter().take(30).chain(rows.iter().step_by(rows.len() / 101 + 1));
        let column = |index| {
            let cells = sampled.clone().map(|row| row.cell(index));
            let sample = cells.filter(|cell| !number::is_missing(cell)).collect();
            let [name, unit] = [names, units].map(|row| row.map_or("", |row| row.cell(index)));
            Column { index, name, unit, sample }
        };
        Ok(Self { grid, titles: titles.into(), columns: (0..width).map(column).collect(), rows })
    }

    /// The column with the earliest of these space-separated, folded names.
    pub fn column(&self, names: &str) -> Option<&Column<'a>> {
        names.split(' ').find_map(|name| self.columns.iter().find(|c| words::fold(c.name) == name))
    }

    /// The columns whose names have one of these space-separated, folded parts.
    pub fn columns_with(&self, parts: &str) -> impl Iterator<Item = &Column<'a>> {
        self.columns.iter().filter(move |column| words::has_part(column.name, parts))
    }

    pub fn rows(&self) -> &[Row<'a>] {
        &self.rows
    }

    pub fn retain(&mut self, keep: impl FnMut(&Row<'a>) -> bool) {
        self.rows.retain(keep);
    }

    pub fn whole(&self) -> Group<'a> {
        Group { grid: self.grid, rows: self.rows[..].into() }
    }

    /// The rows that agree in the `keys`, regardless of case, in the order of the file.
    pub fn groups(&self, keys: &[Option<&Column>]) -> Result<Vec<Group<'a>>, ReadError> {
        self.groups_by(keys, words::fold)
    }

    /// The same, for keys whose `meaning` has several spellings.
    pub fn groups_by(
        &self,
        keys: &[Option<&Column>],
        meaning: impl Fn(&str) -> String,
    ) -> Result<Vec<Group<'a>>, ReadError> {
        let mut by_spelling = HashMap::<Vec<&str>, usize>::new();
        let mut by_name = HashMap::<Vec<String>, usize>::new();
        let mut groups = Vec::<Vec<Row>>::new();
        for &row in &self.rows {
            let spelling = keys.iter().flatten().map(|key| row.cell(key.index)).collect();
            let group = *by_spelling.entry(spelling).or_insert_with_key(|spelling| {
                let name = spelling.iter().map(|cell| meaning(cell)).collect();
                *by_name.entry(name).or_insert(groups.len())
            });
            groups.resize_with(groups.len().max(group + 1), Vec::new);
            groups[group].push(row);
            Limit::Series.check(by_spelling.len())?;
        }
        Ok(groups.into_iter().map(|rows| Group { grid: self.grid, rows: rows.into() }).collect())
    }
}

impl Column<'_> {
    /// The name together with what the row of units says.
    pub fn heading(&self) -> String {
        format!("{} {}", self.name, self.unit)
    }

    /// Whether at least half of the sample passes.
    pub fn is_mostly(&self, test: impl Fn(&str) -> bool) -> bool {
        let passed = self.sample.iter().filter(|cell| test(cell)).count();
        passed > 0 && 2 * passed >= self.sample.len()
    }
}

impl<'a> Group<'a> {
    /// The group's first value in a column, such as its zone.
    pub fn first(&self, column: Option<&Column>) -> &'a str {
        let Some(column) = column else { return "" };
        let mut cells = self.rows.iter().map(|row| row.cell(column.index));
        cells.find(|cell| !number::is_missing(cell)).unwrap_or_default()
    }

    pub fn candidate(
        &self,
        clock: &Clock,
        values: &Column,
        label: Label,
        unit: UnitClues,
    ) -> Candidate<'a> {
        self.candidate_with_units(clock, values, label, unit, None)
    }

    /// For tables in which each row states its unit or currency.
    pub fn candidate_with_units(
        &self,
        clock: &Clock,
        values: &Column,
        label: Label,
        unit: UnitClues,
        units: Option<&Column>,
    ) -> Candidate<'a> {
        let unit = unit.or(UnitClues::find(self.first(units)));
        let (grid, rows, clock) = (self.grid, Rc::clone(&self.rows), clock.clone());
        let (values, units) = (values.index, units.map(|column| column.index));
        Candidate::new(label, unit, move |options| {
            let mut records = times::read(&clock, &rows, options)?;
            for (entry, row) in records.entries.iter_mut().zip(&*rows) {
                entry.value = row.cell(values);
                entry.unit = units.map_or("", |units| row.cell(units));
            }
            records.point_may_group = !grid.point_is_decimal;
            truncation::check_last_value(grid, &rows, values, &mut records)?;
            Ok(records)
        })
    }
}
