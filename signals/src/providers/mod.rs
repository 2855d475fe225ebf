//! One file for each provider: how to recognise its layouts, and where their series are.
//!
//! To add one, write a function that returns `None` for files that are not its own, and list it.

mod awattar;
mod caiso;
mod electricity_maps;
mod energy_charts;
mod entsoe_csv;
mod entsoe_xml;
mod nord_pool;
mod nyiso;
mod octopus;
mod omie;
mod pjm;
mod plain;
mod rte;
mod smard;
mod uk_carbon;
mod watttime;

use crate::input::{Grid, Node};
use crate::series::{Candidate, Offer};
use crate::table::{Clock, Table, wide};
use crate::{Cause, Limit, ReadError};

/// `None` if the file is another provider's.
type Found<'a> = Option<Result<Vec<Candidate<'a>>, ReadError>>;
type InTree = for<'a> fn(&'a Node) -> Found<'a>;
type InTable = for<'a> fn(&mut Table<'a>, Clock) -> Found<'a>;

const TREES: [(&str, InTree); 11] = [
    ("ENTSO-E", entsoe_xml::in_tree),
    ("aWATTar", awattar::in_tree),
    ("CAISO", caiso::in_tree),
    ("Electricity Maps", electricity_maps::in_tree),
    ("Energy-Charts", energy_charts::in_tree),
    ("Nord Pool", nord_pool::in_tree),
    ("Octopus Energy", octopus::in_tree),
    ("RTE", rte::in_tree),
    ("SMARD", smard::in_tree),
    ("UK Carbon Intensity", uk_carbon::in_tree),
    ("WattTime", watttime::in_tree),
];

const TABLES: [(&str, InTable); 11] = [
    ("CAISO", caiso::in_table),
    ("Electricity Maps", electricity_maps::in_table),
    ("Energy-Charts", energy_charts::in_table),
    ("ENTSO-E", entsoe_csv::in_table),
    ("Nord Pool", nord_pool::in_table),
    ("NYISO", nyiso::in_table),
    ("OMIE", omie::in_table),
    ("PJM", pjm::in_table),
    ("RTE", rte::in_table),
    ("SMARD", smard::in_table),
    ("UK Carbon Intensity", uk_carbon::in_table),
];

/// `None` if no provider knows the tree, which may still hold a table.
pub fn in_tree(root: &Node) -> Result<Option<Offer<'_>>, ReadError> {
    let found = TREES.iter().find_map(|(provider, find)| Some(offer(provider, find(root)?)));
    match found {
        None => complaint(root).map_or(Ok(None), |cause| Err(cause.into())),
        found => found.transpose(),
    }
}

/// What a service says instead of sending data.
fn complaint(root: &Node) -> Option<Cause> {
    const FIELDS: [&str; 6] = ["message", "err_desc", "detail", "error", "text", "msg"];
    const LONGEST_COMPLAINT: usize = 40;
    let is_short = root.walk().nth(LONGEST_COMPLAINT).is_none();
    let mut texts = FIELDS.iter().take_while(|_| is_short).flat_map(|field| root.named(field));
    let text = texts.find(|node| node.text.contains(' '))?;
    Some(Cause::ProviderSays(text.text[..].into()))
}

/// The grid with a row for each time, unless its provider reads it as it is.
pub fn arranged(grid: Grid) -> Result<Grid, ReadError> {
    if omie::in_grid(&grid).is_some() { Ok(grid) } else { wide::unpivot(grid) }
}

/// Where several sheets or lists hold series, the name of each is a part of theirs.
pub fn in_grids(grids: &[Grid]) -> Result<Offer<'_>, ReadError> {
    let mut offers = Vec::new();
    let mut lack = Cause::NoTable;
    let mut series = 0;
    for grid in grids {
        match in_grid(grid) {
            Ok(offer) => {
                series += offer.candidates.len();
                offers.push((grid, offer));
            }
            Err(ReadError { cause: Cause::NoTable, .. }) => {}
            Err(ReadError { cause: cause @ Cause::NoValueColumn, .. }) => lack = cause,
            Err(error) => return Err(error),
        }
        Limit::Series.check(series)?;
    }
    if offers.len() > 1 {
        for (grid, offer) in &mut offers {
            for Candidate { label, .. } in &mut offer.candidates {
                label.zone = format!("{} {}", grid.name, label.zone).trim().into();
            }
        }
    }
    let provider = offers.first().ok_or(lack)?.1.provider;
    Ok(Offer { provider, candidates: offers.into_iter().flat_map(|(_, o)| o.candidates).collect() })
}

fn in_grid(grid: &Grid) -> Result<Offer<'_>, ReadError> {
    if let Some(found) = omie::in_grid(grid) {
        return offer("OMIE", found);
    }
    let mut table = Table::find(grid)?;
    let clock = Clock::find(&table)?;
    let providers_clock = Clock { is_providers: true, ..clock.clone() };
    let mut providers = TABLES.iter();
    providers
        .find_map(|(provider, find)| {
            Some(offer(provider, find(&mut table, providers_clock.clone())?))
        })
        .unwrap_or_else(|| offer("plain table", plain::candidates(&table, &clock)))
}

fn offer<'a>(
    provider: &'static str,
    candidates: Result<Vec<Candidate<'a>>, ReadError>,
) -> Result<Offer<'a>, ReadError> {
    let candidates = candidates?;
    Limit::Series.check(candidates.len())?;
    Ok(Offer { provider, candidates })
}

/// Sorts items by a key, such as their zone, and keeps the file's order within each.
fn grouped<K: Ord, T>(
    items: impl IntoIterator<Item = (K, T)>,
) -> impl Iterator<Item = (K, Vec<T>)> {
    let mut groups = std::collections::BTreeMap::<K, Vec<T>>::new();
    for (key, item) in items {
        groups.entry(key).or_default().push(item);
    }
    groups.into_iter()
}
