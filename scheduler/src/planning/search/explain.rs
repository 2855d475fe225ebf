//! Reads reasons and the budget off the plan in force, when somebody asks.

use std::ops::Range;

use super::draft::Draft;
use super::job::Job;
use super::problem::Problem;
use super::route::Route;
use super::timeline::{Measure, Need, Timeline};
use super::work::Leg;
use crate::planning::{Obstacle, Reason, Settings, Snapshot};
use crate::{Gpus, Instant, JobId, Steps};

/// Power counts as dear when it is above the rate that it is compared with by this share.
const NOTICEABLE: f64 = 0.02;

/// Why the snapshot's plan gives `job` what it does now.
pub fn reason(snapshot: &Snapshot, job: JobId) -> Reason {
    let Some(index) = snapshot.tasks.iter().position(|task| task.id == job) else {
        return Reason::NoDevices;
    };
    let settings = Settings::default();
    let problem = Problem::new(snapshot, &settings);
    let mut draft = Draft::as_planned(&problem);
    let route = draft.take(index);
    let case = Case { snapshot, job: &problem.jobs[index], route, free: draft.timeline };
    match case.job.pinned.or(case.route.legs.first().copied()) {
        Some(leg) if leg.start <= snapshot.now => case.why_it_runs(leg),
        next => case.why_it_waits(next),
    }
}

/// The capacity worth using over time: what the plan in force uses, up to the admin's ceiling.
pub fn budget(snapshot: &Snapshot) -> Steps<Gpus> {
    let settings = Settings::default();
    let problem = Problem::new(snapshot, &settings);
    let free = Draft::as_planned(&problem).timeline;
    let mut budget = Steps::default();
    for segment in 0..free.segment_count() {
        let time = free.span(segment);
        let gpu_groups = snapshot.gpu_groups.iter().zip(free.tracks());
        let used = gpu_groups.map(|(pool, track)| {
            pool.capacity.at(time.start) - Gpus::from_milli(track.free[segment])
        });
        let used: Gpus = used.sum();
        for (start, end, ceiling) in snapshot.ceiling.gpus.pieces(time.start, time.end) {
            budget.update(start, end, |_| ceiling.map_or(used, |ceiling| ceiling.min(used)));
        }
    }
    budget
}

struct Case<'a> {
    snapshot: &'a Snapshot,
    job: &'a Job<'a>,
    route: Route,
    /// What the other jobs leave.
    free: Timeline,
}

impl Case<'_> {
    fn why_it_waits(&self, next: Option<Leg>) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let paces = &job.work.stages[0].paces;
        let starts_in = next.map(|leg| leg.start - now);
        let obstacle = paces.iter().map(|pace| self.obstacle(job.work.need(pace.shape))).min();
        let is_dear = self.is_dearer_now_than(self.route.legs.iter().map(Leg::time));
        match (obstacle, starts_in) {
            (None, _) => Reason::NoDevices,
            (Some(Some(by)), _) if by != Obstacle::OtherJobs || !is_dear => {
                Reason::HeldBack { by, running: false, changes_in: starts_in }
            }
            (_, None) => Reason::CannotFinish { running: false },
            (_, Some(starts_in)) if now + starts_in <= job.release => {
                Reason::NotYetFree { starts_in }
            }
            (_, Some(cheaper_in)) if is_dear => Reason::DearPower {
                running: false,
                cheaper_in,
                estimated: self.rests_on_estimate(),
            },
            (_, Some(starts_in)) => Reason::AwaitingBetterGpus { starts_in },
        }
    }

    fn why_it_runs(&self, leg: Leg) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let (task, stage, need) = (job.task, &job.work.stages[0], job.work.need(leg.shape));
        if job.pinned.is_none() && self.obstacle(need) == Some(Obstacle::Ceiling) {
            return Reason::AboveCeiling;
        } else if task.deadline.is_some() && !task.forecast.length_known {
            return Reason::UnknownLength;
        } else if task.rigid {
            return Reason::Rigid;
        }
        let step_s = |shape| stage.pace(shape).map_or(f64::INFINITY, |pace| pace.step_s);
        let is_faster = |shape| step_s(shape) < step_s(leg.shape);
        let faster = stage.paces.iter().filter(|pace| is_faster(pace.shape));
        let obstacle = faster.map(|pace| self.obstacle(job.work.need(pace.shape))).min();
        let speeds_up = self.route.legs.iter().find(|later| is_faster(later.shape));

        if let Some(Some(by)) = obstacle {
            Reason::HeldBack {
                by,
                running: true,
                changes_in: speeds_up.map(|later| later.start - now),
            }
        } else if self.route.finish.is_none() && task.forecast.length_known {
            Reason::CannotFinish { running: true }
        } else if self.snapshot.rate.is_some() {
            self.why_at_this_price(speeds_up, obstacle.is_some())
        } else if obstacle.is_some() {
            Reason::ResizeNotWorthIt
        } else if job.work.shapes.iter().any(|shape| shape.need.milli_gpus > need.milli_gpus) {
            Reason::MoreWouldNotHelp
        } else {
            Reason::Fastest
        }
    }

    fn why_at_this_price(&self, speeds_up: Option<&Leg>, could_be_faster: bool) -> Reason {
        let (now, deadline) = (self.snapshot.now, self.job.task.deadline);
        let estimated = self.rests_on_estimate();
        let known_until = Some(self.snapshot.rate_known_until).filter(|&at| at < Instant::NEVER);
        let outlook = now..known_until.max(self.route.finish).max(deadline).unwrap_or(now);
        if let Some(later) = speeds_up.filter(|later| self.is_dearer_now_than([later.time()])) {
            Reason::DearPower { running: true, cheaper_in: later.start - now, estimated }
        } else if self.is_dearer_now_than([outlook]) {
            Reason::CannotWait { deadline }
        } else if could_be_faster {
            Reason::Thrifty { estimated }
        } else {
            Reason::CheapPower { estimated }
        }
    }

    /// What stands in the way of taking `need` now. A limit counts before the other jobs, since
    /// without it they might have finished or be elsewhere.
    fn obstacle(&self, need: Need) -> Option<Obstacle> {
        let short =
            self.free.tracks().iter().filter(|track| track.measure.of(need) > track.free[0].max(0));
        let obstacles: Vec<_> = short
            .map(|track| match track.measure {
                Measure::GpuGroup(_) => Obstacle::OtherJobs,
                _ if track.is_ceiling => Obstacle::Ceiling,
                _ => Obstacle::Restriction,
            })
            .collect();
        [Obstacle::Restriction, Obstacle::Ceiling, Obstacle::OtherJobs]
            .into_iter()
            .find(|obstacle| obstacles.contains(obstacle))
    }

    fn is_dearer_now_than(&self, times: impl IntoIterator<Item = Range<Instant>>) -> bool {
        let Some(rate) = &self.snapshot.rate else { return false };
        let (mut seconds, mut sum) = (0.0, 0.0);
        for (start, end, rate) in
            times.into_iter().flat_map(|time| rate.pieces(time.start, time.end))
        {
            seconds += (end - start).secs();
            sum += (end - start).secs() * rate;
        }
        rate.at(self.snapshot.now) * seconds > sum + NOTICEABLE * sum.abs()
    }

    fn rests_on_estimate(&self) -> bool {
        self.job
            .task
            .deadline
            .max(self.route.finish)
            .is_some_and(|end| end > self.snapshot.rate_known_until)
    }
}
