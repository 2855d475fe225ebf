//! The tables of nodes and of requests.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use ebbtide_scheduler::placement::{Device, Host, Layout, Request};
use ebbtide_scheduler::{Cpus, Demand, GpuNeed, GpuType, Gpus, Mib};

use super::PlacementInput;
use crate::scenario::table::{Row, Table};
use crate::scenario::{Fault, ScenarioError};

const NODE_COLUMNS: &[&str] = &["node", "cpu_milli", "memory_mib", "gpus"];
const OPTIONAL_NODE_COLUMNS: &[&str] = &["gpu_type", "gpu_memory_mib"];
const REQUEST_COLUMNS: &[&str] = &["request", "cpu_milli", "memory_mib", "gpus"];
const OPTIONAL_REQUEST_COLUMNS: &[&str] =
    &["gpu_share_milli", "gpu_memory_mib", "gpu_types", "priority"];

/// The whole numbers that a column allows, and how to say so.
struct Allowed(RangeInclusive<i64>, &'static str);

const AMOUNT: Allowed = Allowed(0..=1_000_000_000, "a whole number from 0 to 1000000000");
const GPUS: Allowed = Allowed(0..=1024, "a whole number from 0 to 1024");
const SHARE: Allowed = Allowed(0..=1000, "a whole number of thousandths of a GPU, up to 1000");
const PRIORITY: Allowed =
    Allowed(-1_000_000_000..=1_000_000_000, "a whole number of up to 9 digits");

#[derive(Debug, thiserror::Error)]
pub enum PlacementInputError {
    #[error(transparent)]
    Table(#[from] ScenarioError),
    #[error("{}: there are no nodes; add a row for each below the header", .0.display())]
    NoNodes(PathBuf),
}

impl PlacementInput {
    pub fn read(nodes_file: &Path, requests_file: &Path) -> Result<Self, PlacementInputError> {
        let nodes = Table::read(nodes_file, NODE_COLUMNS)?;
        let requests = Table::read(requests_file, REQUEST_COLUMNS)?;
        let warnings = (nodes.ignored_columns(&[NODE_COLUMNS, OPTIONAL_NODE_COLUMNS].concat()))
            .chain(requests.ignored_columns(&[REQUEST_COLUMNS, OPTIONAL_REQUEST_COLUMNS].concat()))
            .collect();
        let (node_names, hosts) = named_rows(&nodes, "node", host)?;
        let (request_names, requests) = named_rows(&requests, "request", request)?;
        if hosts.is_empty() {
            return Err(PlacementInputError::NoNodes(nodes_file.into()));
        }
        Ok(Self { node_names, hosts, request_names, requests, warnings })
    }
}

fn named_rows<T>(
    table: &Table,
    column: &'static str,
    read: fn(&Row) -> Result<T, Fault>,
) -> Result<(Vec<String>, Vec<T>), ScenarioError> {
    let mut taken = BTreeSet::new();
    let mut named = |row: &Row| {
        let name = row.name(column)?.to_owned();
        if ["total", "totals", "sum"].contains(&name.to_lowercase().as_str()) {
            return Err(wrong(
                row,
                column,
                "another name; remove the row if it sums up the others",
            ));
        } else if !taken.insert(name.clone()) {
            return Err(wrong(row, column, "a name that no earlier row has"));
        }
        Ok((name, read(row)?))
    };
    table.rows().map(|row| named(&row).map_err(|fault| row.refuse(fault))).collect()
}

fn host(row: &Row) -> Result<Host, Fault> {
    let (cpus, memory) = cpus_and_memory(row)?;
    let gpu_type = Some(row.text("gpu_type")).filter(|name| !name.is_empty()).unwrap_or("gpu");
    let device = Device::new(gpu_type.into(), gpu_memory(row)?);
    Ok(Host::new(cpus, memory, vec![device; number(row, "gpus", GPUS)? as usize]))
}

fn request(row: &Row) -> Result<Request, Fault> {
    let (cpus, memory) = cpus_and_memory(row)?;
    let gpus = number(row, "gpus", GPUS)? as u32;
    let share = optional(row, "gpu_share_milli", SHARE)?.map(Gpus::from_milli);
    let gpu = match (gpus, share, gpu_memory(row)?) {
        (0, None | Some(Gpus::ZERO | Gpus::ONE), None) => GpuNeed::None,
        (0, ..) => return Err(wrong(row, "gpus", "1 or more if part of a GPU is asked for")),
        (_, None | Some(Gpus::ZERO), Some(memory)) => GpuNeed::Memory(memory),
        (.., Some(_)) => return Err(wrong(row, "gpu_share_milli", "empty beside gpu_memory_mib")),
        (_, None | Some(Gpus::ONE), None) => GpuNeed::Whole,
        (_, Some(Gpus::ZERO), None) => {
            return Err(wrong(row, "gpu_share_milli", "from 1 to 1000, unless gpus is 0"));
        }
        (_, Some(share), None) => GpuNeed::Share(share),
    };
    let names = row.text("gpu_types").split([';', ',', '|']).map(str::trim);
    let gpu_types = names.filter(|name| !name.is_empty()).map(GpuType::from).collect();
    Ok(Request {
        priority: optional(row, "priority", PRIORITY)?.unwrap_or(0) as i32,
        layout: Layout::OneNode { cpus, memory },
        ..Request::new(Demand { gpu, gpu_types, ..Demand::default() }, gpus.max(1))
    })
}

fn cpus_and_memory(row: &Row) -> Result<(Cpus, Mib), Fault> {
    let cpus = Cpus::from_milli(number(row, "cpu_milli", AMOUNT)?);
    Ok((cpus, Mib(number(row, "memory_mib", AMOUNT)? as u64)))
}

fn gpu_memory(row: &Row) -> Result<Option<Mib>, Fault> {
    let memory = optional(row, "gpu_memory_mib", AMOUNT)?;
    Ok(memory.filter(|&mib| mib > 0).map(|mib| Mib(mib as u64)))
}

fn number(row: &Row, column: &'static str, Allowed(range, words): Allowed) -> Result<i64, Fault> {
    let text = row.text(column);
    // Spreadsheets add zero decimals. Three of them could be thousands, so those are refused.
    let zeros = [".0", ".00", ",0", ",00"];
    let digits = zeros.iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(text);
    let with_exponent = || {
        let number: f64 = Some(text).filter(|text| text.contains(['e', 'E']))?.parse().ok()?;
        (number.fract() == 0.0).then_some(number as i64)
    };
    let number = digits.parse().ok().or_else(with_exponent).filter(|number| range.contains(number));
    number.ok_or_else(|| wrong(row, column, words))
}

fn optional(row: &Row, column: &'static str, allowed: Allowed) -> Result<Option<i64>, Fault> {
    (!row.text(column).is_empty()).then(|| number(row, column, allowed)).transpose()
}

fn wrong(row: &Row, column: &'static str, expected: &'static str) -> Fault {
    Fault::Value { name: column, value: row.text(column).into(), expected }
}
