//! The charts' lines: what was sampled, and then what is planned.

use ebbtide_proto::v1;
use ebbtide_scheduler::{Instant, Span};
use itertools::Itertools;
use serde::Serialize;

use super::history::{History, estimated_watts, measured_watts};
use crate::api::wire;
use crate::model::Sample;

/// Bounds the lines that come from a plan or a file, as a part of a day.
const GRAIN: f64 = 1.0 / 5000.0;

type Step = (Instant, Option<f64>);

/// Each value holds from its time, in seconds since the epoch, until the next. `None` is a gap.
#[derive(Debug, PartialEq, Serialize)]
pub struct Line(Vec<(f64, Option<f64>)>);

#[derive(Serialize)]
pub struct Timeline {
    price: Line,
    price_estimated: Line,
    carbon: Line,
    carbon_estimated: Line,
    capacity: Line,
    budget: Line,
    limit_gpus: Line,
    in_use: Line,
    planned: Line,
    limit_watts: Line,
    measured_watts: Line,
    estimated_watts: Line,
}

impl Timeline {
    pub fn new(history: &History, plan: &v1::Plan, day: Span) -> Self {
        let now = plan.from.map_or(Instant::NEVER, wire::instant);
        let grain = day * GRAIN;
        let joined = |value: fn(&Sample) -> Option<f64>, ahead: &[v1::Interval]| {
            let samples = history.samples();
            let epoch = samples.last().map(|it| it.epoch);
            let samples = &samples[..samples.partition_point(|sample| sample.at < now)];
            // Between two managers, nothing is known.
            let past = samples.chunk_by(|a, b| a.epoch == b.epoch).flat_map(|run| {
                let last = &run[run.len() - 1];
                let end = if Some(last.epoch) == epoch { now } else { last.at };
                run.iter().map(move |sample| (sample.at, value(sample))).chain([(end, None)])
            });
            Line::new(past.chain(coarse(steps(ahead), grain)))
        };
        let signal = |intervals: &[v1::Interval], estimated: bool| {
            let chosen = intervals.iter().filter(|it| it.estimated == estimated);
            Line::new(coarse(steps(chosen), grain))
        };
        Self {
            price: signal(&plan.price, false),
            price_estimated: signal(&plan.price, true),
            carbon: signal(&plan.carbon, false),
            carbon_estimated: signal(&plan.carbon, true),
            capacity: joined(|sample| Some(sample.gpus), &plan.capacity_gpus),
            budget: joined(|sample| Some(sample.budget_gpus), &plan.budget_gpus),
            limit_gpus: joined(|sample| sample.limit_gpus, &plan.limit_gpus),
            in_use: joined(|sample| Some(sample.gpus_in_use), &[]),
            planned: Line::new(coarse(total_gpus(&plan.stretches), grain)),
            limit_watts: joined(|sample| sample.limit_watts, &plan.limit_watts),
            measured_watts: joined(measured_watts, &[]),
            estimated_watts: joined(estimated_watts, &[]),
        }
    }
}

impl Line {
    fn new(steps: impl Iterator<Item = Step>) -> Self {
        let changes = coarse(steps, Span::ZERO).dedup_by(|a, b| a.1 == b.1);
        Self(changes.map(|(at, value)| (seconds(at), value)).collect())
    }
}

/// Of the steps within one `grain`, the last stands for all.
fn coarse(steps: impl Iterator<Item = Step>, grain: Span) -> impl Iterator<Item = Step> {
    steps.coalesce(move |earlier, later| match later.0 - earlier.0 <= grain {
        true => Ok((earlier.0, later.1)),
        false => Err((earlier, later)),
    })
}

pub fn seconds(instant: Instant) -> f64 {
    (instant - Instant::EPOCH).secs()
}

fn steps<'a>(intervals: impl IntoIterator<Item = &'a v1::Interval>) -> impl Iterator<Item = Step> {
    let ends = intervals.into_iter().flat_map(|it| [(it.start, Some(it.value)), (it.end, None)]);
    ends.filter_map(|(at, value)| Some((wire::instant(at?), value)))
}

fn total_gpus(stretches: &[v1::Stretch]) -> impl Iterator<Item = Step> {
    let changes = stretches.iter().flat_map(|it| [(it.start, it.gpus), (it.end, -it.gpus)]);
    let changes = changes.filter_map(|(at, change)| Some((wire::instant(at?), change)));
    changes.sorted_by_key(|&(at, _)| at).scan(0.0, |total, (at, change)| {
        *total += change;
        Some((at, Some((*total * 100.0).round().abs() / 100.0)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_intervals_join_and_the_time_between_others_stays_a_gap() {
        let at = Instant::from_secs;
        let intervals = [(0, 10, 5.0), (10, 20, 5.0), (20, 30, 0.0), (40, 50, 7.0)]
            .map(|(start, end, value)| wire::interval(at(start), at(end), value));
        let expected =
            [(0.0, Some(5.0)), (20.0, Some(0.0)), (30.0, None), (40.0, Some(7.0)), (50.0, None)];
        assert_eq!(Line::new(steps(&intervals)), Line(expected.into()));
    }
}
