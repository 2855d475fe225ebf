//! What a job has left to do, the configurations it can take, and how far some segments get it.

use std::ops::Range;

use itertools::Itertools;

use super::timeline::{Need, amount, microwatts};
use crate::planning::{Allotment, Configuration, Snapshot, Task};
use crate::{Gpus, Instant, Span, Watts};

/// A set of configurations must fit the bits of a `u64`.
const MAX_CONFIGS: usize = 64;
/// The switching cost of a start, on top of the restart itself, is this many times the restart
/// time.
const SWITCHING_COST_PER_RESTART: f64 = 1.0;
/// It also has this share of the job's remaining work, since no profile knows all that a restart
/// costs.
const SWITCHING_COST_PER_WORK: f64 = 0.001;
/// That part is at most this share of a time limit, or a long job would find no start worth making.
const MAX_SWITCHING_COST_PER_TERM: f64 = 0.1;

/// An allotment, and the most that it takes in any stage.
#[derive(Clone, Copy, Debug)]
pub struct JobConfig<'a> {
    pub allotment: &'a Allotment,
    pub need: Need,
}

/// The speed, draw and restart time of one configuration in one stage.
#[derive(Clone, Copy, Debug)]
pub struct ConfigProfile {
    pub config: usize,
    pub step_s: f64,
    /// Above idle.
    pub watts: f64,
    pub restart: Span,
    /// The switching cost: seconds of running that each start is charged, to keep the job from
    /// flapping.
    pub switching_cost_s: f64,
}

/// What is left of a phase.
#[derive(Clone, Debug)]
pub struct Stage {
    pub steps: f64,
    pub profiles: Vec<ConfigProfile>,
}

impl Stage {
    pub fn profile(&self, config: usize) -> Option<&ConfigProfile> {
        self.profiles.iter().find(|profile| profile.config == config)
    }

    /// Zero if nothing can run the stage.
    pub fn fastest_step_s(&self) -> f64 {
        self.profiles.iter().map(|profile| profile.step_s).reduce(f64::min).unwrap_or(0.0)
    }
}

/// A segment that names its configuration by an index into [`RemainingWork::configs`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IndexedSegment {
    pub start: Instant,
    pub end: Instant,
    pub config: usize,
}

impl IndexedSegment {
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
    /// The configuration that it can carry on with, and when that configuration's restart is over.
    pub held: Option<(usize, Instant)>,
}

impl Cursor {
    /// If `segment` goes on with what is held, when the restart of that is over.
    pub fn carrying_on(&self, segment: &IndexedSegment) -> Option<Instant> {
        self.held
            .filter(|held| held.0 == segment.config && self.at == segment.start)
            .map(|held| held.1)
    }
}

#[derive(Clone, Debug)]
pub struct RemainingWork<'a> {
    pub configs: Vec<JobConfig<'a>>,
    pub stages: Vec<Stage>,
}

impl<'a> RemainingWork<'a> {
    /// `peaks` is the most that each GPU group ever offers.
    pub fn of(task: &'a Task, snapshot: &Snapshot, peaks: &[Gpus]) -> Self {
        let phases = &task.forecast.phases;
        let configurations: usize = phases.iter().map(|phase| phase.configurations.len()).sum();
        let configs = Vec::with_capacity(configurations.min(MAX_CONFIGS));
        let mut work = Self { configs, stages: Vec::with_capacity(phases.len()) };
        let mut done = task.steps_done;
        for (index, phase) in phases.iter().enumerate() {
            let steps = phase.steps - done;
            done = (-steps).max(0.0);
            if steps <= 0.0 && index + 1 < phases.len() {
                continue;
            }
            let steps = steps.max(f64::MIN_POSITIVE);
            let profile = |configuration| work.add(configuration, steps, task, snapshot, peaks);
            let mut profiles = Vec::with_capacity(phase.configurations.len().min(MAX_CONFIGS));
            if configurations > MAX_CONFIGS {
                profiles.extend(
                    thin_out(&phase.configurations, task, snapshot, peaks)
                        .into_iter()
                        .filter_map(profile),
                );
            } else {
                profiles.extend(phase.configurations.iter().filter_map(profile));
            }
            work.stages.push(Stage { steps, profiles });
        }
        if work.stages.is_empty() {
            work.stages.push(Stage { steps: 1.0, profiles: Vec::new() });
        }
        work
    }

    fn add(
        &mut self,
        configuration: &'a Configuration,
        steps: f64,
        task: &Task,
        snapshot: &Snapshot,
        peaks: &[Gpus],
    ) -> Option<ConfigProfile> {
        let group = group_of(configuration, snapshot);
        if configuration.gpus > group.map_or(Gpus::ZERO, |group| peaks[group])
            || !configuration.step_s.is_finite()
        {
            return None;
        }
        let idle = group.map_or(Watts(0.0), |group| {
            snapshot.gpu_groups[group].idle * configuration.gpus.as_f64()
        });
        let size = i64::from(configuration.allotment.size);
        let need = Need {
            group,
            milli_gpus: configuration.gpus.milli(),
            microwatts: microwatts(configuration.watts - idle),
            milli_cpus: task.demand.cpus.milli() * size,
            memory_mib: amount(task.demand.memory) * size,
            is_promised: false,
        };
        let config = self.config_of(&configuration.allotment).unwrap_or(self.configs.len());
        match self.configs.get_mut(config) {
            Some(JobConfig { need: max, .. }) => {
                max.milli_gpus = max.milli_gpus.max(need.milli_gpus);
                max.microwatts = max.microwatts.max(need.microwatts);
            }
            None if config < MAX_CONFIGS => {
                self.configs.push(JobConfig { allotment: &configuration.allotment, need })
            }
            None => return None,
        }
        let step_s = configuration.step_s.max(1e-12);
        let term_s =
            group.map_or(f64::INFINITY, |it| longest_term_s(snapshot, it, configuration.gpus));
        let switching_cost_s = SWITCHING_COST_PER_RESTART * configuration.restart.secs()
            + (SWITCHING_COST_PER_WORK * steps * step_s).min(MAX_SWITCHING_COST_PER_TERM * term_s);
        Some(ConfigProfile {
            config,
            step_s,
            // Without any known draw, a job should still prefer cheap hours.
            watts: (configuration.watts - idle)
                .0
                .max(1e-3 * f64::from(configuration.allotment.size.max(1))),
            restart: configuration.restart,
            switching_cost_s: if task.rigid { 0.0 } else { switching_cost_s },
        })
    }

    pub fn config_of(&self, allotment: &Allotment) -> Option<usize> {
        let alike = |config: &JobConfig| {
            config.allotment.size == allotment.size
                && config.allotment.gpu_type == allotment.gpu_type
        };
        self.configs.iter().position(alike)
    }

    pub fn need(&self, config: usize) -> Need {
        self.configs[config].need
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

    /// The work from `cursor` on as a single step, for the configurations that can do all of it.
    pub fn blended(&self, cursor: &Cursor) -> Stage {
        let blend = |first: &ConfigProfile| {
            let (mut length, mut joules) = (Span::ZERO, 0.0);
            for (steps, stage) in self.ahead(cursor) {
                let profile = stage.profile(first.config)?;
                let part = length_of(steps, profile);
                length += part;
                joules += part.secs() * profile.watts;
            }
            Some(ConfigProfile { step_s: length.secs(), watts: joules / length.secs(), ..*first })
        };
        let firsts = self.stages.get(cursor.stage).into_iter().flat_map(|stage| &stage.profiles);
        Stage { steps: 1.0, profiles: firsts.filter_map(blend).collect() }
    }

    /// When the stage at `cursor` would end if `segment` went on for long enough.
    pub fn stage_end(&self, cursor: &Cursor, segment: &IndexedSegment) -> Instant {
        let Some(profile) = self.stages[cursor.stage].profile(segment.config) else {
            return segment.start;
        };
        let working_from = cursor.carrying_on(segment).unwrap_or(segment.start + profile.restart);
        working_from.max(segment.start) + length_of(cursor.steps, profile)
    }

    /// Moves `cursor` along `segment` and returns how far the segment is of use: it ends early when
    /// the work does, or at a stage that its configuration cannot run. `ran` is called with each
    /// stage's part.
    pub fn run(
        &self,
        cursor: &mut Cursor,
        segment: IndexedSegment,
        mut ran: impl FnMut(&ConfigProfile, Range<Instant>),
    ) -> Instant {
        let mut working_from = cursor.carrying_on(&segment);
        let mut at = segment.start;
        while at < segment.end
            && let Some(profile) =
                self.stages.get(cursor.stage).and_then(|stage| stage.profile(segment.config))
        {
            let working = at.max(*working_from.get_or_insert(at + profile.restart));
            let done_at = working + length_of(cursor.steps, profile);
            let until = done_at.min(segment.end);
            if done_at <= segment.end && done_at < Instant::NEVER {
                cursor.stage += 1;
                cursor.steps = self.stages.get(cursor.stage).map_or(0.0, |stage| stage.steps);
            } else {
                cursor.steps -= (until - working).secs().max(0.0) / profile.step_s;
            }
            ran(profile, at..until);
            at = until;
        }
        if at > segment.start {
            cursor.at = at;
            cursor.held = working_from.map(|from| (segment.config, from));
        }
        at
    }
}

/// At least a millisecond, so that every segment has a length.
pub fn length_of(steps: f64, profile: &ConfigProfile) -> Span {
    Span::from_secs_f64(steps * profile.step_s).max(Span::from_millis(1))
}

/// The longer of the next two spells in which a group has `gpus`. The first may be nearly over.
fn longest_term_s(snapshot: &Snapshot, group: usize, gpus: Gpus) -> f64 {
    let pieces = snapshot.gpu_groups[group].capacity.pieces(snapshot.now, Instant::NEVER);
    let terms = pieces.filter(|piece| piece.2 >= gpus).map(|(start, end, _)| (start, end));
    let terms = terms.coalesce(|a, b| if a.1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
    terms.take(2).map(|(start, end)| (end - start).secs()).fold(0.0, f64::max)
}

fn group_of(configuration: &Configuration, snapshot: &Snapshot) -> Option<usize> {
    snapshot.gpu_groups.iter().position(|group| group.gpu_type == configuration.allotment.gpu_type)
}

/// Of very many sizes, those in use, each GPU group's largest, and a geometric series below it.
fn thin_out<'a>(
    configurations: &'a [Configuration],
    task: &Task,
    snapshot: &Snapshot,
    peaks: &[Gpus],
) -> Vec<&'a Configuration> {
    let planned = snapshot.plan.segments(task.id).iter().map(|segment| &segment.allotment);
    let in_use: Vec<_> = task.running.iter().map(|held| &held.allotment).chain(planned).collect();
    let mut kept: Vec<_> = configurations
        .iter()
        .filter(|configuration| in_use.contains(&&configuration.allotment))
        .collect();
    let mut others: Vec<_> = configurations
        .iter()
        .filter(|configuration| !in_use.contains(&&configuration.allotment))
        .map(|configuration| (group_of(configuration, snapshot), configuration))
        .filter(|(group, configuration)| {
            configuration.gpus <= group.map_or(Gpus::ZERO, |group| peaks[group])
        })
        .collect();
    others.sort_by_key(|(group, configuration)| (*group, configuration.allotment.size));

    let spaced = |ratio: f64| {
        others.chunk_by(|a, b| a.0 == b.0).flat_map(move |group| {
            let mut next = 0.0;
            group.iter().enumerate().filter_map(move |(index, &(_, configuration))| {
                let size = f64::from(configuration.allotment.size);
                (size >= next || index + 1 == group.len()).then(|| {
                    next = size * ratio;
                    configuration
                })
            })
        })
    };
    let ratio = [1.0, 1.1, 1.2, 1.4, 2.0].into_iter().find(|&ratio| spaced(ratio).count() <= 48);
    kept.extend(spaced(ratio.unwrap_or(4.0)));
    kept
}
