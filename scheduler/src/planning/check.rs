//! Accepts or rejects a plan. It shares no code with the search, so that it can catch its mistakes.

use super::{Allotment, Configuration, Plan, Segment, Snapshot, Task, check_hosts};
use crate::{GpuType, Gpus, Instant, JobId, NodeName, Span, Watts};

/// What rounding to milliseconds may add up to in one job.
const ROUNDING: Span = Span::from_millis(5);
const ROUNDING_WATTS: f64 = 1e-3;

/// Why a plan cannot be carried out.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Violation {
    #[error("job {0} has segments that are empty, overlap or are out of order")]
    Disordered(JobId),
    #[error("job {0} starts before it may")]
    TooEarly(JobId),
    #[error("job {job} cannot run on {size} {gpu_type}")]
    NoSuchConfiguration { job: JobId, gpu_type: GpuType, size: u32 },
    #[error("rigid job {0} is resized or interrupted without need")]
    RigidBroken(JobId),
    #[error("job {0} ends before its work is done")]
    WorkUndone(JobId),
    #[error("more {gpu_type} are in use at {at} than there are")]
    OverCapacity { gpu_type: GpuType, at: Instant },
    #[error("the restriction on GPUs is exceeded at {0}")]
    OverGpuLimit(Instant),
    #[error("the restriction on power is exceeded at {0}")]
    OverPowerLimit(Instant),
    #[error("a promise counts on the end of a job whose length is unknown")]
    CountsOnUnknownEnd,
    #[error("job {0} is given slots that it cannot use")]
    UnsuitableSlots(JobId),
    #[error("more of node {node} is in use at {at} than it has")]
    NodeOverbooked { node: NodeName, at: Instant },
}

/// Checks all that `plan` holds for the snapshot's tasks from now on.
pub fn check(snapshot: &Snapshot, plan: &Plan) -> Result<(), Violation> {
    // Exactly first: a phase that is rounded to its end shifts all that follows it.
    let replay_task = |task| {
        replay(snapshot.now, WorkLeft::of(task, Span::ZERO), plan)
            .or_else(|_| replay(snapshot.now, WorkLeft::of(task, ROUNDING), plan))
    };
    let replays = snapshot.tasks.iter().map(replay_task).collect::<Result<Vec<_>, _>>()?;
    within_limits(snapshot, replays.iter().flat_map(|replay| &replay.uses))?;

    // A running rigid job may be stopped only where the running rigid jobs alone do not fit.
    let rigid = || snapshot.tasks.iter().zip(&replays).filter(|(task, _)| task.rigid);
    for (task, stop) in rigid().filter_map(|(task, replay)| Some((task, replay.stop.as_ref()?))) {
        let held = rigid().flat_map(|(peer, replay)| replay.uses.iter().map(move |it| (peer, it)));
        let held = held.filter(|(_, used)| used.carries_on && used.end > stop.start);
        let peers: Vec<_> = held.map(|(peer, used)| as_reserved(peer, used)).collect();
        let widest = as_reserved(task, stop);
        let is_evicted = task.running.as_ref().is_some_and(|it| it.evicted_at <= stop.start);
        if !is_evicted && within_limits(snapshot, peers.iter().chain([&widest])).is_ok() {
            return Err(Violation::RigidBroken(task.id));
        }
    }
    check_hosts(snapshot, plan, &[])?;
    promises_fit_beside_unknown_lengths(snapshot, plan, &replays)
}

/// The promised jobs must also fit if no running rigid job of unknown length ends when planned.
fn promises_fit_beside_unknown_lengths(
    snapshot: &Snapshot,
    plan: &Plan,
    replays: &[JobUses],
) -> Result<(), Violation> {
    let all = || snapshot.tasks.iter().zip(replays);
    let overruns = all().filter_map(|(task, replay)| {
        let end = task.running.as_ref()?.may_last_until?;
        let last = replay.uses.last().filter(|last| last.carries_on && last.end < end)?;
        plan.finish(task.id).map(|_| Use { start: last.end, end, ..*last })
    });
    let overruns: Vec<_> = overruns.collect();
    let uses = || all().flat_map(|(task, replay)| replay.uses.iter().map(move |used| (task, used)));
    let is_pinned = |(task, used): &(&Task, &Use)| task.rigid && used.carries_on;
    let is_promised = |(task, _): &(&Task, &Use)| task.promised && task.forecast.length_known;
    let pinned = uses().filter(is_pinned).map(|it| it.1).chain(&overruns);
    if overruns.is_empty() || within_limits(snapshot, pinned.clone()).is_err() {
        return Ok(());
    }
    let promised = uses().filter(|it| is_promised(it) && !is_pinned(it)).map(|it| it.1);
    within_limits(snapshot, pinned.chain(promised)).map_err(|_| Violation::CountsOnUnknownEnd)
}

/// The promised jobs that `plan` does not finish by their deadlines. For a job of unknown length
/// it is enough to run before then.
pub fn broken_promises(snapshot: &Snapshot, plan: &Plan) -> Vec<JobId> {
    let broken = |task: &&Task| {
        let decisive = if task.forecast.length_known {
            plan.finish(task.id)
        } else {
            let next = plan.segments(task.id).iter().find(|segment| segment.end > snapshot.now);
            next.map(|segment| segment.start.max(snapshot.now))
        };
        task.promised && task.deadline.is_some_and(|due| decisive.is_none_or(|at| at > due))
    };
    snapshot.tasks.iter().filter(broken).map(|task| task.id).collect()
}

/// A time in which a job runs in one configuration.
#[derive(Clone, Copy)]
struct Use<'a> {
    start: Instant,
    end: Instant,
    configuration: &'a Configuration,
    carries_on: bool,
}

struct JobUses<'a> {
    uses: Vec<Use<'a>>,
    /// What a running job would have used in the moment after it is first stopped with work left.
    stop: Option<Use<'a>>,
}

fn replay<'a>(now: Instant, mut work: WorkLeft<'a>, plan: &Plan) -> Result<JobUses<'a>, Violation> {
    let task = work.task;
    let mut uses = Vec::new();
    let (mut free_from, mut starts) = (now, 0);
    let denied = |work: &WorkLeft<'a>, at| {
        let devices = task.running.as_ref()?.allotment.under(None);
        let configuration = work.configuration(&devices).filter(|_| !work.is_done())?;
        Some(Use { start: at, end: at + ROUNDING, configuration, carries_on: true })
    };
    let mut stop = denied(&work, now);

    for segment in plan.segments(task.id).iter().filter(|segment| segment.end > now) {
        let start = segment.start.max(now);
        if start < free_from || segment.end <= start {
            return Err(Violation::Disordered(task.id));
        }
        // A rigid job has further segments on its devices where its power limit changes.
        let goes_on = start == now || task.rigid && starts == 0 && start == free_from;
        free_from = segment.end;
        let held = task.running.as_ref();
        let held = held.filter(|held| goes_on && held.allotment.has_devices_of(&segment.allotment));
        if held.is_none() && start < task.not_before {
            return Err(Violation::TooEarly(task.id));
        }
        starts += usize::from(held.is_none());
        work.run(segment, start, held.map(|held| held.working_from), &mut uses)?;
        if held.is_some() {
            stop = denied(&work, segment.end);
        }
    }
    if task.rigid && starts > 1 {
        return Err(Violation::RigidBroken(task.id));
    }
    if plan.finish(task.id).is_some() && !work.is_done() {
        return Err(Violation::WorkUndone(task.id));
    }
    Ok(JobUses { uses, stop })
}

/// A job reserves the highest draw that any of its phases has on the same allotment.
fn as_reserved<'a>(task: &'a Task, used: &Use<'a>) -> Use<'a> {
    let configurations = task.forecast.phases.iter().flat_map(|phase| &phase.configurations);
    let alike = configurations.filter(|other| other.allotment == used.configuration.allotment);
    let highest = alike.max_by(|a, b| a.watts.0.total_cmp(&b.watts.0));
    Use { configuration: highest.unwrap_or(used.configuration), ..*used }
}

/// What a job has left: some steps of one phase, and the phases after it.
struct WorkLeft<'a> {
    task: &'a Task,
    phase: usize,
    steps: f64,
    /// How far from a segment's end a phase may end and still count as ending with it.
    rounding: Span,
}

impl<'a> WorkLeft<'a> {
    fn of(task: &'a Task, rounding: Span) -> Self {
        let first = task.forecast.phases.first().map_or(0.0, |phase| phase.steps);
        let mut work = Self { task, phase: 0, steps: first - task.steps_done, rounding };
        work.enter_next_phase();
        work
    }

    fn enter_next_phase(&mut self) {
        while let Some(next) = self.task.forecast.phases.get(self.phase + 1)
            && self.steps <= 0.0
        {
            self.phase += 1;
            self.steps += next.steps;
        }
    }

    fn is_last_phase(&self) -> bool {
        self.phase + 1 >= self.task.forecast.phases.len()
    }

    fn is_done(&self) -> bool {
        self.is_last_phase() && self.steps <= 0.0
    }

    fn configuration(&self, allotment: &Allotment) -> Option<&'a Configuration> {
        let configurations = &self.task.forecast.phases.get(self.phase)?.configurations;
        configurations.iter().find(|configuration| configuration.allotment == *allotment)
    }

    fn run(
        &mut self,
        segment: &Segment,
        mut from: Instant,
        working_from: Option<Instant>,
        uses: &mut Vec<Use<'a>>,
    ) -> Result<(), Violation> {
        let carries_on = working_from.is_some();
        let mut working_from = working_from;
        loop {
            let configuration = self.configuration(&segment.allotment).ok_or_else(|| {
                Violation::NoSuchConfiguration {
                    job: self.task.id,
                    gpu_type: segment.allotment.gpu_type.clone(),
                    size: segment.allotment.size,
                }
            })?;
            let working = from.max(*working_from.get_or_insert(from + configuration.restart));
            let phase_end =
                working + Span::from_secs_f64(self.steps.max(0.0) * configuration.step_s);
            let stays = self.is_last_phase() || phase_end + self.rounding >= segment.end;
            let end = if stays { segment.end } else { phase_end };
            uses.push(Use { start: from, end, configuration, carries_on });
            if phase_end <= segment.end + self.rounding {
                self.steps = 0.0;
                self.enter_next_phase();
            } else {
                self.steps -= (end - working).secs().max(0.0) / configuration.step_s;
            }
            if stays {
                return Ok(());
            }
            from = end;
        }
    }
}

fn within_limits<'a>(
    snapshot: &Snapshot,
    uses: impl Iterator<Item = &'a Use<'a>>,
) -> Result<(), Violation> {
    let mut changes = Vec::new();
    for &Use { start, end, configuration, .. } in uses {
        let (gpu_type, gpus) = (&configuration.allotment.gpu_type, configuration.gpus);
        let group = snapshot.gpu_groups.iter().position(|group| group.gpu_type == *gpu_type);
        if group.is_none() && gpus > Gpus::ZERO {
            return Err(Violation::OverCapacity { gpu_type: gpu_type.clone(), at: start });
        }
        let idle = group.map_or(Watts(0.0), |it| snapshot.gpu_groups[it].idle * gpus.as_f64());
        let (gpus, watts) = (gpus.milli(), (configuration.watts - idle).0.max(0.0));
        changes.extend([(start, group, gpus, watts), (end, group, -gpus, -watts)]);
    }
    changes.sort_unstable_by_key(|change| change.0);

    let mut held = vec![0; snapshot.gpu_groups.len()];
    let mut above_idle = 0.0;
    for (index, &(at, group, gpus, watts)) in changes.iter().enumerate() {
        group.into_iter().for_each(|group| held[group] += gpus);
        above_idle += watts;
        if let Some(&(until, ..)) = changes.get(index + 1) {
            holds_throughout(snapshot, &held, above_idle, at, until)?;
        }
    }
    Ok(())
}

fn holds_throughout(
    snapshot: &Snapshot,
    held: &[i64],
    above_idle: f64,
    mut at: Instant,
    until: Instant,
) -> Result<(), Violation> {
    let limits = &snapshot.restrictions;
    while at < until {
        let mut idle = 0.0;
        for (group, &held) in snapshot.gpu_groups.iter().zip(held) {
            let capacity = group.capacity.at(at);
            if held > capacity.milli() {
                return Err(Violation::OverCapacity { gpu_type: group.gpu_type.clone(), at });
            }
            idle += group.idle.0 * capacity.as_f64();
        }
        if limits.gpus.at(at).is_some_and(|max| held.iter().sum::<i64>() > max.milli()) {
            return Err(Violation::OverGpuLimit(at));
        }
        // No plan can help a limit below the idle draw; it can only add nothing.
        let room = limits.power.at(at).map(|max| (max.0 - idle).max(0.0));
        if room.is_some_and(|room| above_idle > room + ROUNDING_WATTS) {
            return Err(Violation::OverPowerLimit(at));
        }
        let capacities = snapshot.gpu_groups.iter().map(|group| group.capacity.next_change(at));
        let changes = capacities.chain([limits.gpus.next_change(at), limits.power.next_change(at)]);
        at = changes.flatten().min().unwrap_or(until);
    }
    Ok(())
}
