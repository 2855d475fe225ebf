//! WattTime's historical values and forecasts, from versions 2 and 3 of its API.

use ebbtide_scheduler::Span;
use itertools::Itertools;

use super::Found;
use crate::Cause;
use crate::input::Node;
use crate::series::{Candidate, Entry, Label};
use crate::unit::UnitClues;

pub fn in_tree(root: &Node) -> Found<'_> {
    let points = latest_forecasts(root).or_else(|| root.records_with("point_time"))?;
    let first = *points.first()?;
    first.get("value")?;
    let meta = root.get("meta").unwrap_or(root);
    // Version 2 has no `meta`, and no other unit.
    let units = meta.get("units").map_or("lbs_co2_per_mwh", |units| &units.text);
    let signal = meta.get("signal_type").map_or("co2_moer", |signal| &signal.text);
    if !signal.starts_with("co2") || units == "percentile" {
        return Some(Err(Cause::OtherQuantity(format!("{signal} in {units}")[..].into()).into()));
    }
    let region = meta.get("region").or(first.get("ba")).map_or("", |region| &region.text);
    let period = meta.get("data_point_period_seconds").or(first.get("frequency"));
    let seconds = period.and_then(|period| period.text.parse::<u16>().ok()).filter(|&s| s > 0);
    let (label, unit) = (Label::new(region, signal), UnitClues::find(units));
    let candidate = Candidate::from_items(label, unit, points, |point| {
        Entry::from_record(point, "point_time", None, point.get("value"))
    });
    let step = seconds.map(|seconds| Span::from_secs(seconds.into()));
    Some(Ok(vec![candidate.amended(move |records| records.step = step)]))
}

/// Of forecasts that were made at different times, the latest one for each point.
fn latest_forecasts(root: &Node) -> Option<Vec<&Node>> {
    let runs = root.records_with("generated_at")?.into_iter();
    let latest_first = runs.sorted_by_cached_key(|run| run.text_of("generated_at")).rev();
    let forecasts = latest_first.filter_map(|run| run.get("forecast"));
    let points = forecasts.flat_map(|forecast| &forecast.children);
    let points = points.unique_by(|point| point.text_of("point_time")).collect_vec();
    points.first()?.get("point_time").map(|_| points)
}
