//! The figures of a placement.

use ebbtide_scheduler::Gpus;
use ebbtide_scheduler::placement::{Host, Misfit};
use itertools::izip;
use serde::Serialize;

use super::Placement;

#[derive(Debug, PartialEq, Serialize)]
pub struct PlacementSummary {
    pub nodes: usize,
    pub empty_nodes: usize,
    pub requests: usize,
    pub placed: usize,
    pub allocated_pct: Allocated,
    /// At the end.
    pub imbalance: f64,
    /// After the batch with which half of the GPU capacity had been asked for.
    pub imbalance_at_half: Option<f64>,
    pub turned_away: Vec<TurnedAway>,
}

/// `None` for a resource that no node has.
#[derive(Debug, PartialEq, Serialize)]
pub struct Allocated {
    pub gpu: Option<f64>,
    pub cpu: Option<f64>,
    pub memory: Option<f64>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct TurnedAway {
    pub request: String,
    pub priority: i32,
    /// How much of the GPU capacity had been asked for, with this request.
    pub asked_pct: Option<f64>,
    /// Whether it would not fit even on the idle cluster.
    pub never_fits: bool,
    pub reason: String,
}

impl Placement<'_> {
    pub fn summary(&self) -> PlacementSummary {
        let total = |of: fn(&Host) -> f64| self.hosts.iter().map(of).sum::<f64>();
        let turned_away = self.turned_away();
        PlacementSummary {
            nodes: self.hosts.len(),
            empty_nodes: self.hosts.iter().filter(|host| host.is_empty()).count(),
            requests: self.answers.len(),
            placed: self.answers.len() - turned_away.len(),
            allocated_pct: Allocated {
                gpu: percent(total(|h| h.booked_gpus().as_f64()), total(|h| h.gpus().as_f64())),
                cpu: percent(total(|h| h.booked_cpus().as_f64()), total(|h| h.cpus.as_f64())),
                memory: percent(
                    total(|h| h.booked_memory().0 as f64),
                    total(|h| h.memory.0 as f64),
                ),
            },
            imbalance: self.imbalance,
            imbalance_at_half: self.imbalance_at_half,
            turned_away,
        }
    }

    fn turned_away(&self) -> Vec<TurnedAway> {
        let input = self.input;
        let (capacity, mut asked) = (input.gpus(), Gpus::ZERO);
        let mut turned_away = Vec::new();
        for (name, request, answer) in izip!(&input.request_names, &input.requests, &self.answers) {
            asked += request.gpus(&self.hosts);
            turned_away.extend(answer.as_ref().err().map(|misfit| TurnedAway {
                request: name.clone(),
                priority: request.priority,
                asked_pct: percent(asked.as_f64(), capacity.as_f64()),
                never_fits: !matches!(misfit, Misfit::NoRoom { .. }),
                reason: misfit.to_string(),
            }));
        }
        turned_away
    }
}

fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| 100.0 * part / whole)
}
