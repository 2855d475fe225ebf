//! Reads reasons and the budget off the plan in force, when somebody asks.

use std::ops::Range;

use super::candidate::Candidate;
use super::job::SearchJob;
use super::problem::Problem;
use super::schedule::Schedule;
use super::timeline::{Measure, Need, Timeline};
use super::work::IndexedSegment;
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
    let mut candidate = Candidate::as_planned(&problem);
    let schedule = candidate.take(index);
    let explainer =
        Explainer { snapshot, job: &problem.jobs[index], schedule, free: candidate.timeline };
    match explainer.job.pinned.or(explainer.schedule.segments.first().copied()) {
        Some(segment) if segment.start <= snapshot.now => explainer.why_it_runs(segment),
        next => explainer.why_it_waits(next),
    }
}

/// The capacity worth using over time: what the plan in force uses, up to the admin's ceiling.
pub fn budget(snapshot: &Snapshot) -> Steps<Gpus> {
    let settings = Settings::default();
    let problem = Problem::new(snapshot, &settings);
    let free = Candidate::as_planned(&problem).timeline;
    let mut budget = Steps::default();
    for interval in 0..free.interval_count() {
        let time = free.span(interval);
        let gpu_groups = snapshot.gpu_groups.iter().zip(free.constraints());
        let used = gpu_groups.map(|(group, constraint)| {
            group.capacity.at(time.start) - Gpus::from_milli(constraint.free[interval])
        });
        let used: Gpus = used.sum();
        for (start, end, ceiling) in snapshot.ceiling.gpus.pieces(time.start, time.end) {
            budget.update(start, end, |_| ceiling.map_or(used, |ceiling| ceiling.min(used)));
        }
    }
    budget
}

struct Explainer<'a> {
    snapshot: &'a Snapshot,
    job: &'a SearchJob<'a>,
    schedule: Schedule,
    /// What the other jobs leave.
    free: Timeline,
}

impl Explainer<'_> {
    fn why_it_waits(&self, next: Option<IndexedSegment>) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let profiles = &job.work.stages[0].profiles;
        let starts_in = next.map(|segment| segment.start - now);
        let obstacle =
            profiles.iter().map(|profile| self.obstacle(job.work.need(profile.config))).min();
        let is_dear =
            self.is_dearer_now_than(self.schedule.segments.iter().map(IndexedSegment::time));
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

    fn why_it_runs(&self, segment: IndexedSegment) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let (task, stage, need) = (job.task, &job.work.stages[0], job.work.need(segment.config));
        if job.pinned.is_none() && self.obstacle(need) == Some(Obstacle::Ceiling) {
            return Reason::AboveCeiling;
        } else if task.deadline.is_some() && !task.forecast.length_known {
            return Reason::UnknownLength;
        } else if task.rigid {
            return Reason::Rigid;
        }
        let step_s = |config| stage.profile(config).map_or(f64::INFINITY, |profile| profile.step_s);
        let is_faster = |config| step_s(config) < step_s(segment.config);
        let faster = stage.profiles.iter().filter(|profile| is_faster(profile.config));
        let obstacle = faster.map(|profile| self.obstacle(job.work.need(profile.config))).min();
        let speeds_up = self.schedule.segments.iter().find(|later| is_faster(later.config));

        if let Some(Some(by)) = obstacle {
            Reason::HeldBack {
                by,
                running: true,
                changes_in: speeds_up.map(|later| later.start - now),
            }
        } else if self.schedule.finish.is_none() && task.forecast.length_known {
            Reason::CannotFinish { running: true }
        } else if self.snapshot.rate.is_some() && !task.urgent {
            self.why_at_this_price(speeds_up, obstacle.is_some())
        } else if obstacle.is_some() {
            Reason::ResizeNotWorthIt
        } else if job.work.configs.iter().any(|config| config.need.milli_gpus > need.milli_gpus) {
            Reason::MoreWouldNotHelp
        } else {
            Reason::Fastest
        }
    }

    fn why_at_this_price(
        &self,
        speeds_up: Option<&IndexedSegment>,
        could_be_faster: bool,
    ) -> Reason {
        let (now, deadline) = (self.snapshot.now, self.job.task.deadline);
        let estimated = self.rests_on_estimate();
        let known_until = Some(self.snapshot.rate_known_until).filter(|&at| at < Instant::NEVER);
        let outlook = now..known_until.max(self.schedule.finish).max(deadline).unwrap_or(now);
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

    /// What prevents taking `need` now. A limit counts before the other jobs, since without it they
    /// might have finished or be elsewhere.
    fn obstacle(&self, need: Need) -> Option<Obstacle> {
        let short = self
            .free
            .constraints()
            .iter()
            .filter(|constraint| constraint.of(need) > constraint.free[0].max(0));
        let obstacles: Vec<_> = short
            .map(|constraint| match constraint.measure {
                Measure::GpuGroup(_) => Obstacle::OtherJobs,
                _ if constraint.is_ceiling => Obstacle::Ceiling,
                _ => Obstacle::Restriction,
            })
            .collect();
        [Obstacle::Restriction, Obstacle::Ceiling, Obstacle::OtherJobs]
            .into_iter()
            .find(|obstacle| obstacles.contains(obstacle))
    }

    fn is_dearer_now_than(&self, times: impl IntoIterator<Item = Range<Instant>>) -> bool {
        let Some(rate) = self.snapshot.rate.as_ref().filter(|_| !self.job.task.urgent) else {
            return false;
        };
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
            .max(self.schedule.finish)
            .is_some_and(|end| end > self.snapshot.rate_known_until)
    }
}
