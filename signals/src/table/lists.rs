//! The lists of records in JSON or XML of no known provider, as grids.

use std::collections::HashMap;

use itertools::Itertools;

use super::ZONE_WORDS;
use super::clock::tells_time;
use super::rows::is_date;
use crate::input::{Grid, Node};
use crate::{Limit, ReadError, words};

/// Lists whose names differ only in these are parts of one series.
const DAY_WORDS: [&str; 8] =
    ["yesterday", "today", "tomorrow", "gestern", "heute", "morgen", "hoy", "manana"];
/// Fields of a list's parent that name it, besides those for a zone.
const NAME_WORDS: &str = "name title label type market series";
const UNIT_FIELDS: [&str; 3] = ["unit", "units", "currency"];

/// Records that stand side by side, and the nodes above them from the root down.
struct List<'a> {
    ancestors: Vec<&'a Node>,
    records: Vec<&'a Node>,
}

/// A field of a record: the names on the way to it, and how many fields before it have the same.
type FieldKey<'a> = (Vec<&'a str>, usize);

/// One grid for each series of records with times, named by what sets it apart from the others.
pub fn grids(root: &Node) -> Result<Vec<Grid>, ReadError> {
    let mut lists = Vec::new();
    find_lists(root, &mut Vec::new(), &mut lists);
    if lists.is_empty() {
        find_lone_records(root, &mut Vec::new(), &mut lists);
    }
    let mut series = Vec::<(Vec<String>, Vec<List>)>::new();
    let mut by_name = HashMap::new();
    for list in lists {
        let name = list.name();
        let index = *by_name.entry(name.clone()).or_insert(series.len());
        series.resize_with(series.len().max(index + 1), || (name.clone(), Vec::new()));
        series[index].1.push(list);
        Limit::Series.check(series.len())?;
    }
    let uses = series.iter().flat_map(|(name, _)| name.iter().unique()).counts();
    let mut cells = 0;
    let grid = |(name, lists): &(Vec<String>, Vec<List>)| {
        let mut grid = to_grid(lists, &mut cells)?;
        grid.name = name.iter().filter(|part| uses[part] < series.len()).join(" ");
        Ok(grid)
    };
    series.iter().map(grid).collect()
}

/// Collects the innermost lists whose records have times.
fn find_lists<'a>(node: &'a Node, ancestors: &mut Vec<&'a Node>, lists: &mut Vec<List<'a>>) {
    ancestors.push(node);
    let parents = node.children.iter().filter(|child| !child.children.is_empty());
    let counts = parents.clone().counts_by(|child| &child.name);
    let mut items = Vec::new();
    for child in parents {
        let found = lists.len();
        find_lists(child, ancestors, lists);
        if lists.len() == found && (child.name.is_empty() || counts[&child.name] > 1) {
            items.push(child);
        }
    }
    ancestors.pop();
    let by_name = items.into_iter().sorted_by_key(|item| &item.name).chunk_by(|item| &item.name);
    for (_, records) in &by_name {
        let records = records.collect_vec();
        if records.iter().any(|record| record.walk().any(is_time)) {
            lists.push(List { ancestors: [&ancestors[..], &[node]].concat(), records });
        }
    }
}

fn find_lone_records<'a>(node: &'a Node, ancestors: &mut Vec<&'a Node>, lists: &mut Vec<List<'a>>) {
    if node.children.iter().any(is_time) {
        return lists.push(List { ancestors: ancestors.clone(), records: vec![node] });
    }
    ancestors.push(node);
    node.children.iter().for_each(|child| find_lone_records(child, ancestors, lists));
    ancestors.pop();
}

fn is_time(field: &Node) -> bool {
    !field.text.is_empty() && tells_time(&field.name, &field.text)
}

impl<'a> List<'a> {
    /// The names on the way to the records, and those that their parents' fields give them.
    fn name(&self) -> Vec<String> {
        let path = self.ancestors.iter().chain(self.records.first()).map(|node| &*node.name);
        let path = path.filter(|name| !is_date(name)).map(|name| {
            let words = words::split(name);
            let others = words.iter().filter(|word| !DAY_WORDS.contains(&word.as_str()));
            if others.clone().count() < words.len() {
                others.format(" ").to_string()
            } else {
                name.into()
            }
        });
        let is_name = |field: &&Node| {
            [ZONE_WORDS, NAME_WORDS].iter().any(|names| words::has_word(&field.name, names))
        };
        let names = self.ancestors.iter().flat_map(|node| own_fields(node)).filter(is_name);
        path.chain(names.map(|field| field.text.to_string()))
            .filter(|part| !part.is_empty())
            .collect()
    }

    /// What the nearest parents say for all of the records, and these do not: the day and the unit.
    fn inherited(&self) -> Vec<(&'a str, &'a str)> {
        let lacks = |test: &dyn Fn(&Node) -> bool| !self.records.iter().any(|r| r.walk().any(test));
        let is_day = |field: &Node| is_date(&field.text) && is_time(field);
        let day = self.ancestors.iter().rev().find_map(|node| {
            let days = own_fields(node).filter(|field| is_day(field)).map(|field| &*field.text);
            let named = Some(&*node.name).filter(|name| is_date(name));
            // Two dates are a range, which says nothing of one record.
            let days = days.chain(named).unique().collect_vec();
            (!days.is_empty()).then(|| days.into_iter().exactly_one().ok())
        });
        let day = day.flatten().filter(|_| lacks(&is_day)).map(|day| ("date", day));
        let units = UNIT_FIELDS.into_iter().filter_map(|name| {
            let is_named = |field: &Node| field.name.eq_ignore_ascii_case(name);
            let mut fields = self.ancestors.iter().rev().flat_map(|node| own_fields(node));
            let field = fields.find(|field| is_named(field)).filter(|_| lacks(&is_named))?;
            Some((name, &*field.text))
        });
        day.into_iter().chain(units).collect()
    }
}

/// A parent's fields are few and come first or last. The bound keeps many lists under one parent
/// from taking quadratic time.
fn own_fields(node: &Node) -> impl Iterator<Item = &Node> {
    const MAX_FIELDS: usize = 32;
    let (first, rest) = node.children.split_at(node.children.len().min(MAX_FIELDS));
    let last = &rest[rest.len().saturating_sub(MAX_FIELDS)..];
    first.iter().chain(last).filter(|field| !field.text.is_empty())
}

/// `cells` counts those of all grids.
fn to_grid(lists: &[List], cells: &mut usize) -> Result<Grid, ReadError> {
    let mut keys = Vec::<FieldKey>::new();
    let mut columns = HashMap::<FieldKey, usize>::new();
    let mut rows = Vec::new();
    for list in lists {
        let inherited = list.inherited();
        for record in &list.records {
            let mut fields = inherited.iter().map(|&(name, text)| (vec![name], text)).collect();
            collect_fields(record, &mut Vec::new(), &mut fields);
            let mut row = Vec::<Option<&str>>::new();
            for (path, text) in fields {
                let mut key = (path, 0);
                let is_taken = |column: &usize| row.get(*column).is_some_and(Option::is_some);
                while columns.get(&key).is_some_and(is_taken) {
                    key.1 += 1;
                    *cells += 1;
                }
                let column = *columns.entry(key).or_insert_with_key(|key| {
                    keys.push(key.clone());
                    keys.len() - 1
                });
                Limit::Columns.check(keys.len())?;
                row.resize(keys.len(), None);
                row[column] = Some(text);
            }
            *cells += row.len();
            Limit::Cells.check(*cells)?;
            rows.push((record.line, row));
        }
    }
    // A field is called by its own name, unless another has that too.
    let namesakes = keys.iter().counts_by(|(path, _)| path.last());
    let name = |(path, _): &FieldKey| match namesakes[&path.last()] {
        1 => path.last().copied().unwrap_or_default().into(),
        _ => path.join(" "),
    };
    let names: Vec<String> = keys.iter().map(name).collect();
    let mut grid = Grid::default();
    grid.point_is_decimal = true;
    grid.push(rows.first().map_or(1, |row| row.0), names.iter().map(String::as_str))?;
    for (line, row) in rows {
        let row = row.into_iter().map(Option::unwrap_or_default).pad_using(keys.len(), |_| "");
        grid.push(line, row)?;
    }
    Ok(grid)
}

fn collect_fields<'a>(
    node: &'a Node,
    path: &mut Vec<&'a str>,
    fields: &mut Vec<(Vec<&'a str>, &'a str)>,
) {
    // An XML element may have both a text and attributes.
    if node.children.is_empty() || !node.text.is_empty() {
        fields.push((path.iter().copied().filter(|name| !name.is_empty()).collect(), &node.text));
    }
    for child in &node.children {
        path.push(&child.name);
        collect_fields(child, path, fields);
        path.pop();
    }
}
