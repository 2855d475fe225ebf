//! Finding room for a promise without breaking another.

use super::cost::Duty;
use super::draft::Draft;
use super::problem::{Allowance, Problem};
use super::route::{Goal, Route, Router};
use super::timeline::Reach;
use crate::{Instant, Span};

/// The work that one admission or rescue may do after its first attempts.
const WORK: f64 = 4e6;
const MAX_ORDERS: usize = 12;
/// How often the range of a possible finish is halved.
const HALVINGS: usize = 6;

/// For each job, the latest finish that an admission may leave it with, if it has a say.
pub struct Bars(Vec<Option<Instant>>);

impl Bars {
    /// Each promise that `draft` keeps must stay kept, with as much of its slack as it has.
    pub fn of(draft: &Draft) -> Self {
        let bars = draft.problem.jobs.iter().enumerate().map(|(index, job)| {
            let finish = draft.route(index).finish.filter(|&finish| finish <= job.deadline())?;
            (job.duty == Duty::Promise).then_some(finish.max(job.due))
        });
        Self(bars.collect())
    }

    pub fn with(mut self, job: usize, bar: Instant) -> Self {
        self.0[job] = Some(bar);
        self
    }

    fn clears(&self, draft: &Draft, job: usize) -> bool {
        self.0[job].is_none_or(|bar| draft.route(job).ends_by(bar))
    }

    fn all_cleared(&self, draft: &Draft) -> bool {
        (0..self.0.len()).all(|job| self.clears(draft, job))
    }
}

impl Draft<'_> {
    /// A draft in which `job` and all others clear their bars. The least disruptive is tried first.
    pub fn making_room(&self, job: usize, bars: &Bars) -> Option<Self> {
        let problem = self.problem;
        let allowance = problem.allow_exactly(WORK);
        let mut draft = self.clone();
        draft.take(job);
        draft.place(job, Goal::Own);
        if bars.all_cleared(&draft) {
            return Some(draft);
        }
        let alone = Router::new(problem, &problem.room, job).route(Goal::Lean);
        if !alone.ends_by(bars.0[job]?) {
            return None;
        }
        draft.take(job);
        let between_promises = draft.between_promises(job, bars, Goal::Lean);

        let pushed = [(between_promises, false), (alone, true)].into_iter().find_map(
            |(route, moves_promises)| {
                let mut draft = draft.clone();
                draft.push_in(job, route, |other| moves_promises || bars.0[other].is_none());
                bars.all_cleared(&draft).then_some(draft)
            },
        );
        pushed
            .or_else(|| Some(Draft::promises_only(problem, bars, allowance)?.restored(self, bars)))
    }

    /// The route for `job` if all jobs without a bar gave way.
    fn between_promises(&self, job: usize, bars: &Bars, goal: Goal) -> Route {
        let yielding = |&other: &usize| other == job || bars.0[other].is_none();
        let promises = self.without(&self.problem.open_jobs().filter(yielding).collect::<Vec<_>>());
        Router::new(self.problem, &promises.timeline, job).route(goal)
    }

    /// Runs a job that has nothing booked as soon as the promises allow.
    pub fn hurry(&mut self, job: usize) {
        let bars = Bars::of(self);
        let route = self.between_promises(job, &bars, Goal::Haste);
        self.push_in(job, route, |other| bars.0[other].is_none());
    }

    /// Books `route` and moves the jobs that are in its way.
    fn push_in(&mut self, job: usize, route: Route, movable: impl Fn(usize) -> bool) {
        self.put(job, route);
        let evicted = self.evict(Reach::Limits, |other| other != job && movable(other));
        self.resettle(evicted);
        self.yield_to_ceiling();
    }

    /// Adds the jobs without a bar, and goes back to the routes of `earlier` where they still fit.
    fn restored(mut self, earlier: &Self, bars: &Bars) -> Self {
        let problem = self.problem;
        let (barred, others): (Vec<_>, Vec<_>) =
            problem.open_jobs().partition(|&job| bars.0[job].is_some());
        let mut moved = barred;
        for _ in 0..2 {
            moved.retain(|&job| {
                let (lean, old) = (self.take(job), earlier.route(job));
                let back = bars.clears(earlier, job) && self.fits(job, old, Reach::Ceiling);
                self.put(job, if back { old.clone() } else { lean });
                !back
            });
        }
        let planned = others.into_iter().filter(|&job| !earlier.route(job).legs.is_empty());
        self.resettle(planned.map(|job| (job, earlier.route(job).clone())).collect());
        for job in moved {
            self.attempt(&[job], |draft| {
                draft.place(job, Goal::Own);
                if !bars.clears(draft, job) {
                    draft.take(job);
                }
            });
        }
        self
    }

    /// Tries to keep the promises that the plan in force kept and this draft does not.
    pub fn rescue(&mut self, eligible: impl Fn(usize) -> bool) {
        let problem = self.problem;
        let allowance = problem.allow_exactly(WORK);
        let mut jobs: Vec<_> =
            problem.open_jobs().filter(|&job| self.route(job).cost.broken > 0.0).collect();
        jobs.retain(|&index| {
            let job = &problem.jobs[index];
            eligible(index)
                && problem
                    .snapshot
                    .plan
                    .finish(job.task.id)
                    .is_none_or(|finish| finish <= job.deadline())
        });
        problem.sort_by_urgency(&mut jobs);
        for job in jobs {
            if self.route(job).cost.broken > 0.0
                && let Some(draft) =
                    self.making_room(job, &Bars::of(self).with(job, problem.jobs[job].deadline()))
            {
                *self = draft;
            }
            if allowance.is_spent() {
                break;
            }
        }
    }
}

impl<'a> Draft<'a> {
    /// Places only the jobs with a bar, the earliest due first and each as leanly as it can be. A
    /// job that fails moves up the order for the next try.
    fn promises_only(problem: &'a Problem<'a>, bars: &Bars, allowance: Allowance) -> Option<Self> {
        let mut order: Vec<_> = problem.open_jobs().filter(|&job| bars.0[job].is_some()).collect();
        problem.sort_by_urgency(&mut order);
        for round in 0..MAX_ORDERS {
            let mut draft = Self::empty(problem);
            let goal = if round % 3 == 2 { Goal::Haste } else { Goal::Lean };
            let failed = order.iter().position(|&job| {
                draft.place(job, goal);
                !bars.clears(&draft, job)
            });
            match failed {
                None => return bars.all_cleared(&draft).then_some(draft),
                Some(0) => return None,
                Some(_) if allowance.is_spent() => return None,
                Some(_) if goal == Goal::Haste => {}
                Some(place) => order[place / 2..=place].rotate_right(1),
            }
        }
        None
    }
}

/// The earliest deadline found that could be promised to `job`, whose own cannot.
pub fn earliest_promise(problem: &mut Problem, job: usize) -> Option<Instant> {
    let (now, slack) = (problem.now, problem.jobs[job].task.slack);
    let alone = Router::new(problem, &problem.room, job).route(Goal::Haste).finish?;
    let mut hopeless = alone.max(problem.jobs[job].due);
    let mut possible = {
        let draft = Draft::inherited(problem);
        draft.between_promises(job, &Bars::of(&draft), Goal::Haste).finish
    };
    let spent = problem.spent();
    for halving in 0..=HALVINGS {
        let upper = possible.unwrap_or(problem.sight.max(hopeless));
        let due = match halving {
            0 if alone > problem.jobs[job].due => alone,
            _ if possible.is_none() => upper,
            _ => hopeless + (upper - hopeless) * 0.5,
        };
        if possible.is_some_and(|possible| possible - due <= Span::ZERO)
            || (problem.spent() - spent) as f64 > WORK
        {
            break;
        }
        problem.jobs[job].promise(due + slack, now);
        let draft = Draft::inherited(problem);
        match draft.making_room(job, &Bars::of(&draft).with(job, due)) {
            Some(_) => possible = Some(due),
            None if due == upper => break,
            None => hopeless = due,
        }
    }
    possible.map(|finish| finish + slack)
}
