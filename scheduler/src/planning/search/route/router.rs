//! Chooses which kind of route a job needs, and strings an evolving job's stages together.

use super::Route;
use super::grid::{Currency, Grid};
use crate::planning::search::job::Job;
use crate::planning::search::problem::Problem;
use crate::planning::search::tariff::Tolls;
use crate::planning::search::timeline::{Reach, Timeline};
use crate::planning::search::work::{Cursor, Leg, Stage};
use crate::{Instant, Span};

/// What a route is chosen for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// The job's own cost.
    Own,
    /// Its own cost and what it costs the jobs placed after it. With a signal the tolls say how
    /// much that is; without one, each GPU second counts as this many seconds of its own time.
    Considerate(f64),
    /// The least GPU time that meets its deadline.
    Lean,
    /// The earliest finish.
    Haste,
}

#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) timeline: &'a Timeline,
    pub(super) job: &'a Job<'a>,
    pub(super) reach: Reach,
}

impl<'a> Router<'a> {
    /// `timeline` is what the other jobs leave free.
    pub fn new(problem: &'a Problem<'a>, timeline: &'a Timeline, job: usize) -> Self {
        Self { problem, timeline, job: &problem.jobs[job], reach: Reach::Ceiling }
    }

    pub fn route(&self, goal: Goal) -> Route {
        self.problem.spend(100);
        let job = self.job;
        if !job.is_open() {
            return self.along([]);
        }
        let within = self.within_reach(goal);
        if within.ends_by(job.due) || !job.duty.may_exceed_ceiling() || !self.timeline.has_ceiling()
        {
            return within;
        }
        let beyond = Self { reach: Reach::Limits, ..*self };
        let beyond = (beyond.cheapest(job.aim, Currency::Excess))
            .or_else(|| beyond.cheapest(job.due, Currency::Excess))
            .unwrap_or_else(|| beyond.soonest(0.0));
        let lateness = |route: &Route| (route.cost.broken, route.cost.late);
        if lateness(&beyond) < lateness(&within) { beyond } else { within }
    }

    fn within_reach(&self, goal: Goal) -> Route {
        let job = self.job;
        let lean = || self.cheapest(job.aim, Currency::GpuTime);
        let route = match (goal, &self.problem.tariff) {
            (Goal::Lean, _) => lean(),
            (Goal::Own, Some(tariff)) => {
                self.cheapest(job.aim, Currency::Money(tariff, Tolls::Newcomers))
            }
            (Goal::Considerate(_), Some(tariff)) => {
                self.cheapest(job.aim, Currency::Money(tariff, Tolls::All))
            }
            (Goal::Considerate(toll), None) => {
                Some(self.soonest(toll)).filter(|route| route.ends_by(job.aim)).or_else(lean)
            }
            (Goal::Own, None) | (Goal::Haste, _) => None,
        };
        route.unwrap_or_else(|| self.soonest(0.0))
    }

    fn along(&self, legs: impl IntoIterator<Item = Leg>) -> Route {
        Route::along(self.problem, self.job, legs)
    }

    fn soonest(&self, toll: f64) -> Route {
        if self.job.task.rigid {
            return self.along(self.soonest_unbroken(toll));
        }
        let route = self.stage_by_stage(|cursor| self.soonest_stage(cursor, toll));
        if route.ends_by(self.job.due) || !self.job.duty.is_deadline() {
            return route;
        }
        // Loyalty and fees may have cost it the little that it lacks.
        self.cheapest(self.job.due, Currency::GpuTime).unwrap_or(route)
    }

    /// The cheapest route found that ends by `until`.
    fn cheapest(&self, until: Instant, currency: Currency) -> Option<Route> {
        let (work, origin) = (&self.job.work, &self.job.origin);
        if until == Instant::NEVER || (until - origin.at).secs() < self.job.fastest_s - 1e-3 {
            return None;
        }
        let route = if self.job.task.rigid {
            let grid = Grid::new(self, &work.blended(origin).paces, origin, until, currency);
            self.along(grid.cheapest_unbroken(1.0, self.problem))
        } else if work.stages.len() == 1 {
            self.along(self.cheapest_stage(origin, until, currency)?)
        } else {
            return self.cheapest_evolving(until, currency);
        };
        route.ends_by(until).then_some(route)
    }

    fn cheapest_stage(
        &self,
        cursor: &Cursor,
        until: Instant,
        currency: Currency,
    ) -> Option<Vec<Leg>> {
        let paces = &self.job.work.stages[cursor.stage].paces;
        Grid::new(self, paces, cursor, until, currency).cheapest(cursor.steps, self.problem)
    }

    /// Each stage is routed by itself, so the window has to be divided between them. Two divisions
    /// are tried: as a route for the job as a whole divides it, and by the stages' least times.
    fn cheapest_evolving(&self, until: Instant, currency: Currency) -> Option<Route> {
        let (work, origin) = (&self.job.work, &self.job.origin);
        let by_speed = self.stage_ends(until, |share| origin.at + (until - origin.at) * share);
        let whole = work.blended(origin);
        let grid = Grid::new(self, &whole.paces, origin, until, currency);
        let as_whole = grid.cheapest(1.0, self.problem);
        let as_whole =
            as_whole.map(|legs| self.stage_ends(until, |share| when_done(&whole, &legs, share)));

        let routes = as_whole.into_iter().chain([by_speed]).map(|ends| {
            self.stage_by_stage(|cursor| {
                self.cheapest_stage(cursor, ends[cursor.stage], currency)
                    .unwrap_or_else(|| self.soonest_stage(cursor, 0.0))
            })
        });
        let spent = |route: &Route| match currency {
            Currency::Money(..) => route.cost.money,
            Currency::GpuTime | Currency::Excess => {
                let gpu_s = |leg: &Leg| work.need(leg.shape).gpus() * (leg.end - leg.start).secs();
                route.legs.iter().map(gpu_s).sum()
            }
        };
        routes.filter(|route| route.ends_by(until)).min_by(|a, b| spent(a).total_cmp(&spent(b)))
    }

    /// When each stage must end, given the time at which a share of the job is to be done.
    fn stage_ends(&self, until: Instant, when: impl Fn(f64) -> Instant) -> Vec<Instant> {
        let mut left_s = self.job.fastest_s;
        let ends = self.job.work.ahead(&self.job.origin).map(|(steps, stage)| {
            left_s -= steps * stage.fastest_step_s();
            when(1.0 - left_s / self.job.fastest_s).min(until - Span::from_secs_f64(left_s))
        });
        let mut ends: Vec<_> = ends.collect();
        ends.pop();
        ends.push(until);
        ends
    }

    fn stage_by_stage(&self, legs_of: impl Fn(&Cursor) -> Vec<Leg>) -> Route {
        let work = &self.job.work;
        let (mut cursor, mut legs) = (self.job.origin, Vec::new());
        while !work.is_done(&cursor) {
            let stage = cursor.stage;
            for leg in legs_of(&cursor) {
                let end = work.stage_end(&cursor, &leg).min(leg.end);
                let end = work.run(&mut cursor, Leg { end, ..leg }, |_, _| ());
                legs.push(Leg { end, ..leg });
                if cursor.stage > stage {
                    break;
                }
            }
            if cursor.stage == stage {
                break;
            }
        }
        self.along(legs)
    }
}

/// When `legs` have done `share` of a blended stage, restarts aside.
fn when_done(whole: &Stage, legs: &[Leg], share: f64) -> Instant {
    let done_in = |leg: &Leg| {
        whole.pace(leg.shape).map_or(0.0, |pace| (leg.end - leg.start).secs() / pace.step_s)
    };
    let mut left = share * legs.iter().map(done_in).sum::<f64>();
    for leg in legs {
        if left <= done_in(leg) {
            return leg.start + (leg.end - leg.start) * (left / done_in(leg));
        }
        left -= done_in(leg);
    }
    Instant::NEVER
}
