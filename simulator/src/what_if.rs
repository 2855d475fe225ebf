//! What a site would have gained over what its `sacct` history shows.

use std::fmt;

use ebbtide_report::{Report, Saving};
use ebbtide_scheduler::Instant;
use itertools::Itertools;
use serde::Serialize;

use crate::{JobOutcome, Outcome, Scenario};

/// The jobs' watts and their slack are assumed, so a smaller share of the bill proves nothing.
const LITTLE: f64 = 0.05;

impl Scenario {
    /// The jobs at their real times, on as few nodes as held them. `None` without a history.
    pub fn as_it_happened(&self) -> Option<Outcome> {
        let runs = self.jobs.iter().zip(self.history.as_ref()?);
        let jobs = runs.map(|(job, run)| JobOutcome::replayed(job, vec![run.clone()]));
        Some(Outcome::packed(self, jobs.collect()))
    }
}

#[derive(Debug, Serialize)]
pub struct WhatIf {
    pub saving: Saving,
    /// Of the history's cost: of whole nodes, or without hosts of all GPUs, idle ones too.
    pub saved_share: Option<f64>,
    pub mean_delay_s: Option<f64>,
    pub little_to_gain: bool,
    /// The share of all GPU time that the history's jobs took, from the first submission to the last end.
    pub occupancy: f64,
    /// The first and the ninth decile of the price from then until both runs had ended, with the fees.
    pub price_deciles: [f64; 2],
    #[serde(skip)]
    verdict: String,
    #[serde(skip)]
    has_hosts: bool,
    #[serde(skip)]
    has_deadlines: bool,
}

impl WhatIf {
    /// `report` compares a run with the history. `None` unless prices cover both.
    pub fn of(scenario: &Scenario, report: &Report) -> Option<Self> {
        let (history, comparison) =
            (scenario.history.as_ref()?, report.first_come_first_served.as_ref()?);
        let (saving, saved_share) = (comparison.saving?, comparison.saved_share());
        let from = scenario.jobs.iter().map(|job| job.submit).min()?;
        let until = history.iter().map(|run| run.end).fold(from, Instant::max);
        let used: f64 = history
            .iter()
            .map(|run| (run.end - run.start).hours() * f64::from(run.allotment.size))
            .sum();
        let gpus: u32 = scenario.capacity().values().sum();

        let ends = report.jobs.iter().filter_map(|job| job.ended_at).map(Instant::from);
        let prices = scenario.signals.price.as_ref()?.within(from, ends.fold(until, Instant::max));
        let prices = prices.sorted_by(|a, b| a.value.total_cmp(&b.value)).collect_vec();
        let known: f64 = prices.iter().map(|it| (it.end - it.start).hours()).sum();
        let quantile = |share: f64| {
            let mut below = 0.0;
            let reached = prices.iter().find(|it| {
                below += (it.end - it.start).hours();
                below >= known * share
            });
            Some(reached?.value + scenario.signals.fees.unwrap_or(0.0))
        };
        Some(Self {
            saving,
            saved_share,
            mean_delay_s: comparison.mean_delay_s,
            little_to_gain: saved_share.map_or(saving.total <= 0.0, |share| share < LITTLE),
            occupancy: used / (f64::from(gpus) * (until - from).hours()),
            price_deciles: [quantile(0.1)?, quantile(0.9)?],
            verdict: report.verdict()?,
            has_hosts: scenario.has_hosts(),
            has_deadlines: scenario.jobs.iter().any(|job| job.deadline.is_some()),
        })
    }
}

impl fmt::Display for WhatIf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.verdict)?;
        let was_hurried = !self.has_deadlines && self.mean_delay_s.is_some_and(|delay| delay < 0.0);
        if self.little_to_gain && was_hurried {
            writeln!(
                f,
                "Without deadlines, `max_slowdown` had the jobs finish sooner than they really did. \
                 Set `deadline_factor` under [history] to let them wait as long."
            )?;
        } else if self.little_to_gain {
            writeln!(
                f,
                "This site has little to gain: under {:.0}% of that bill.",
                LITTLE * 100.0
            )?;
        }
        let cost = self.price_deciles.iter().map(|it| format!("{it:.0}")).dedup().join(" to ");
        writeln!(
            f,
            "Saving takes free GPUs and prices that differ. These GPUs were busy {:.0}% of the time, and \
             for 80% of it a MWh cost {cost}.",
            self.occupancy * 100.0
        )?;
        f.write_str(if self.has_hosts {
            "The history is charged for as few nodes as held its jobs, as if the site powered off the rest."
        } else {
            "That bill is of GPUs that never sleep. Give [[nodes]] `host_w` to count whole nodes."
        })
    }
}
