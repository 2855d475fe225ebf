//! Lowering GPUs' power limits, where that saves a rigid job from being stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Cluster, Job, Node};
use crate::planning::{Allotment, Configuration, Forecast, Snapshot, Task};
use crate::{DeviceId, GpuNeed, JobId, Watts};

/// The power limit of each of a throttled job's devices.
pub(super) type Caps = BTreeMap<JobId, Watts>;

/// Keeps rounding from leaving the sum a hair above the limit.
const CUSHION: Watts = Watts(0.5);

impl Cluster {
    /// The power limits that should be set on a node.
    pub fn power_limits<'a>(
        &'a self,
        node: &'a Node,
    ) -> impl Iterator<Item = (&'a DeviceId, Watts)> {
        let capped = node.bindings.iter().filter_map(|(id, t)| Some((t, *self.caps.get(&id.job)?)));
        capped.flat_map(|(binding, cap)| binding.slots.iter().flatten().map(move |id| (id, cap)))
    }

    /// Chooses the caps, and shows the planner the jobs as they run under them.
    pub(super) fn throttle(&self, snapshot: &mut Snapshot) -> Caps {
        let caps = self.caps_for(snapshot).unwrap_or_default();
        for task in &mut snapshot.tasks {
            if let Some(&cap) = caps.get(&task.id) {
                task.forecast = Arc::new(capped(&task.forecast, cap));
            }
        }
        caps
    }

    pub(super) fn set_caps(&mut self, caps: Caps) {
        if caps != self.caps {
            let jobs = caps.keys().chain(self.caps.keys()).filter_map(|id| self.jobs.get(id));
            self.effects.orders.extend(jobs.flat_map(Job::workers).map(|w| w.node.clone()));
            self.caps = caps;
        }
    }

    /// `None` if the running rigid jobs fit as they are, or would not even when throttled.
    fn caps_for(&self, snapshot: &Snapshot) -> Option<Caps> {
        let limit = snapshot.restrictions.power.at(snapshot.now)?;
        let rigid = snapshot.tasks.iter().filter(|task| task.rigid);
        let rigid: Vec<_> = rigid.filter_map(|task| Some((task.id, current_way(task)?))).collect();
        let pools = snapshot.gpu_groups.iter().map(|pool| {
            let ways = rigid.iter().filter(|(_, way)| way.allotment.gpu_type == pool.gpu_type);
            let vacant = pool.capacity.at(snapshot.now) - ways.map(|(_, way)| way.gpus).sum();
            pool.idle * vacant.as_f64().max(0.0)
        });
        let draw: Watts = pools.chain(rigid.iter().map(|(_, way)| way.watts)).sum();
        let excess = Some(draw - limit).filter(|excess| excess.0 > 0.0)? + CUSHION;
        let headrooms: Vec<_> = (rigid.iter())
            .filter_map(|&(id, way)| {
                let least = self.least_settable(self.jobs.get(&id)?)? * way.gpus.as_f64();
                (way.watts > least).then_some((id, way, way.watts - least))
            })
            .collect();
        let part = excess.0 / headrooms.iter().map(|(.., headroom)| headroom.0).sum::<f64>();
        let caps = headrooms.iter().map(|&(id, way, headroom)| {
            (id, (way.watts - headroom * part) * way.gpus.as_f64().recip())
        });
        (0.0..=1.0).contains(&part).then(|| caps.collect())
    }

    /// The lowest limit that all of the job's devices take. A shared device is never throttled.
    fn least_settable(&self, job: &Job) -> Option<Watts> {
        let mut seats = job.group.wanted().flat_map(|worker| self.fleet.seats(worker));
        let least = seats.try_fold(0.0, |most: f64, seat| {
            let device = &self.fleet.nodes()[seat.host].inventory.devices[seat.device?];
            Some(most.max(device.least_settable?.0))
        });
        least.map(Watts).filter(|_| job.spec.demand.gpu == GpuNeed::Whole)
    }
}

fn current_way(task: &Task) -> Option<&Configuration> {
    hungriest_way(task, &task.running.as_ref()?.allotment)
}

/// The way on `allotment` that draws the most, in any of the job's phases.
pub(super) fn hungriest_way<'a>(
    task: &'a Task,
    allotment: &Allotment,
) -> Option<&'a Configuration> {
    let ways = task.forecast.phases.iter().flat_map(|phase| &phase.configurations);
    ways.filter(|way| way.allotment == *allotment).max_by(|a, b| a.watts.0.total_cmp(&b.watts.0))
}

/// Speed falls by less than power does, so this errs on the late side.
fn capped(forecast: &Forecast, cap: Watts) -> Forecast {
    let mut forecast = forecast.clone();
    for way in forecast.phases.iter_mut().flat_map(|phase| &mut phase.configurations) {
        let allowed = cap * way.gpus.as_f64();
        if way.watts > allowed && allowed.0 > 0.0 {
            (way.step_s, way.watts) = (way.step_s * way.watts.0 / allowed.0, allowed);
        }
    }
    forecast
}
