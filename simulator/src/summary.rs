//! The figures by which policies are compared.

use ebbtide_scheduler::{Signal, Span};
use serde::Serialize;

use crate::{DrawInterval, Outcome, Scenario};

/// Energy, cost and carbon are those above the idle draw, which no schedule changes. Each is
/// `None` if a profile has no watts or a signal does not cover the whole run.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub jobs: usize,
    pub declined: usize,
    /// Accepted, but never given what they needed to end.
    pub unfinished: usize,
    pub promised: usize,
    pub promises_broken: usize,
    pub deadlines_met: usize,
    /// Accepted, and not finished by their deadlines.
    pub late: usize,
    pub tardiness_s: f64,
    /// From submission to finish, over the finished jobs.
    pub mean_completion_s: f64,
    pub starts_per_job: f64,
    pub gpu_hours: f64,
    pub kwh: Option<f64>,
    /// In the price's currency.
    pub cost: Option<f64>,
    pub kg_co2: Option<f64>,
    /// The cost plus the scenario's price on the carbon.
    pub cost_with_carbon: Option<f64>,
}

impl Summary {
    pub fn of(scenario: &Scenario, outcome: &Outcome) -> Self {
        let mut summary = Self { jobs: scenario.jobs.len(), ..Self::default() };
        for (job, outcome) in scenario.jobs.iter().zip(&outcome.jobs) {
            let overrun = outcome.finish.zip(job.deadline).map(|(finish, due)| finish - due);
            let met = overrun.is_some_and(|overrun| overrun <= Span::ZERO);
            summary.declined += usize::from(outcome.declined);
            summary.unfinished += usize::from(!outcome.declined && outcome.finish.is_none());
            summary.promised += usize::from(outcome.promised);
            summary.promises_broken += usize::from(outcome.promised && !met);
            summary.deadlines_met += usize::from(met);
            summary.late += usize::from(job.deadline.is_some() && !outcome.declined && !met);
            summary.tardiness_s += overrun.map_or(0.0, |overrun| overrun.secs().max(0.0));
            summary.mean_completion_s += outcome.finish.map_or(0.0, |at| (at - job.submit).secs());
            summary.starts_per_job += outcome.segments.len() as f64;
            for segment in &outcome.segments {
                summary.gpu_hours +=
                    (segment.end - segment.start).hours() * f64::from(segment.allotment.size);
            }
        }
        let accepted = summary.jobs - summary.declined;
        summary.starts_per_job /= accepted.max(1) as f64;
        summary.mean_completion_s /= (accepted - summary.unfinished).max(1) as f64;

        let draws = || outcome.jobs.iter().flat_map(|job| &job.draws);
        let weighted = |signal: &Signal| -> Option<f64> {
            draws()
                .map(|draw| {
                    Some(kilowatts(scenario, draw)? * signal.integral(draw.start, draw.end)? / 1e3)
                })
                .sum()
        };
        let signals = &scenario.signals;
        summary.kwh =
            draws().map(|d| Some(kilowatts(scenario, d)? * (d.end - d.start).hours())).sum();
        summary.cost = signals.price.as_ref().and_then(weighted);
        summary.kg_co2 = signals.carbon.as_ref().and_then(weighted);
        let carbon_cost = summary.kg_co2.map(|kg| kg / 1e3 * signals.carbon_price);
        summary.cost_with_carbon = match (&signals.price, &signals.carbon) {
            (Some(_), Some(_)) => summary.cost.zip(carbon_cost).map(|(cost, carbon)| cost + carbon),
            _ => summary.cost.or(carbon_cost),
        };
        summary
    }
}

fn kilowatts(scenario: &Scenario, draw: &DrawInterval) -> Option<f64> {
    let idle = scenario.idle(&draw.allotment.gpu_type) * f64::from(draw.allotment.size);
    Some((draw.watts? - idle).0 / 1e3)
}
