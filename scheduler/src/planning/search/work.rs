//! What a job has left to do, the shapes it can take, and how far some legs get it.

use std::ops::Range;

use super::timeline::{Need, microwatts};
use crate::planning::{Allotment, Configuration, Snapshot, Task};
use crate::{Gpus, Instant, Span, Watts};

/// A set of shapes must fit the bits of a `u64`.
const MAX_SHAPES: usize = 64;
/// Beyond the time that it takes, a restart is charged this many times that time again...
const FEE_PER_RESTART: f64 = 1.0;
/// ...and this share of the job's remaining work, since no profile knows all that it costs.
const FEE_PER_WORK: f64 = 0.001;

/// An allotment, and the most that it takes in any stage.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a> {
    pub allotment: &'a Allotment,
    pub need: Need,
}

/// How one shape does one stage.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub shape: usize,
    pub step_s: f64,
    /// Above idle.
    pub watts: f64,
    pub restart: Span,
    /// The seconds of running that each start is charged to keep the job from flapping.
    pub fee_s: f64,
}

/// What is left of a phase.
#[derive(Clone, Debug)]
pub struct Stage {
    pub steps: f64,
    pub paces: Vec<Pace>,
}

impl Stage {
    pub fn pace(&self, shape: usize) -> Option<&Pace> {
        self.paces.iter().find(|pace| pace.shape == shape)
    }

    /// Zero if nothing can run the stage.
    pub fn fastest_step_s(&self) -> f64 {
        self.paces.iter().map(|pace| pace.step_s).reduce(f64::min).unwrap_or(0.0)
    }
}

/// A stretch, in terms of the job's shapes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leg {
    pub start: Instant,
    pub end: Instant,
    pub shape: usize,
}

impl Leg {
    pub fn time(&self) -> Range<Instant> {
        self.start..self.end
    }
}

/// Where a job stands at an instant.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub at: Instant,
    pub stage: usize,
    /// Left in that stage.
    pub steps: f64,
    /// The shape that it can carry on with, and when that shape's restart is over.
    pub held: Option<(usize, Instant)>,
}

impl Cursor {
    /// If `leg` goes on with what is held, when the restart of that is over.
    pub fn carrying_on(&self, leg: &Leg) -> Option<Instant> {
        self.held.filter(|held| held.0 == leg.shape && self.at == leg.start).map(|held| held.1)
    }
}

#[derive(Clone, Debug)]
pub struct Work<'a> {
    pub shapes: Vec<Shape<'a>>,
    pub stages: Vec<Stage>,
}

impl<'a> Work<'a> {
    /// `peaks` is the most that each pool ever offers.
    pub fn of(task: &'a Task, snapshot: &Snapshot, peaks: &[Gpus]) -> Self {
        let phases = &task.forecast.phases;
        let configurations: usize = phases.iter().map(|phase| phase.configurations.len()).sum();
        let shapes = Vec::with_capacity(configurations.min(MAX_SHAPES));
        let mut work = Self { shapes, stages: Vec::with_capacity(phases.len()) };
        let mut done = task.steps_done;
        for (index, phase) in phases.iter().enumerate() {
            let steps = phase.steps - done;
            done = (-steps).max(0.0);
            if steps <= 0.0 && index + 1 < phases.len() {
                continue;
            }
            let steps = steps.max(f64::MIN_POSITIVE);
            let pace = |way| work.add(way, steps, task.rigid, snapshot, peaks);
            let mut paces = Vec::with_capacity(phase.configurations.len().min(MAX_SHAPES));
            if configurations > MAX_SHAPES {
                paces.extend(
                    thin_out(&phase.configurations, task, snapshot, peaks)
                        .into_iter()
                        .filter_map(pace),
                );
            } else {
                paces.extend(phase.configurations.iter().filter_map(pace));
            }
            work.stages.push(Stage { steps, paces });
        }
        if work.stages.is_empty() {
            work.stages.push(Stage { steps: 1.0, paces: Vec::new() });
        }
        work
    }

    fn add(
        &mut self,
        way: &'a Configuration,
        steps: f64,
        rigid: bool,
        snapshot: &Snapshot,
        peaks: &[Gpus],
    ) -> Option<Pace> {
        let pool = pool_of(way, snapshot);
        if way.gpus > pool.map_or(Gpus::ZERO, |pool| peaks[pool]) || !way.step_s.is_finite() {
            return None;
        }
        let idle =
            pool.map_or(Watts(0.0), |pool| snapshot.gpu_groups[pool].idle * way.gpus.as_f64());
        let need =
            Need { pool, milli_gpus: way.gpus.milli(), microwatts: microwatts(way.watts - idle) };
        let shape = self.shape_of(&way.allotment).unwrap_or(self.shapes.len());
        match self.shapes.get_mut(shape) {
            Some(Shape { need: most, .. }) => {
                most.milli_gpus = most.milli_gpus.max(need.milli_gpus);
                most.microwatts = most.microwatts.max(need.microwatts);
            }
            None if shape < MAX_SHAPES => {
                self.shapes.push(Shape { allotment: &way.allotment, need })
            }
            None => return None,
        }
        let step_s = way.step_s.max(1e-12);
        let fee_s = FEE_PER_RESTART * way.restart.secs() + FEE_PER_WORK * steps * step_s;
        Some(Pace {
            shape,
            step_s,
            // Without any known draw, a job should still prefer cheap hours.
            watts: (way.watts - idle).0.max(1e-3 * f64::from(way.allotment.size.max(1))),
            restart: way.restart,
            fee_s: if rigid { 0.0 } else { fee_s },
        })
    }

    pub fn shape_of(&self, allotment: &Allotment) -> Option<usize> {
        let alike = |shape: &Shape| {
            shape.allotment.size == allotment.size && shape.allotment.gpu_type == allotment.gpu_type
        };
        self.shapes.iter().position(alike)
    }

    pub fn need(&self, shape: usize) -> Need {
        self.shapes[shape].need
    }

    pub fn is_done(&self, cursor: &Cursor) -> bool {
        cursor.stage == self.stages.len()
    }

    /// The stages from `cursor` on, each with the steps left in it.
    pub fn ahead(&self, cursor: &Cursor) -> impl Iterator<Item = (f64, &Stage)> + Clone {
        let first = cursor.steps;
        let stages = self.stages[cursor.stage..].iter().enumerate();
        stages.map(move |(index, stage)| (if index == 0 { first } else { stage.steps }, stage))
    }

    /// The least time in which the work from `cursor` on can be done, restarts aside.
    pub fn fastest_s(&self, cursor: &Cursor) -> f64 {
        self.ahead(cursor).map(|(steps, stage)| steps * stage.fastest_step_s()).sum()
    }

    /// The work from `cursor` on as a single step, for the shapes that can do all of it.
    pub fn blended(&self, cursor: &Cursor) -> Stage {
        let blend = |first: &Pace| {
            let (mut length, mut joules) = (Span::ZERO, 0.0);
            for (steps, stage) in self.ahead(cursor) {
                let pace = stage.pace(first.shape)?;
                let part = length_of(steps, pace);
                length += part;
                joules += part.secs() * pace.watts;
            }
            Some(Pace { step_s: length.secs(), watts: joules / length.secs(), ..*first })
        };
        let firsts = self.stages.get(cursor.stage).into_iter().flat_map(|stage| &stage.paces);
        Stage { steps: 1.0, paces: firsts.filter_map(blend).collect() }
    }

    /// When the stage at `cursor` would end if `leg` went on for long enough.
    pub fn stage_end(&self, cursor: &Cursor, leg: &Leg) -> Instant {
        let Some(pace) = self.stages[cursor.stage].pace(leg.shape) else { return leg.start };
        let working_from = cursor.carrying_on(leg).unwrap_or(leg.start + pace.restart);
        working_from.max(leg.start) + length_of(cursor.steps, pace)
    }

    /// Moves `cursor` along `leg` and returns how far the leg is of use: it ends early when the
    /// work does, or at a stage that its shape cannot run. `ran` hears of each stage's part.
    pub fn run(
        &self,
        cursor: &mut Cursor,
        leg: Leg,
        mut ran: impl FnMut(&Pace, Range<Instant>),
    ) -> Instant {
        let mut working_from = cursor.carrying_on(&leg);
        let mut at = leg.start;
        while at < leg.end
            && let Some(pace) =
                self.stages.get(cursor.stage).and_then(|stage| stage.pace(leg.shape))
        {
            let working = at.max(*working_from.get_or_insert(at + pace.restart));
            let done_at = working + length_of(cursor.steps, pace);
            let until = done_at.min(leg.end);
            if done_at <= leg.end && done_at < Instant::NEVER {
                cursor.stage += 1;
                cursor.steps = self.stages.get(cursor.stage).map_or(0.0, |stage| stage.steps);
            } else {
                cursor.steps -= (until - working).secs().max(0.0) / pace.step_s;
            }
            ran(pace, at..until);
            at = until;
        }
        if at > leg.start {
            cursor.at = at;
            cursor.held = working_from.map(|from| (leg.shape, from));
        }
        at
    }
}

/// No work takes no time at all, so that every leg has a length.
pub fn length_of(steps: f64, pace: &Pace) -> Span {
    Span::from_secs_f64(steps * pace.step_s).max(Span::from_millis(1))
}

fn pool_of(way: &Configuration, snapshot: &Snapshot) -> Option<usize> {
    snapshot.gpu_groups.iter().position(|pool| pool.gpu_type == way.allotment.gpu_type)
}

/// Of very many sizes, those in use, each pool's largest, and a geometric series below it.
fn thin_out<'a>(
    configurations: &'a [Configuration],
    task: &Task,
    snapshot: &Snapshot,
    peaks: &[Gpus],
) -> Vec<&'a Configuration> {
    let planned = snapshot.plan.segments(task.id).iter().map(|stretch| &stretch.allotment);
    let in_use: Vec<_> = task.running.iter().map(|held| &held.allotment).chain(planned).collect();
    let mut kept: Vec<_> =
        configurations.iter().filter(|way| in_use.contains(&&way.allotment)).collect();
    let mut others: Vec<_> = configurations
        .iter()
        .filter(|way| !in_use.contains(&&way.allotment))
        .map(|way| (pool_of(way, snapshot), way))
        .filter(|(pool, way)| way.gpus <= pool.map_or(Gpus::ZERO, |pool| peaks[pool]))
        .collect();
    others.sort_by_key(|(pool, way)| (*pool, way.allotment.size));

    let spaced = |ratio: f64| {
        others.chunk_by(|a, b| a.0 == b.0).flat_map(move |pool| {
            let mut next = 0.0;
            pool.iter().enumerate().filter_map(move |(index, &(_, way))| {
                let size = f64::from(way.allotment.size);
                (size >= next || index + 1 == pool.len()).then(|| {
                    next = size * ratio;
                    way
                })
            })
        })
    };
    let ratio = [1.0, 1.1, 1.2, 1.4, 2.0].into_iter().find(|&ratio| spaced(ratio).count() <= 48);
    kept.extend(spaced(ratio.unwrap_or(4.0)));
    kept
}
