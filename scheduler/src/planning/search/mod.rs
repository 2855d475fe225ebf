//! The cost search.
//!
//! A [`Problem`] is a snapshot prepared for searching, and a [`Draft`] gives each of its jobs a
//! route. Admission, repair and search all change drafts with the same router and compare them by
//! the same [`cost::Cost`].

mod admission;
mod cost;
mod draft;
mod explain;
mod improve;
mod job;
mod problem;
mod queue;
mod repair;
mod route;
mod tariff;
mod timeline;
mod work;

use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

pub use explain::{budget, reason};

use self::admission::{Bars, earliest_promise};
use self::cost::Duty;
use self::draft::Draft;
use self::problem::Problem;
use self::tariff::Tariff;
use super::{EarliestFinish, Plan, Policy, Settings, Snapshot, Task, broken_promises};
use crate::{Instant, JobId};

/// The work that each part of a search may do, in units of a few nanoseconds.
const COMPACTION_WORK: f64 = 2e7;
const REBUILD_WORK: f64 = 8e7;
const EXCHANGE_WORK: f64 = 1e7;

/// Ebbtide's scheduler.
#[derive(Clone, Debug, Default)]
pub struct CostSearch {
    settings: Settings,
}

/// The nodes that one search's branch and bound visited, and how many each rule pruned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub nodes: u64,
    pub predict_optimum: u64,
    pub lower_bound: u64,
    pub relative_position: u64,
    pub constraint: u64,
}

/// What a search leaves in its plan for the next one to start from.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Memory {
    searched_at: Option<Instant>,
    tariff: Option<Arc<Tariff>>,
    pub tally: Tally,
}

impl Memory {
    fn has_seen(&self, task: &Task) -> bool {
        self.searched_at.is_some_and(|at| task.submitted <= at)
    }
}

impl CostSearch {
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }
}

impl Policy for CostSearch {
    fn admit(&self, snapshot: &Snapshot, id: JobId) -> Result<Plan, EarliestFinish> {
        let job =
            snapshot.tasks.iter().position(|task| task.id == id).ok_or(EarliestFinish(None))?;
        let mut problem = Problem::new(snapshot, &self.settings);
        let mut draft = Draft::inherited(&problem);
        if problem.jobs[job].duty != Duty::Promise {
            // With no length to go by, all that can be promised is to run it soon.
            draft.take(job);
            draft.hurry(job);
            let plan = draft.to_plan();
            let refused = broken_promises(snapshot, &plan).contains(&id);
            return if refused { Err(EarliestFinish(plan.finish(id))) } else { Ok(plan) };
        }
        draft.rescue(|other| other != job);
        let bars = Bars::of(&draft).with(job, problem.jobs[job].due);
        match draft.making_room(job, &bars) {
            Some(draft) => Ok(draft.to_plan()),
            None => Err(EarliestFinish(earliest_promise(&mut problem, job))),
        }
    }

    fn repair(&self, snapshot: &Snapshot) -> Plan {
        Draft::repaired(&Problem::new(snapshot, &self.settings)).to_plan()
    }

    fn search(&self, snapshot: &Snapshot) -> Plan {
        let mut problem = Problem::new(snapshot, &self.settings);
        if let Some(tariff) = &mut problem.tariff {
            tariff.settle(snapshot, &self.settings, &problem.jobs, &problem.room);
        }
        let problem = &problem;
        let mut random = ChaCha8Rng::seed_from_u64(self.settings.seed);
        random.set_stream(snapshot.now.millis().cast_unsigned());
        let mut tally = Tally::default();

        let mut draft = Draft::repaired(problem);
        draft.compact(problem.allow_exactly(COMPACTION_WORK * self.settings.effort.max(1.0)));
        let wishes = draft.wishes(problem.allow(COMPACTION_WORK));
        let all_content = wishes.len() == problem.open_jobs().count()
            && !wishes.iter().any(|wish| draft.is_short_of(wish))
            && draft.cost().excess == 0.0;
        if !all_content {
            draft.rebuild(problem.allow(REBUILD_WORK));
            draft.requeue(&mut random, &mut tally);
            draft.exchange(&wishes, &mut random, problem.allow(EXCHANGE_WORK));
            draft.yield_to_ceiling();
        }
        let tariff = problem.tariff.clone().map(Arc::new);
        draft.to_plan().remembering(Memory { searched_at: Some(snapshot.now), tariff, tally })
    }
}
