//! A plan in the making: a route for each job, and what those leave free.

use std::ops::Range;

use super::cost::Cost;
use super::job::Job;
use super::problem::Problem;
use super::route::{Goal, Route, Router};
use super::timeline::{Need, Reach, Timeline};
use crate::Instant;
use crate::planning::{Plan, Segment};

#[derive(Clone)]
pub struct Draft<'a> {
    pub problem: &'a Problem<'a>,
    pub timeline: Timeline,
    routes: Vec<Route>,
}

impl<'a> Draft<'a> {
    /// A draft in which only the running rigid jobs hold anything.
    pub fn empty(problem: &'a Problem<'a>) -> Self {
        let routes = problem.jobs.iter().map(|job| Route::along(problem, job, []));
        Self::of(problem, routes.collect())
    }

    /// Books one route for each job, whether they fit or not.
    pub fn of(problem: &'a Problem<'a>, routes: Vec<Route>) -> Self {
        let mut timeline = problem.room.clone();
        timeline.book_all(
            problem.jobs.iter().zip(&routes).flat_map(|(job, route)| bookings(job, route)),
        );
        problem.spend(40 * routes.len());
        Self { problem, timeline, routes }
    }

    /// A copy in which `jobs` have nothing booked.
    pub fn without(&self, jobs: &[usize]) -> Self {
        let mut routes = self.routes.clone();
        for &job in jobs {
            routes[job] = Route::along(self.problem, &self.problem.jobs[job], []);
        }
        Self::of(self.problem, routes)
    }

    pub fn route(&self, job: usize) -> &Route {
        &self.routes[job]
    }

    pub fn cost(&self) -> Cost {
        self.cost_of(0..self.routes.len())
    }

    /// The cost of some jobs, and all the excess over the ceiling.
    pub fn cost_of(&self, jobs: impl IntoIterator<Item = usize>) -> Cost {
        let costs = jobs.into_iter().map(|job| self.routes[job].cost);
        Cost { excess: self.timeline.excess(), ..costs.sum() }
    }

    /// Frees what `job` has booked, and returns the route that it had.
    pub fn take(&mut self, job: usize) -> Route {
        let terms = &self.problem.jobs[job];
        let route = std::mem::replace(&mut self.routes[job], Route::along(self.problem, terms, []));
        for (time, need) in bookings(terms, &route) {
            self.timeline.release(&time, need);
        }
        self.spend_on(&route);
        route
    }

    /// Books `route` for a job that has nothing booked.
    pub fn put(&mut self, job: usize, route: Route) {
        for (time, need) in bookings(&self.problem.jobs[job], &route) {
            self.timeline.book(&time, need);
        }
        self.spend_on(&route);
        self.routes[job] = route;
    }

    fn spend_on(&self, route: &Route) {
        self.problem.spend(route.legs.len() * (20 + self.timeline.segment_count() / 8));
    }

    /// Routes a job that has nothing booked through what is free.
    pub fn place(&mut self, job: usize, goal: Goal) {
        self.put(job, Router::new(self.problem, &self.timeline, job).route(goal));
    }

    /// Whether `route` could be booked for a job that has nothing booked.
    pub fn fits(&self, job: usize, route: &Route, reach: Reach) -> bool {
        bookings(&self.problem.jobs[job], route)
            .all(|(time, need)| self.timeline.blocked_at(&time, need, reach).is_none())
    }

    /// Whether `job` draws on something that is overbooked during `period`.
    pub fn is_in_the_way(&self, job: usize, period: &Range<Instant>, reach: Reach) -> bool {
        bookings(&self.problem.jobs[job], &self.routes[job]).any(|(time, need)| {
            let time = time.start.max(period.start)..time.end.min(period.end);
            !time.is_empty() && self.timeline.overbooked_at(&time, need, reach).is_some()
        })
    }

    /// Takes out `jobs`, lets `replace` route them anew, and undoes it all unless that costs less.
    pub fn attempt(&mut self, jobs: &[usize], replace: impl FnOnce(&mut Self)) -> bool {
        let before = self.cost_of(jobs.iter().copied());
        let routes: Vec<_> = jobs.iter().map(|&job| self.take(job)).collect();
        replace(self);
        let better = self.cost_of(jobs.iter().copied()).beats(before);
        if !better {
            jobs.iter().for_each(|&job| drop(self.take(job)));
            jobs.iter().zip(routes).for_each(|(&job, route)| self.put(job, route));
        }
        better
    }

    /// Gives `job` a new route if that costs less than the one it has.
    pub fn reroute(&mut self, job: usize, goal: Goal) -> bool {
        if self.timeline.has_ceiling() {
            return self.attempt(&[job], |draft| draft.place(job, goal));
        }
        let old = self.take(job);
        let new = Router::new(self.problem, &self.timeline, job).route(goal);
        let better = new.cost.beats(old.cost);
        self.put(job, if better { new } else { old });
        better
    }

    pub fn keep_if_better(&mut self, other: Self) {
        if other.cost().beats(self.cost()) {
            *self = other;
        }
    }

    pub fn to_plan(&self) -> Plan {
        let jobs = self.problem.jobs.iter().zip(&self.routes).map(|(job, route)| {
            let segments = job.pinned.iter().chain(&route.legs).map(|leg| Segment {
                start: leg.start,
                end: leg.end,
                allotment: job.work.shapes[leg.shape].allotment.clone(),
            });
            (job.task.id, segments.collect(), route.finish.is_some())
        });
        Plan::from_jobs(jobs, self.problem.snapshot.plan.memory().clone())
    }
}

fn bookings(job: &Job, route: &Route) -> impl Iterator<Item = (Range<Instant>, Need)> {
    route.legs.iter().map(|leg| (leg.time(), job.work.need(leg.shape)))
}
