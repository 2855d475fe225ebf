//! Finding room for a promise without breaking another.

use super::candidate::Candidate;
use super::cost::DeadlineClass;
use super::problem::Problem;
use super::schedule::{Goal, JobScheduler, Schedule};
use super::timeline::UpTo;
use crate::{Instant, Span};

/// The work that one admission or rescue may do after its first attempts.
const WORK: f64 = 4e6;
const MAX_ORDERS: usize = 12;
/// How often the range of a possible finish is halved.
const HALVINGS: usize = 6;

/// For each job, the latest finish that an admission may leave it with. `None` is no bound.
pub struct LatestFinishes(Vec<Option<Instant>>);

impl LatestFinishes {
    /// Each promise that `candidate` keeps must stay kept, with as much of its slack as it has.
    pub fn of(candidate: &Candidate) -> Self {
        let latest = candidate.problem.jobs.iter().enumerate().map(|(index, job)| {
            let finish =
                candidate.schedule(index).finish.filter(|&finish| finish <= job.deadline())?;
            (job.deadline_class == DeadlineClass::Promise).then_some(finish.max(job.due))
        });
        Self(latest.collect())
    }

    pub fn with(mut self, job: usize, finish_by: Instant) -> Self {
        self.0[job] = Some(finish_by);
        self
    }

    pub fn is_met_for(&self, candidate: &Candidate, job: usize) -> bool {
        self.0[job].is_none_or(|finish_by| candidate.schedule(job).ends_by(finish_by))
    }

    pub fn are_all_met(&self, candidate: &Candidate) -> bool {
        (0..self.0.len()).all(|job| self.is_met_for(candidate, job))
    }
}

impl Candidate<'_> {
    /// A candidate in which `job` and all others end by their latest finishes. The least disruptive
    /// change is tried first.
    pub fn making_room(&self, job: usize, latest: &LatestFinishes) -> Option<Self> {
        let problem = self.problem;
        let mut candidate = self.clone();
        candidate.take(job);
        candidate.place(job, Goal::OwnCost);
        if latest.are_all_met(&candidate) {
            return Some(candidate);
        }
        let alone = JobScheduler::new(problem, &problem.room, job).schedule(Goal::LeastGpuTime);
        if !alone.ends_by(latest.0[job]?) {
            return None;
        }
        candidate.take(job);
        let between_promises = candidate.between_promises(job, latest, Goal::LeastGpuTime);

        let pushed = [(between_promises, false), (alone, true)].into_iter().find_map(
            |(schedule, moves_promises)| {
                let mut candidate = candidate.clone();
                candidate
                    .push_in(job, schedule, |other| moves_promises || latest.0[other].is_none());
                latest.are_all_met(&candidate).then_some(candidate)
            },
        );
        pushed.or_else(|| Some(Candidate::promises_only(problem, latest)?.restored(self, latest)))
    }

    /// The schedule for `job` if all jobs without a latest finish were taken out.
    fn between_promises(&self, job: usize, latest: &LatestFinishes, goal: Goal) -> Schedule {
        let promises = self.other_promises(&[job], latest);
        JobScheduler::new(self.problem, &promises.timeline, job).schedule(goal)
    }

    /// A copy without `jobs`, and without the jobs that have no latest finish.
    pub fn other_promises(&self, jobs: &[usize], latest: &LatestFinishes) -> Self {
        let yielding = self.problem.open_jobs().filter(|&other| latest.0[other].is_none());
        self.without(&yielding.chain(jobs.iter().copied()).collect::<Vec<_>>())
    }

    /// Runs a job that has nothing booked as soon as the promises allow.
    pub fn run_soonest(&mut self, job: usize) {
        let latest = LatestFinishes::of(self);
        let schedule = self.between_promises(job, &latest, Goal::Soonest);
        self.push_in(job, schedule, |other| latest.0[other].is_none());
    }

    /// Books `schedule` and moves the jobs that conflict with it.
    fn push_in(&mut self, job: usize, schedule: Schedule, movable: impl Fn(usize) -> bool) {
        self.put(job, schedule);
        let evicted = self.evict(UpTo::Limits, |other| other != job && movable(other));
        self.reinsert(evicted);
        self.yield_to_ceiling();
    }

    /// Adds the jobs without a latest finish, and restores the schedules of `earlier` where they
    /// still fit.
    pub fn restored(mut self, earlier: &Self, latest: &LatestFinishes) -> Self {
        let problem = self.problem;
        let (bounded, others): (Vec<_>, Vec<_>) =
            problem.open_jobs().partition(|&job| latest.0[job].is_some());
        let mut moved = bounded;
        for _ in 0..2 {
            moved.retain(|&job| {
                let (least_gpu_time, old) = (self.take(job), earlier.schedule(job));
                let back = latest.is_met_for(earlier, job) && self.fits(job, old, UpTo::Ceiling);
                self.put(job, if back { old.clone() } else { least_gpu_time });
                !back
            });
        }
        let planned = others.into_iter().filter(|&job| !earlier.schedule(job).segments.is_empty());
        self.reinsert(planned.map(|job| (job, earlier.schedule(job).clone())).collect());
        for job in moved {
            self.attempt(&[job], |candidate| {
                candidate.place(job, Goal::OwnCost);
                if !latest.is_met_for(candidate, job) {
                    candidate.take(job);
                }
            });
        }
        self
    }

    /// Tries to keep the promises that the plan in force kept and this candidate does not.
    pub fn restore_promises(&mut self, eligible: impl Fn(usize) -> bool) {
        let problem = self.problem;
        let work_limit = problem.allow_exactly(WORK);
        let mut jobs: Vec<_> =
            problem.open_jobs().filter(|&job| self.schedule(job).cost.broken > 0.0).collect();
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
            if self.schedule(job).cost.broken > 0.0
                && let Some(candidate) = self.making_room(
                    job,
                    &LatestFinishes::of(self).with(job, problem.jobs[job].deadline()),
                )
            {
                *self = candidate;
            }
            if work_limit.is_spent() {
                break;
            }
        }
    }
}

impl<'a> Candidate<'a> {
    /// Places only the jobs with a latest finish: earliest deadline first, each on the least GPU
    /// time. A job that fails moves up the order for the next try (squeaky-wheel optimisation).
    pub fn promises_only(problem: &'a Problem<'a>, latest: &LatestFinishes) -> Option<Self> {
        let work_limit = problem.allow_exactly(WORK);
        let mut order: Vec<_> =
            problem.open_jobs().filter(|&job| latest.0[job].is_some()).collect();
        problem.sort_by_urgency(&mut order);
        for round in 0..MAX_ORDERS {
            let mut candidate = Self::empty(problem);
            let goal = if round % 3 == 2 { Goal::Soonest } else { Goal::LeastGpuTime };
            let failed = order.iter().position(|&job| {
                candidate.place(job, goal);
                !latest.is_met_for(&candidate, job)
            });
            match failed {
                None => return latest.are_all_met(&candidate).then_some(candidate),
                Some(0) => return None,
                Some(_) if work_limit.is_spent() => return None,
                Some(_) if goal == Goal::Soonest => {}
                Some(place) => order[place / 2..=place].rotate_right(1),
            }
        }
        None
    }
}

/// Bisects for the earliest deadline that could be promised to `job`, whose own cannot.
pub fn earliest_promise(problem: &mut Problem, job: usize) -> Option<Instant> {
    let (now, slack) = (problem.now, problem.jobs[job].task.slack);
    let alone = JobScheduler::new(problem, &problem.room, job).schedule(Goal::Soonest).finish?;
    let mut infeasible = alone.max(problem.jobs[job].due);
    let mut feasible = {
        let candidate = Candidate::inherited(problem);
        candidate.between_promises(job, &LatestFinishes::of(&candidate), Goal::Soonest).finish
    };
    let spent = problem.spent();
    for halving in 0..=HALVINGS {
        let upper = feasible.unwrap_or(problem.last_change.max(infeasible));
        let due = match halving {
            0 if alone > problem.jobs[job].due => alone,
            _ if feasible.is_none() => upper,
            _ => infeasible + (upper - infeasible) * 0.5,
        };
        if feasible.is_some_and(|feasible| feasible - due <= Span::ZERO)
            || (problem.spent() - spent) as f64 > WORK
        {
            break;
        }
        problem.jobs[job].promise(due + slack, now);
        let candidate = Candidate::inherited(problem);
        match candidate.making_room(job, &LatestFinishes::of(&candidate).with(job, due)) {
            Some(_) => feasible = Some(due),
            None if due == upper => break,
            None => infeasible = due,
        }
    }
    feasible.map(|finish| finish + slack)
}

/// The first deadline from `earliest` on that is still kept once the plan is laid onto nodes.
pub fn earliest_on_nodes(problem: &mut Problem, job: usize, earliest: Instant) -> Option<Instant> {
    if problem.snapshot.hosts.is_empty() {
        return Some(earliest);
    }
    let (now, slack, mut deadline) = (problem.now, problem.jobs[job].task.slack, earliest);
    for _ in 0..HALVINGS {
        problem.jobs[job].promise(deadline, now);
        let candidate = Candidate::inherited(problem);
        let latest = LatestFinishes::of(&candidate).with(job, deadline - slack);
        let laid = candidate.making_room(job, &latest)?.laid_out(false).candidate;
        if latest.are_all_met(&laid) {
            return Some(deadline);
        }
        let finish = laid.schedule(job).finish? + slack;
        deadline = if finish > deadline { finish } else { deadline + (deadline - now) };
    }
    None
}
