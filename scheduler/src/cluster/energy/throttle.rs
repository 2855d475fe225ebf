//! Lowering GPUs' power limits, where that saves a rigid job from being stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cluster::{Job, Nodes, View};
use crate::planning::{Allotment, Configuration, Forecast, Snapshot, Task};
use crate::{GpuNeed, JobId, Watts};

/// The power limit of each of a throttled job's devices.
pub type Caps = BTreeMap<JobId, Watts>;

/// Keeps rounding from leaving the sum a hair above the limit.
const CUSHION: Watts = Watts(0.5);

/// Chooses the caps, and shows the planner the jobs as they run under them.
pub fn throttle(view: View, snapshot: &mut Snapshot) -> Caps {
    let caps = caps_for(view, snapshot).unwrap_or_default();
    for task in &mut snapshot.tasks {
        if let Some(&cap) = caps.get(&task.id) {
            task.forecast = Arc::new(capped(&task.forecast, cap));
        }
    }
    caps
}

/// `None` if the running rigid jobs fit as they are, or would not even when throttled.
fn caps_for(view: View, snapshot: &Snapshot) -> Option<Caps> {
    let limit = snapshot.restrictions.power.at(snapshot.now)?;
    let rigid = snapshot.tasks.iter().filter(|task| task.rigid);
    let rigid: Vec<_> =
        rigid.filter_map(|task| Some((task.id, current_configuration(task)?))).collect();
    let vacant = snapshot.gpu_groups.iter().map(|group| {
        let configs =
            rigid.iter().filter(|(_, config)| config.allotment.gpu_type == group.gpu_type);
        let vacant = group.capacity.at(snapshot.now) - configs.map(|(_, config)| config.gpus).sum();
        group.idle * vacant.as_f64().max(0.0)
    });
    let draw: Watts = vacant.chain(rigid.iter().map(|(_, config)| config.watts)).sum();
    let excess = Some(draw - limit).filter(|excess| excess.0 > 0.0)? + CUSHION;
    let headrooms: Vec<_> = (rigid.iter())
        .filter_map(|&(id, config)| {
            let least = min_power_limit(view.jobs.get(id)?, view.nodes)? * config.gpus.as_f64();
            (config.watts > least).then_some((id, config, config.watts - least))
        })
        .collect();
    let part = excess.0 / headrooms.iter().map(|(.., headroom)| headroom.0).sum::<f64>();
    let caps = headrooms.iter().map(|&(id, config, headroom)| {
        (id, (config.watts - headroom * part) * config.gpus.as_f64().recip())
    });
    (0.0..=1.0).contains(&part).then(|| caps.collect())
}

/// The lowest limit that all of the job's devices take. A shared device is never throttled.
fn min_power_limit(job: &Job, nodes: &Nodes) -> Option<Watts> {
    let mut slots = job.group.wanted().flat_map(|worker| nodes.slots(worker));
    let least = slots.try_fold(0.0, |most: f64, slot| {
        let device = &nodes.all()[slot.host].inventory.devices[slot.device?];
        Some(most.max(device.min_power_limit?.0))
    });
    least.map(Watts).filter(|_| job.spec.demand.gpu == GpuNeed::Whole)
}

fn current_configuration(task: &Task) -> Option<&Configuration> {
    peak_configuration(&task.forecast, &task.running.as_ref()?.allotment)
}

/// The configuration on `allotment` that draws the most, in any of the job's phases.
pub fn peak_configuration<'a>(
    forecast: &'a Forecast,
    allotment: &Allotment,
) -> Option<&'a Configuration> {
    let configs = forecast.phases.iter().flat_map(|phase| &phase.configurations);
    configs
        .filter(|config| config.allotment == *allotment)
        .max_by(|a, b| a.watts.0.total_cmp(&b.watts.0))
}

/// Speed falls by less than power does, so this errs on the late side.
fn capped(forecast: &Forecast, cap: Watts) -> Forecast {
    let mut forecast = forecast.clone();
    for config in forecast.phases.iter_mut().flat_map(|phase| &mut phase.configurations) {
        let allowed = cap * config.gpus.as_f64();
        if config.watts > allowed && allowed.0 > 0.0 {
            (config.step_s, config.watts) = (config.step_s * config.watts.0 / allowed.0, allowed);
        }
    }
    forecast
}
