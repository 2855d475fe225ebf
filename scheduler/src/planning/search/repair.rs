//! Makes the plan in force valid again, changing as little as it can.

use std::cmp::Reverse;
use std::ops::Range;

use super::cost::Duty;
use super::draft::Draft;
use super::job::Job;
use super::problem::Problem;
use super::route::{Goal, Route};
use super::timeline::{Need, Reach};
use super::work::Leg;
use crate::{Instant, Span};

/// The work that a repair may spend on jobs that already could not be finished. The search does more.
const RETRY_WORK: f64 = 2e6;

impl<'a> Draft<'a> {
    /// The plan in force, valid and with a route for every job.
    pub fn repaired(problem: &'a Problem<'a>) -> Self {
        let mut draft = Self::inherited(problem);
        draft.fill_in();
        draft.rescue(|_| true);
        draft.yield_to_ceiling();
        draft
    }

    /// The plan in force, whether it fits or not.
    pub fn as_planned(problem: &'a Problem<'a>) -> Self {
        Self::of(problem, problem.jobs.iter().map(|job| inherit(problem, job)).collect())
    }

    /// The plan in force without its conflicts. Jobs that it does not know stay unplanned.
    pub fn inherited(problem: &'a Problem<'a>) -> Self {
        let mut draft = Self::as_planned(problem);
        if problem.restricted && draft.holds_too_much() {
            draft.shrink_running_jobs();
        }
        let evicted = draft.evict(Reach::Limits, |_| true);
        draft.resettle(evicted);
        draft.yield_to_ceiling();
        draft
    }

    /// Routes the jobs that are not planned to finish, or have slipped past when they are due.
    fn fill_in(&mut self) {
        let problem = self.problem;
        let troubled = |&index: &usize| {
            let job = &problem.jobs[index];
            let planned = problem.snapshot.plan.finish(job.task.id);
            !self
                .route(index)
                .ends_by(planned.map_or(Instant::DAWN, |planned| planned.max(job.due)))
        };
        let mut jobs: Vec<_> = problem.open_jobs().filter(troubled).collect();
        problem.sort_by_urgency(&mut jobs);
        let (allowance, memory) =
            (problem.allow_exactly(RETRY_WORK), problem.snapshot.plan.memory());
        for job in jobs {
            let task = problem.jobs[job].task;
            let is_retry = memory.has_seen(task) && problem.snapshot.plan.is_unfinished(task.id);
            if !(is_retry && allowance.is_spent()) {
                self.reroute(job, Goal::Own);
            }
        }
    }

    /// Takes out jobs that are `liable`, those that matter least first, until nothing is overbooked.
    pub fn evict(&mut self, reach: Reach, liable: impl Fn(usize) -> bool) -> Vec<(usize, Route)> {
        let Some(period) = self.timeline.overbooked(reach) else { return Vec::new() };
        let problem = self.problem;
        let involved = |&job: &usize| liable(job) && self.is_in_the_way(job, &period, reach);
        let mut jobs: Vec<_> = problem.open_jobs().filter(involved).collect();
        jobs.sort_by_key(|&index| {
            let (job, first) = (&problem.jobs[index], self.route(index).legs[0]);
            (
                job.carries_on(&first),
                job.duty == Duty::Promise,
                job.task.priority,
                Reverse(first.start),
                Reverse(job.due),
            )
        });
        let mut evicted = Vec::new();
        for job in jobs {
            if self.is_in_the_way(job, &period, reach) {
                evicted.push((job, self.take(job)));
            }
        }
        evicted
    }

    /// Gives evicted jobs their routes back where those still fit, and new ones where not.
    pub fn resettle(&mut self, evicted: Vec<(usize, Route)>) {
        let mut homeless = Vec::new();
        for (job, route) in evicted.into_iter().rev() {
            if self.fits(job, &route, Reach::Ceiling) {
                self.put(job, route);
            } else {
                homeless.push(job);
            }
        }
        // The running jobs first, so that no other takes the devices that they are on.
        self.problem.sort_by_urgency(&mut homeless);
        homeless.sort_by_key(|&job| self.problem.jobs[job].origin.held.is_none());
        for job in homeless {
            self.place(job, Goal::Own);
        }
    }

    /// Leaves above the ceiling only jobs that would otherwise miss a promise.
    pub fn yield_to_ceiling(&mut self) {
        let problem = self.problem;
        let Some(period) = self.timeline.overbooked(Reach::Ceiling) else { return };
        let entitled = |job: usize| problem.jobs[job].duty.may_exceed_ceiling();
        let mut evicted = self.evict(Reach::Ceiling, |job| !entitled(job));
        for job in problem.open_jobs().filter(|&job| entitled(job)) {
            if self.is_in_the_way(job, &period, Reach::Ceiling) {
                self.reroute(job, Goal::Own);
            }
        }

        evicted.extend(self.evict(Reach::Ceiling, |job| !entitled(job)));
        self.resettle(evicted);
    }

    /// Whether the jobs that are planned to carry on are more than the limits allow now.
    fn holds_too_much(&self) -> bool {
        let problem = self.problem;
        let moment = problem.now..problem.now + Span::from_millis(1);
        let carrying_on = problem.jobs.iter().enumerate().filter_map(|(index, job)| {
            let leg = self.route(index).legs.first().filter(|leg| job.carries_on(leg))?;
            Some((moment.clone(), job.work.need(leg.shape)))
        });
        let mut room = problem.room.clone();
        room.book_all(carrying_on);
        room.overbooked(Reach::Limits).is_some()
    }

    /// Routes all jobs anew, so that the running ones shrink before any is paused.
    fn shrink_running_jobs(&mut self) {
        let mut jobs: Vec<_> = self.problem.open_jobs().collect();
        self.problem.sort_by_urgency(&mut jobs);
        *self = Self::seated(self.problem, &jobs, |_| Goal::Own);
    }

    /// Places `jobs` in order, while each running one has a seat for its smallest shape.
    pub fn seated(problem: &'a Problem<'a>, jobs: &[usize], goal: impl Fn(usize) -> Goal) -> Self {
        let mut draft = Self::empty(problem);
        let seats: Vec<_> = jobs.iter().map(|&job| draft.book_seat(&problem.jobs[job])).collect();
        for (place, (&job, seat)) in jobs.iter().zip(seats).enumerate() {
            if let Some((time, need)) = seat {
                draft.timeline.release(&time, need);
            }
            draft.place(job, goal(place));
        }
        draft
    }

    fn book_seat(&mut self, job: &Job) -> Option<(Range<Instant>, Need)> {
        job.origin.held?;
        let start = job.origin.at;
        let seats = job.work.stages[job.origin.stage].paces.iter().filter_map(|pace| {
            let leg = Leg { start: job.release, end: Instant::NEVER, shape: pace.shape };
            let (need, end) = (job.work.need(pace.shape), job.work.stage_end(&job.origin, &leg));
            let end = self.timeline.blocked_at(&(start..end), need, Reach::Ceiling).unwrap_or(end);
            (end > job.release).then_some((start..end, need))
        });
        let (time, need) = seats.min_by_key(|(_, need)| (need.milli_gpus, need.microwatts))?;
        self.timeline.book(&time, need);
        Some((time, need))
    }
}

/// What is still ahead of the job's planned segments, lengthened if its work has grown.
fn inherit(problem: &Problem, job: &Job) -> Route {
    let (now, plan) = (problem.now, &problem.snapshot.plan);
    let mut legs: Vec<Leg> = Vec::new();
    for stretch in plan.segments(job.task.id).iter().filter(|stretch| stretch.end > job.origin.at) {
        let Some(shape) = job.work.shape_of(&stretch.allotment) else { continue };
        let free_from = legs.last().map_or(now, |last| last.end);
        let mut leg = Leg { start: stretch.start.max(free_from), end: stretch.end, shape };
        if !job.carries_on(&leg) {
            leg.start = leg.start.max(job.release);
        }
        if leg.start < leg.end {
            legs.push(leg);
        }
    }
    if job.task.rigid {
        legs.drain(..legs.len().saturating_sub(1));
    }
    let planned = plan.finish(job.task.id);
    match (legs.last_mut(), job.origin.held) {
        (Some(last), _) if planned.is_some() => last.end = Instant::NEVER,
        (None, Some((shape, _))) if planned.is_some() || plan.segments(job.task.id).is_empty() => {
            legs.push(Leg { start: now, end: Instant::NEVER, shape });
        }
        _ => {}
    }
    Route::along(problem, job, legs)
}
