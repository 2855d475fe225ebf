//! RTE's éCO2mix: carbon intensity in its `.xls` downloads, which are text, and in the CSV and
//! JSON of the ODRE portal; day-ahead prices in its XML.

use itertools::Itertools;
use jiff::SignedDuration;

use super::{Found, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label, Records};
use crate::table::{Clock, Table};
use crate::time::{LocalDay, Moment, zones};
use crate::unit::UnitClues;
use crate::{Cause, DateOrder, ReadError};

const ZONE: &str = "Europe/Paris";

pub fn in_table<'a>(table: &mut Table<'a>, clock: Clock) -> Found<'a> {
    let carbon = table.columns_with("tauxdeco2 tauxco2").next()?;
    let area = Some(table.column("perimetre")?);
    let clock = Clock { order: Some(DateOrder::DayFirst), ..clock.or_in(ZONE) };
    let rows = table.whole();
    let label = Label::new(rows.first(area), "").zone_alias("FR").alias(carbon.name);
    let unit = UnitClues::find(&carbon.heading()).or(UnitClues::GRAMS_PER_KWH);
    Some(Ok(vec![rows.candidate(&clock, carbon, label, unit)]))
}

pub fn in_tree(root: &Node) -> Found<'_> {
    let list = root.get("liste").filter(|list| list.get("date_debut").is_some())?;
    let days = list.children.iter().filter(|node| &*node.name == "donneesMarche");
    let curves = days.flat_map(|day| {
        let date = day.get("date").unwrap_or(day);
        day.named("type").map(move |curve| (curve.text_of("perimetre"), (date, curve)))
    });
    let candidates = grouped(curves).map(|(zone, curves)| {
        Candidate::new(Label::new(zone, ""), UnitClues::find("EUR/MWh"), move |_| {
            let entries = curves.into_iter().map(|(date, curve)| entries(date, curve));
            let entries = entries.flatten_ok().try_collect()?;
            Ok(Records { entries, zone: Some(zones::named(ZONE)), ..Records::default() })
        })
    });
    Some(Ok(candidates.collect()))
}

/// A day's values are numbered from 0. If they fill the day they count elapsed time, and if there
/// are as many as on any other day although the clocks change, they follow the clock.
fn entries<'a>(date: &Node, curve: &'a Node) -> Result<Vec<Entry<'a>>, ReadError> {
    let midnight = Moment::parse(&date.text).map_err(|cause| cause.at(date.line))?.wall;
    let day = LocalDay::new(midnight.date(), &zones::named(ZONE));
    let values = curve.named("valeur").collect_vec();
    let count = u16::try_from(values.len()).unwrap_or(u16::MAX);
    let period = |index: u16| match day.resolution(count) {
        Some(resolution) => {
            day.period(index, resolution).map(|(from, to)| (from.into(), to.into()))
        }
        None if matches!(count, 24 | 48 | 96) && index < count => {
            let at = |index: u16| {
                let minutes = i64::from(index) * 1440 / i64::from(count);
                let wall = midnight.saturating_add(SignedDuration::from_mins(minutes));
                Moment { wall, offset: None }
            };
            Some((at(index), at(index + 1)))
        }
        None => None,
    };
    let entry = |value: &'a Node| {
        let period = value.text_of("periode").parse().ok().and_then(period);
        let (start, end) = period.ok_or(Cause::IncompleteDay(midnight.date()).at(value.line))?;
        Ok(Entry { line: value.line, start, end: Some(end), value: &value.text, unit: "" })
    };
    values.into_iter().map(entry).collect()
}
