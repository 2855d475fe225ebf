//! Makes the plan in force valid again, changing as little as it can.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;

use super::admission::LatestFinishes;
use super::candidate::Candidate;
use super::cost::DeadlineClass;
use super::job::SearchJob;
use super::problem::Problem;
use super::schedule::{Goal, Schedule};
use super::timeline::{Need, UpTo};
use super::work::{Held, IndexedSegment};
use crate::planning::Segment;
use crate::{Instant, Span};

/// The work that a repair may spend on jobs that already could not be finished. The search does
/// more.
const RETRY_WORK: f64 = 2e6;
/// Jobs start this much later than planned just because planning takes time.
const MOMENT: Span = Span::from_secs(1);

impl<'a> Candidate<'a> {
    /// The plan in force, valid and with a schedule for every job.
    pub fn repaired(problem: &'a Problem<'a>) -> Self {
        let mut candidate = Self::inherited(problem);
        candidate.fill_in();
        candidate.shift_promises();
        candidate.restore_promises(|_| true);
        candidate.yield_to_ceiling();
        candidate
    }

    /// The plan in force, whether it fits or not.
    pub fn as_planned(problem: &'a Problem<'a>) -> Self {
        Self::of(
            problem,
            problem.jobs.iter().map(|job| inherit(problem, job, Span::ZERO)).collect(),
        )
    }

    /// The plan in force without its conflicts. Jobs that it does not know stay unplanned.
    pub fn inherited(problem: &'a Problem<'a>) -> Self {
        let mut candidate = Self::as_planned(problem);
        candidate = candidate.put_off_a_moment().unwrap_or(candidate);
        if problem.restricted && candidate.holds_too_much() {
            candidate.shrink_running_jobs();
        }
        let evicted = candidate.evict(UpTo::Limits, |_| true);
        candidate.reinsert(evicted);
        candidate.yield_to_ceiling();
        candidate
    }

    /// A job that ends a moment late would send the next in line to the back of the queue, and
    /// leave a hole. `None` unless putting everything off ends all conflicts at no cost in promises.
    fn put_off_a_moment(&self) -> Option<Self> {
        self.timeline.overbooked(UpTo::Limits)?;
        let problem = self.problem;
        let delay = Some(self.slip()).filter(|&slip| Span::ZERO < slip && slip <= MOMENT)?;
        let schedules = problem.jobs.iter().map(|job| inherit(problem, job, delay));
        Some(Self::of(problem, schedules.collect())).filter(|later| {
            later.timeline.overbooked(UpTo::Limits).is_none()
                && later.cost().broken <= self.cost().broken
        })
    }

    /// The most by which a job ends later than in the plan in force.
    fn slip(&self) -> Span {
        let (jobs, plan) = (self.problem.jobs.iter(), &self.problem.snapshot.plan);
        let slips = jobs.zip(self.schedules());
        let slips = slips.filter_map(|(job, it)| Some(it.finish? - plan.finish(job.task.id)?));
        slips.fold(Span::ZERO, Span::max)
    }

    /// Right-shift rescheduling: where moving jobs one by one has cost a promise, all promised jobs
    /// keep their order and are put off by the time that the plan is behind.
    fn shift_promises(&mut self) {
        let (problem, plan) = (self.problem, &self.problem.snapshot.plan);
        let was_kept =
            |job: &SearchJob| plan.finish(job.task.id).is_some_and(|end| end <= job.deadline());
        if !problem
            .open_jobs()
            .any(|it| self.schedule(it).cost.broken > 0.0 && was_kept(&problem.jobs[it]))
        {
            return;
        }
        let promised = |delay| {
            let schedules = problem.jobs.iter().map(|job| match job.deadline_class {
                DeadlineClass::Promise => inherit(problem, job, delay),
                _ => Schedule::along(problem, job, []),
            });
            Self::of(problem, schedules.collect())
        };
        let mut delays = [Span::ZERO, Span::ZERO, Self::as_planned(problem).slip()];
        for job in &problem.jobs {
            let current = plan.segments(job.task.id).iter().rfind(|it| it.start <= problem.now);
            let unstarted = current.filter(|it| it.end > problem.now && job.task.running.is_none());
            delays[1] = unstarted.map_or(delays[1], |it| delays[1].max(job.release - it.start));
        }
        for delay in delays.into_iter().sorted().dedup() {
            let mut shifted = promised(delay);
            let evicted = shifted.evict(UpTo::Limits, |_| true);
            shifted.reinsert(evicted);
            if shifted.cost().broken < self.cost().broken {
                let latest = LatestFinishes::of(&shifted);
                *self = shifted.restored(self, &latest);
            }
        }
    }

    /// Reschedules the jobs that are not planned to finish, or have slipped past when they are due.
    fn fill_in(&mut self) {
        let problem = self.problem;
        let needs_schedule = |&index: &usize| {
            let job = &problem.jobs[index];
            let planned = problem.snapshot.plan.finish(job.task.id);
            !self
                .schedule(index)
                .ends_by(planned.map_or(Instant::DAWN, |planned| planned.max(job.due)))
        };
        let mut jobs: Vec<_> = problem.open_jobs().filter(needs_schedule).collect();
        problem.sort_by_urgency(&mut jobs);
        let (work_limit, warm_start) =
            (problem.allow_exactly(RETRY_WORK), problem.snapshot.plan.warm_start());
        for job in jobs {
            let task = problem.jobs[job].task;
            let is_retry =
                warm_start.has_seen(task) && problem.snapshot.plan.is_unfinished(task.id);
            if !(is_retry && work_limit.is_spent()) {
                self.reschedule(job, Goal::OwnCost);
            }
        }
    }

    /// Takes out jobs that are `evictable`, those that matter least first, until nothing is
    /// overbooked.
    pub fn evict(
        &mut self,
        up_to: UpTo,
        evictable: impl Fn(usize) -> bool,
    ) -> Vec<(usize, Schedule)> {
        let Some(period) = self.timeline.overbooked(up_to) else { return Vec::new() };
        let problem = self.problem;
        let involved = |&job: &usize| evictable(job) && self.is_in_conflict(job, &period, up_to);
        let mut jobs: Vec<_> = problem.open_jobs().filter(involved).collect();
        jobs.sort_by_key(|&index| {
            let (job, first) = (&problem.jobs[index], self.schedule(index).segments[0]);
            (
                job.carries_on(&first),
                job.deadline_class == DeadlineClass::Promise,
                job.task.priority,
                Reverse(first.start),
                Reverse(job.due),
            )
        });
        let mut evicted = Vec::new();
        for job in jobs {
            if self.is_in_conflict(job, &period, up_to) {
                evicted.push((job, self.take(job)));
            }
        }
        evicted
    }

    /// Gives evicted jobs their schedules back where those still fit, and new ones where not.
    pub fn reinsert(&mut self, evicted: Vec<(usize, Schedule)>) {
        let mut displaced = Vec::new();
        for (job, schedule) in evicted.into_iter().rev() {
            if self.fits(job, &schedule, UpTo::Ceiling) {
                self.put(job, schedule);
            } else {
                displaced.push(job);
            }
        }
        // The running jobs first, so that no other takes the devices that they are on.
        self.problem.sort_by_urgency(&mut displaced);
        displaced.sort_by_key(|&job| self.problem.jobs[job].origin.held.is_none());
        for job in displaced {
            self.place(job, Goal::OwnCost);
        }
    }

    /// Leaves above the ceiling only jobs that would otherwise miss a promise.
    pub fn yield_to_ceiling(&mut self) {
        let problem = self.problem;
        let Some(period) = self.timeline.overbooked(UpTo::Ceiling) else { return };
        let entitled = |job: usize| problem.jobs[job].deadline_class.may_exceed_ceiling();
        let mut evicted = self.evict(UpTo::Ceiling, |job| !entitled(job));
        for job in problem.open_jobs().filter(|&job| entitled(job)) {
            if self.is_in_conflict(job, &period, UpTo::Ceiling) {
                self.reschedule(job, Goal::OwnCost);
            }
        }

        evicted.extend(self.evict(UpTo::Ceiling, |job| !entitled(job)));
        self.reinsert(evicted);
    }

    /// Whether the jobs that are planned to carry on are more than the limits allow now.
    fn holds_too_much(&self) -> bool {
        let problem = self.problem;
        let moment = problem.now..problem.now + Span::from_millis(1);
        let carrying_on = problem.jobs.iter().enumerate().filter_map(|(index, job)| {
            let segment =
                self.schedule(index).segments.first().filter(|segment| job.carries_on(segment))?;
            Some((moment.clone(), job.work.need(segment.config)))
        });
        let mut room = problem.room.clone();
        room.book_all(carrying_on);
        room.overbooked(UpTo::Limits).is_some()
    }

    /// Reschedules all jobs, while the smallest configuration of each running one stays reserved. So
    /// those shrink before any is paused.
    fn shrink_running_jobs(&mut self) {
        let problem = self.problem;
        let mut jobs: Vec<_> = problem.open_jobs().collect();
        problem.sort_by_urgency(&mut jobs);
        *self = Self::empty(problem);
        let reservations: Vec<_> =
            jobs.iter().map(|&job| self.reserve_smallest(&problem.jobs[job])).collect();
        for (job, reservation) in jobs.into_iter().zip(reservations) {
            if let Some((time, need)) = reservation {
                self.timeline.release(&time, need);
            }
            self.place(job, Goal::OwnCost);
        }
    }

    fn reserve_smallest(&mut self, job: &SearchJob) -> Option<(Range<Instant>, Need)> {
        job.origin.held?;
        let start = job.origin.at;
        let reservations =
            job.work.stages[job.origin.stage].profiles.iter().filter_map(|profile| {
                let segment = IndexedSegment {
                    start: job.release,
                    end: Instant::NEVER,
                    config: profile.config,
                };
                let (need, end) =
                    (job.work.need(profile.config), job.work.stage_end(&job.origin, &segment));
                let end =
                    self.timeline.blocked_at(&(start..end), need, UpTo::Ceiling).unwrap_or(end);
                (end > job.release).then_some((start..end, need))
            });
        let (time, need) =
            reservations.min_by_key(|(_, need)| (need.milli_gpus, need.microwatts))?;
        self.timeline.book(&time, need);
        Some((time, need))
    }
}

/// What is still ahead of the job's planned segments, put off by `delay`, and lengthened if its work
/// has grown.
fn inherit(problem: &Problem, job: &SearchJob, delay: Span) -> Schedule {
    let (now, plan) = (job.origin.at, &problem.snapshot.plan);
    let (all, running) = (plan.segments(job.task.id), job.task.running.as_ref());
    let begun = running.and_then(|running| {
        let with_slots = all.iter().zip(plan.slots(job.task.id));
        with_slots.positions(|(it, slots)| running.has_begun(it, slots, now)).last()
    });
    let has_begun = |it: &Segment| begun.is_some_and(|begun| std::ptr::eq(it, &all[begun]));
    let ahead = &all[begun.unwrap_or(0)..];
    let mut segments: Vec<IndexedSegment> = Vec::new();
    for planned in ahead.iter().filter(|planned| planned.end + delay > now) {
        let Some(config) = job.work.config_of(&planned.allotment) else { continue };
        let free_from = segments.last().map_or(now, |last| last.end);
        let start = if has_begun(planned) { now } else { planned.start + delay };
        let mut segment =
            IndexedSegment { start: start.max(free_from), end: planned.end + delay, config };
        if job.carries_on(&segment) && !has_begun(planned) {
            // A move to other slots must stay a new segment.
            segment.start = now + Span::from_millis(1);
        }
        if !job.carries_on(&segment) {
            segment.start = segment.start.max(job.release);
        }
        if !job.may_take(&segment) {
            break;
        } else if segment.start < segment.end {
            segments.push(segment);
        }
    }
    if job.task.rigid {
        segments.drain(..segments.len().saturating_sub(1));
    }
    let planned = plan.finish(job.task.id);
    match (segments.last_mut(), job.origin.held) {
        (Some(last), _) if planned.is_some() => last.end = Instant::NEVER,
        (None, Some(Held { config, .. }))
            if planned.is_some() || plan.segments(job.task.id).is_empty() =>
        {
            segments.push(IndexedSegment { start: now, end: Instant::NEVER, config });
        }
        _ => {}
    }
    Schedule::along(problem, job, segments)
}
