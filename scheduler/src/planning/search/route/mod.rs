//! One job's best way through what the other jobs leave free.

mod cheapest;
mod grid;
mod pieces;
mod router;
mod soonest;
mod trellis;

pub use router::{Goal, Router};

use super::cost::{Cost, Duty};
use super::job::Job;
use super::problem::Problem;
use super::work::Leg;
use crate::Instant;

/// While a job carries on as it is, it is credited with this share of the time...
const LOYALTY_IN_TIME: f64 = 0.05;
/// ...and of the money, so that it takes more than a wobble in the estimates to move it.
const LOYALTY_IN_MONEY: f64 = 0.02;

/// A job's legs, and what they come to.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub legs: Vec<Leg>,
    pub finish: Option<Instant>,
    /// All but the excess over the ceiling, which depends on the other jobs.
    pub cost: Cost,
}

impl Route {
    /// Follows `legs` as far as they are of use, and prices them.
    pub fn along(problem: &Problem, job: &Job, legs: impl IntoIterator<Item = Leg>) -> Self {
        let mut route = Self::default();
        let mut cursor = job.origin;
        // Seconds by which restarts and loyalty make the finish count as later.
        let mut bias_s = 0.0;
        for leg in legs {
            let extends = route
                .legs
                .last()
                .is_some_and(|last| last.end == leg.start && last.shape == leg.shape);
            let mut starts = !extends && !job.carries_on(&leg);
            let loyal =
                job.carries_on(if extends { &route.legs[route.legs.len() - 1] } else { &leg });
            let end = job.work.run(&mut cursor, leg, |pace, time| {
                let seconds = (time.end - time.start).secs();
                let fee_s = if std::mem::take(&mut starts) { pace.fee_s } else { 0.0 };
                bias_s += fee_s - if loyal { LOYALTY_IN_TIME * seconds } else { 0.0 };
                if let Some(tariff) = &problem.tariff {
                    let credit_s = if loyal { LOYALTY_IN_MONEY * seconds } else { 0.0 };
                    route.cost.money += tariff.bill(job, pace, &time)
                        + tariff.typical * pace.watts * (fee_s - credit_s);
                }
            });
            match route.legs.last_mut() {
                Some(last) if extends => last.end = end,
                _ if end > leg.start => route.legs.push(Leg { end, ..leg }),
                _ => {}
            }
        }
        route.finish = job.work.is_done(&cursor).then_some(cursor.at);

        // Work that is left over waits for capacity that is not yet in sight.
        let left_s =
            if route.finish.is_some() { 0.0 } else { 1.0 + 2.0 * job.work.fastest_s(&cursor) };
        let end = route.finish.unwrap_or(cursor.at.max(problem.beyond));
        let overdue_s = (end - job.due).secs().max(0.0) + left_s;
        if overdue_s > 0.0 {
            route.cost += job.duty.overdue((overdue_s + bias_s).max(0.1 * overdue_s), job.weight);
        }
        if job.duty == Duty::Promise && route.finish.is_none_or(|finish| finish > job.deadline()) {
            route.cost.broken = 1.0;
        }
        if problem.tariff.is_none() {
            route.cost.delay += job.weight * ((end - problem.now).secs() + left_s + bias_s);
            if problem.restricted && job.origin.held.is_some() && !route.runs_by(job.release) {
                route.cost.halted = 1.0;
            }
        }
        route
    }

    pub fn runs_by(&self, when: Instant) -> bool {
        self.legs.first().is_some_and(|leg| leg.start <= when)
    }

    pub fn ends_by(&self, when: Instant) -> bool {
        self.finish.is_some_and(|finish| finish <= when)
    }
}
