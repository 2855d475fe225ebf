//! The cost search.

use std::collections::BTreeMap;

use super::{
    EarliestFinish, Plan, Policy, Settings, Snapshot, Stretch, Task, Way, broken_promises,
};
use crate::{GpuType, Gpus, Instant, JobId, Span, Steps};

/// Ebbtide's scheduler.
#[derive(Clone, Debug, Default)]
pub struct CostSearch {
    settings: Settings,
}

impl CostSearch {
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }
}

impl Policy for CostSearch {
    fn admit(&self, snapshot: &Snapshot, job: JobId) -> Result<Plan, EarliestFinish> {
        let plan = self.repair(snapshot);
        let before = broken_promises(snapshot, &snapshot.plan);
        if broken_promises(snapshot, &plan).iter().all(|id| *id != job && before.contains(id)) {
            Ok(plan)
        } else {
            Err(EarliestFinish(plan.finish(job)))
        }
    }

    fn repair(&self, snapshot: &Snapshot) -> Plan {
        let pools = snapshot.pools.iter();
        let mut free: BTreeMap<_, _> =
            pools.map(|pool| (pool.gpu_type.clone(), pool.capacity.clone())).collect();
        let mut tasks: Vec<_> = snapshot.tasks.iter().collect();
        tasks.sort_by_key(|task| (task.running.is_none(), task.deadline.unwrap_or(Instant::NEVER)));
        let mut plan = Plan::default();
        for task in tasks {
            let ways = task.forecast.phases.iter().take(1).flat_map(|phase| &phase.ways);
            let held = task.running.as_ref().map(|held| &held.allotment);
            let ways = ways.filter(|way| held.is_none_or(|held| *held == way.allotment));
            let fits =
                ways.filter_map(|way| Some((earliest(snapshot.now, task, way, &free)?, way)));
            if let Some((stretch, way)) = fits.min_by_key(|(stretch, _)| stretch.end) {
                if let Some(free) = free.get_mut(&way.allotment.gpu_type) {
                    free.update(stretch.start, stretch.end, |gpus| gpus - way.gpus);
                }
                plan.set(task.id, vec![stretch]);
            }
        }
        plan
    }

    fn search(&self, snapshot: &Snapshot) -> Plan {
        self.repair(snapshot)
    }
}

fn earliest(
    now: Instant,
    task: &Task,
    way: &Way,
    free: &BTreeMap<GpuType, Steps<Gpus>>,
) -> Option<Stretch> {
    let (mut done, mut work) = (task.steps_done, Span::from_millis(1));
    for phase in &task.forecast.phases {
        let way = phase.ways.iter().find(|other| other.allotment == way.allotment)?;
        work += Span::from_secs_f64((phase.steps - done).max(0.0) * way.step_s);
        done = (done - phase.steps).max(0.0);
    }
    let mut start = if task.running.is_some() { now } else { now.max(task.not_before) };
    let free = free.get(&way.allotment.gpu_type)?;
    for (_, until, gpus) in free.pieces(start, Instant::NEVER) {
        let held = task.running.as_ref().filter(|_| start == now);
        let end = held.map_or(start + way.restart, |held| held.working_from.max(now)) + work;
        if gpus < way.gpus {
            start = until.max(task.not_before);
        } else if end <= until {
            return Some(Stretch { start, end, allotment: way.allotment.clone() });
        }
    }
    None
}
