//! Reads reasons and the budget off the plan in force, when somebody asks.
//!
//! A reason is a counterfactual: the job is taken out of the plan, and what then keeps it from
//! starting or growing now is the constraint that binds. One noted when the job was scheduled would
//! turn false as soon as the search moved another job.

use std::ops::Range;

use super::candidate::Candidate;
use super::job::SearchJob;
use super::layout::{Hosts, Ranks, ranks};
use super::peak::Surcharge;
use super::problem::Problem;
use super::schedule::{Goal, JobScheduler, Schedule};
use super::timeline::{Constraint, Measure, Timeline, UpTo};
use super::work::{IndexedSegment, length_of};
use crate::planning::{Obstacle, Reason, Settings, Snapshot};
use crate::{Cpus, Demand, Gpus, Instant, JobId, Mib, Span, Steps};

/// One rate counts as lower than another if it is so by this share.
const NOTICEABLE: f64 = 0.02;

/// Why the snapshot's plan gives `job` what it does now.
pub fn reason(snapshot: &Snapshot, settings: &Settings, job: JobId) -> Reason {
    let Some(index) = snapshot.tasks.iter().position(|task| task.id == job) else {
        return Reason::NoDevices;
    };
    let problem = Problem::new(snapshot, settings);
    let mut candidate = Candidate::as_planned(&problem);
    // A repair would let a running job carry on, but a plan that gives it nothing stops it.
    let is_planned = !snapshot.plan.segments(job).is_empty();
    let schedule = Some(candidate.take(index)).filter(|_| is_planned).unwrap_or_default();
    let (job, hosts) = (&problem.jobs[index], hosts_without(snapshot, job));
    let explainer = Explainer { snapshot, job, schedule, free: &candidate.timeline, hosts };
    match job.pinned.first().or(explainer.schedule.segments.first()).copied() {
        Some(segment) if segment.start <= snapshot.now => explainer.why_it_runs(segment),
        next => {
            let soonest =
                JobScheduler::new(&problem, explainer.free, index).schedule(Goal::Soonest);
            let reason = explainer.why_it_waits(next, &soonest, problem.surcharge);
            explainer.deciding(reason, &problem, index)
        }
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

fn hosts_without(snapshot: &Snapshot, job: JobId) -> Option<Hosts<'_>> {
    let (plan, mut hosts) = (&snapshot.plan, Hosts::new(snapshot));
    snapshot.hosts.first()?;
    for task in snapshot.tasks.iter().filter(|task| task.id != job) {
        for (segment, planned) in plan.segments(task.id).iter().zip(plan.slots(task.id)) {
            let running =
                task.running.as_ref().filter(|it| it.has_begun(segment, planned, snapshot.now));
            let slots = running.map_or(planned, |it| it.slots.as_ref()).map(|it| hosts.find(it));
            hosts.book(&(segment.start..segment.end), &task.demand, &slots.unwrap_or_default());
        }
    }
    Some(hosts)
}

struct Explainer<'a> {
    snapshot: &'a Snapshot,
    job: &'a SearchJob<'a>,
    schedule: Schedule,
    /// What the other jobs leave.
    free: &'a Timeline,
    hosts: Option<Hosts<'a>>,
}

impl Explainer<'_> {
    /// What is in a job's way now need not be why it waits. This asks what the search would decide
    /// for it without the other jobs, at the shadow prices that the plan has recorded.
    fn deciding(&self, reason: Reason, problem: &Problem, index: usize) -> Reason {
        let (now, Some(next)) = (self.snapshot.now, self.schedule.segments.first()) else {
            return reason;
        };
        match (reason, &problem.price_model) {
            (Reason::HeldBack { by, changes_in: Some(lasts), .. }, Some(_))
                if !is_limit(by) && now + lasts < next.start =>
            {
                let empty = Timeline::of(self.snapshot);
                let alone = JobScheduler::new(problem, &empty, index);
                let (chosen, soonest) =
                    (alone.schedule(Goal::OwnCost), alone.schedule(Goal::Soonest));
                let rates =
                    self.mean_rate(&soonest.segments).zip(self.mean_rate(&self.schedule.segments));
                let saves = rates.filter(|&(at_once, then)| is_lower(then, at_once));
                let would_wait = soonest.runs_by(now) && !chosen.runs_by(now + lasts);
                saves.filter(|_| would_wait).map_or(reason, |(at_once, then)| Reason::DearPower {
                    running: false,
                    now: at_once,
                    then,
                    cheaper_in: next.start - now,
                    estimated: self.rests_on_estimate(),
                })
            }
            (Reason::NoGain { starts_in }, Some(price_model)) => {
                let need = self.job.work.need(next.config);
                let charge = |at| price_model.charge_for_arrivals(at, need);
                let is_dearer_now = is_lower(charge(next.start), charge(now));
                if is_dearer_now { Reason::RoomForArrivals { starts_in } } else { reason }
            }
            _ => reason,
        }
    }

    fn why_it_waits(
        &self,
        next: Option<IndexedSegment>,
        soonest: &Schedule,
        surcharge: Option<Surcharge>,
    ) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let configs: Vec<_> = job.work.stages[0].profiles.iter().map(|it| it.config).collect();
        let Some(obstacle) = self.obstacle_to_all(&configs) else {
            return Reason::NoDevices;
        };
        let starts_in = next.map(|segment| segment.start - now);
        let rates = self.mean_rate(&soonest.segments).zip(self.mean_rate(&self.schedule.segments));
        let could_start_sooner =
            soonest.segments.first().zip(next).is_some_and(|(a, b)| a.start < b.start);
        let saves = rates.filter(|&(sooner, then)| could_start_sooner && is_lower(then, sooner));
        let raises_peak = surcharge.filter(|_| soonest.runs_by(now)).is_some_and(|it| {
            is_lower(self.surcharge_on(&self.schedule, it), self.surcharge_on(soonest, it))
        });
        let gap = job.task.rigid.then(|| self.gap()).flatten();
        match (obstacle, starts_in, saves) {
            (Some(by), ..) => {
                Reason::HeldBack { by, running: false, changes_in: self.lifts_in(by, &configs) }
            }
            (_, None, _) => Reason::CannotFinish { running: false },
            (_, Some(starts_in), _) if now + starts_in <= job.release => {
                Reason::NotYetFree { starts_in }
            }
            _ if let Some((closes, by)) = gap => Reason::NoGap { by, closes_in: closes - now },
            (_, Some(cheaper_in), Some((now, then))) => Reason::DearPower {
                running: false,
                now,
                then,
                cheaper_in,
                estimated: self.rests_on_estimate(),
            },
            (_, Some(starts_in), _) if raises_peak => Reason::RaisesPeak { starts_in },
            (_, Some(starts_in), _)
                if !could_start_sooner
                    || next.is_some_and(|it| self.obstacle(it.config, now).is_some()) =>
            {
                Reason::AwaitingBetterGpus { starts_in }
            }
            (_, Some(starts_in), _) => Reason::NoGain { starts_in },
        }
    }

    fn why_it_runs(&self, segment: IndexedSegment) -> Reason {
        let (job, now) = (self.job, self.snapshot.now);
        let (task, stage, need) = (job.task, &job.work.stages[0], job.work.need(segment.config));
        if job.pinned.is_empty() && self.obstacle(segment.config, now) == Some(Obstacle::Ceiling) {
            return Reason::AboveCeiling;
        } else if task.deadline.is_some() && !task.forecast.length_known {
            return Reason::UnknownLength;
        } else if task.rigid {
            return Reason::Rigid;
        }
        let step_s = |config| stage.profile(config).map_or(f64::INFINITY, |profile| profile.step_s);
        let is_faster = |&config: &usize| step_s(config) < step_s(segment.config);
        let faster: Vec<_> = stage.profiles.iter().map(|it| it.config).filter(is_faster).collect();
        let obstacle = self.obstacle_to_all(&faster);
        let speeds_up = self.schedule.segments.iter().find(|later| is_faster(&later.config));
        let is_damped =
            faster.iter().all(|&config| !job.may_take(&IndexedSegment { config, ..segment }));
        let damped_until =
            job.allowed.as_ref().filter(|_| is_damped).and_then(|it| it.next_change(now));

        if let Some(Some(by)) = obstacle {
            Reason::HeldBack { by, running: true, changes_in: self.lifts_in(by, &faster) }
        } else if self.schedule.finish.is_none() && task.forecast.length_known {
            Reason::CannotFinish { running: true }
        } else if let Some(until) = damped_until {
            Reason::Damped { grows_in: until - now }
        } else if let Some(rate) = self.rate() {
            self.why_at_this_rate(rate, speeds_up, obstacle.is_some())
        } else if obstacle.is_some() {
            Reason::ResizeNotWorthIt
        } else if job.work.configs.iter().any(|config| config.need.milli_gpus > need.milli_gpus) {
            Reason::MoreWouldNotHelp
        } else {
            Reason::Fastest
        }
    }

    fn why_at_this_rate(
        &self,
        rate: &Steps<f64>,
        speeds_up: Option<&IndexedSegment>,
        could_be_faster: bool,
    ) -> Reason {
        let (at, estimated) = (self.snapshot.now, self.rests_on_estimate());
        let deadline = self.job.task.deadline;
        let due = deadline.unwrap_or(self.job.due).max(self.schedule.finish.unwrap_or(at));
        let (now, due_in) = (rate.at(at), due - at);
        let lowest = rate.pieces(at, due).map(|(.., rate)| rate).fold(now, f64::min);
        let later = speeds_up.and_then(|it| Some((it.start - at, self.mean_rate(&[*it])?)));
        if let Some((cheaper_in, then)) = later.filter(|&(_, then)| is_lower(then, now)) {
            Reason::DearPower { running: true, now, then, cheaper_in, estimated }
        } else if is_lower(lowest, now) {
            Reason::CannotWait { now, lowest, has_deadline: deadline.is_some(), due_in }
        } else if could_be_faster {
            Reason::Thrifty { estimated }
        } else {
            Reason::CheapPower { now, due_in, estimated }
        }
    }

    /// `None` without `configs`. What stops only the larger sizes of a type is not to blame, and
    /// nor is a limit that leaves room for one.
    fn obstacle_to_all(&self, configs: &[usize]) -> Option<Option<Obstacle>> {
        let needs = || configs.iter().map(|&config| self.job.work.need(config));
        let smallest = configs.iter().zip(needs()).filter(|(_, need)| {
            needs().all(|other| other.group != need.group || other.milli_gpus >= need.milli_gpus)
        });
        let obstacles = smallest.map(|(&config, _)| self.obstacle(config, self.snapshot.now));
        obstacles.min_by_key(|&it| (it.is_some_and(is_limit), it))
    }

    /// What prevents taking a configuration at an instant. A limit counts before the other jobs,
    /// since without it they might have finished or be elsewhere.
    fn obstacle(&self, config: usize, at: Instant) -> Option<Obstacle> {
        let by_count =
            self.shortages(config, at).min_by_key(|&it| (it != Obstacle::Restriction, it));
        by_count.or_else(|| self.obstacle_on_nodes(config, &moment(at)))
    }

    /// Each count that leaves too little for a configuration at an instant.
    fn shortages(&self, config: usize, at: Instant) -> impl Iterator<Item = Obstacle> {
        let (need, interval) = (self.job.work.need(config), self.free.intervals(&moment(at)).start);
        let is_short = move |it: &&Constraint| {
            it.binds(UpTo::Ceiling) && it.of(need) > it.free[interval].max(0)
        };
        self.free.constraints().iter().filter(is_short).map(obstacle_of)
    }

    fn obstacle_on_nodes(&self, config: usize, time: &Range<Instant>) -> Option<Obstacle> {
        let (hosts, ranks) = (self.hosts.as_ref()?, ranks(self.job, config));
        let fits = |demand: &Demand| hosts.choose(time, Ranks { demand, ..ranks }, &[]).is_some();
        let without_memory = Demand { memory: Mib(0), ..ranks.demand.clone() };
        Some(match () {
            () if fits(ranks.demand) => return None,
            () if fits(&without_memory) => Obstacle::Memory,
            () if fits(&Demand { cpus: Cpus::ZERO, ..without_memory }) => Obstacle::Cpus,
            () => Obstacle::Scattered,
        })
    }

    /// The instants after now at which an obstacle may come or go.
    fn changes(&self) -> Vec<Instant> {
        let mut changes: Vec<_> =
            (1..self.free.interval_count()).map(|it| self.free.span(it).start).collect();
        changes.extend(self.hosts.iter().flat_map(|hosts| hosts.changes(self.snapshot.now)));
        changes.sort_unstable();
        changes.dedup();
        changes
    }

    /// When `by` no longer stands in the way of all `configs`.
    fn lifts_in(&self, by: Obstacle, configs: &[usize]) -> Option<Span> {
        let now = self.snapshot.now;
        let stopped: Vec<_> =
            configs.iter().filter(|&&it| self.obstacle(it, now) == Some(by)).collect();
        let is_gone = |&at: &Instant| {
            stopped.iter().any(|&&config| {
                if is_limit(by) {
                    self.shortages(config, at).all(|it| it != by)
                } else {
                    self.shortages(config, at).all(is_limit)
                        && self.obstacle_on_nodes(config, &moment(at)).is_none()
                }
            })
        };
        self.changes().into_iter().find(is_gone).map(|at| at - now)
    }

    /// If a rigid job that started now would be cut short in every configuration: how far the best
    /// one gets, and what ends it.
    fn gap(&self) -> Option<(Instant, Obstacle)> {
        let (now, changes) = (self.snapshot.now, self.changes());
        let ends = self.job.work.blended(&self.job.origin).profiles.into_iter().map(|profile| {
            let end = now + profile.restart + length_of(1.0, &profile);
            let mut times =
                std::iter::once(now).chain(changes.iter().copied()).take_while(|&at| at < end);
            times.find_map(|at| {
                let on_the_same_slots =
                    || self.obstacle_on_nodes(profile.config, &(now..at + Span::from_millis(1)));
                Some((at, self.obstacle(profile.config, at).or_else(on_the_same_slots)?))
            })
        });
        ends.collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    fn rate(&self) -> Option<&Steps<f64>> {
        self.snapshot.rate.as_deref().filter(|_| !self.job.task.urgent)
    }

    /// Weighted by the segments' draw.
    fn mean_rate(&self, segments: &[IndexedSegment]) -> Option<f64> {
        let (rate, mut energy, mut cost) = (self.rate()?, 0.0, 0.0);
        for segment in segments {
            let draw = self.job.work.need(segment.config).microwatts.max(1) as f64;
            for (start, end, rate) in rate.pieces(segment.start, segment.end) {
                energy += (end - start).secs() * draw;
                cost += (end - start).secs() * draw * rate;
            }
        }
        (energy > 0.0).then(|| cost / energy)
    }

    fn surcharge_on(&self, schedule: &Schedule, surcharge: Surcharge) -> f64 {
        let on_segment = |segment: &IndexedSegment| {
            let (time, need) = (segment.time(), self.job.work.need(segment.config));
            let added = |interval| surcharge.added_by(self.free.below_peak(interval), need);
            self.free
                .intervals(&time)
                .map(|it| added(it) * self.free.overlap(it, &time))
                .sum::<f64>()
        };
        schedule.segments.iter().map(on_segment).sum()
    }

    fn rests_on_estimate(&self) -> bool {
        let end = self.job.task.deadline.max(self.schedule.finish);
        end.is_some_and(|end| end > self.snapshot.rate_known_until)
    }
}

fn moment(at: Instant) -> Range<Instant> {
    at..at + Span::from_millis(1)
}

fn is_limit(obstacle: Obstacle) -> bool {
    obstacle <= Obstacle::Restriction
}

fn is_lower(rate: f64, than: f64) -> bool {
    rate + NOTICEABLE * rate.abs() < than
}

fn obstacle_of(constraint: &Constraint) -> Obstacle {
    match constraint.measure {
        Measure::GpuGroup(_) => Obstacle::OtherJobs,
        Measure::Memory => Obstacle::Memory,
        Measure::Cpus => Obstacle::Cpus,
        _ if constraint.is_for_promises => Obstacle::OtherJobs,
        _ if constraint.is_ceiling => Obstacle::Ceiling,
        _ => Obstacle::Restriction,
    }
}
