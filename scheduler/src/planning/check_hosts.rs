//! Accepts or rejects a plan's slots. Like the rest of the checker, it shares no code with the search.

use std::collections::HashMap;

use itertools::Itertools;

use super::{NodeSlot, Plan, PlannedHost, Segment, Slots, Snapshot, Task, Violation};
use crate::{GpuNeed, Instant, JobId, NodeName};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Resource {
    Cpus,
    Memory,
    Device(usize),
}

/// From an instant on, so much more is used. The flag is whether that is by a plan, and no fact yet.
type Change = (Instant, i128, bool);

/// `starts` replace the slots that the plan has for those jobs now.
pub fn check_hosts(
    snapshot: &Snapshot,
    plan: &Plan,
    starts: &[(JobId, Slots)],
) -> Result<(), Violation> {
    let hosts: HashMap<_, _> = snapshot.hosts.iter().map(|host| (&host.name, host)).collect();
    let (now, mut changes) = (snapshot.now, HashMap::<(&NodeName, Resource), Vec<Change>>::new());
    for task in snapshot.tasks.iter().filter(|_| !hosts.is_empty()) {
        let segments = plan.segments(task.id).iter().zip(plan.slots(task.id));
        for (segment, planned) in segments.filter(|(segment, _)| segment.end > now) {
            let running = task.running.as_ref().filter(|it| it.has_begun(segment, planned, now));
            let start = starts.iter().find(|(job, _)| *job == task.id && segment.start <= now);
            let slots = match running {
                Some(running) => running.slots.as_ref(),
                None => start.map(|(_, slots)| slots).or(planned),
            };
            let Some(slots) = slots else { continue };
            if running.is_none() && !are_suitable(&hosts, task, segment, slots) {
                return Err(Violation::UnsuitableSlots(task.id));
            }
            for NodeSlot { node, device } in slots.iter() {
                let Some(PlannedHost { host, .. }) = hosts.get(node) else { continue };
                let share = device.and_then(|index| {
                    let share = task.demand.gpu.share_of(host.devices.get(index)?.memory)?;
                    Some((Resource::Device(index), i128::from(share.milli())))
                });
                let cpus = (Resource::Cpus, i128::from(task.demand.cpus.milli()));
                let uses = [cpus, (Resource::Memory, task.demand.memory.0.into())]
                    .into_iter()
                    .chain(share);
                for (resource, amount) in uses.filter(|&(_, amount)| amount > 0) {
                    let is_planned = running.is_none();
                    let ends = [
                        (segment.start.max(now), amount, is_planned),
                        (segment.end, -amount, is_planned),
                    ];
                    changes.entry((node, resource)).or_default().extend(ends);
                }
            }
        }
    }
    let overbooked = changes.into_iter().filter_map(|((node, resource), mut changes)| {
        let host = &hosts[node].host;
        let capacity = match resource {
            Resource::Cpus => i128::from(host.cpus.milli()),
            Resource::Memory => host.memory.0.into(),
            Resource::Device(index) => host.devices[index].free().milli().into(),
        };
        changes.sort_unstable();
        let (mut used, mut planned) = (0, 0);
        let (at, ..) = changes.into_iter().find(|&(_, amount, is_planned)| {
            (used, planned) = (used + amount, planned + if is_planned { amount } else { 0 });
            amount > 0 && planned > 0 && used > capacity
        })?;
        Some((at, node))
    });
    overbooked
        .min()
        .map_or(Ok(()), |(at, node)| Err(Violation::NodeOverbooked { node: node.clone(), at }))
}

fn are_suitable(
    hosts: &HashMap<&NodeName, &PlannedHost>,
    task: &Task,
    segment: &Segment,
    slots: &[NodeSlot],
) -> bool {
    let suits = |slot: &NodeSlot| {
        let PlannedHost { host, until, .. } = hosts.get(&slot.node)?;
        let lasts = segment.start < *until && (!task.rigid || segment.end <= *until);
        let has_device = match slot.device {
            None => task.demand.gpu == GpuNeed::None,
            Some(index) => {
                let device = host.devices.get(index)?;
                device.gpu_type == segment.allotment.gpu_type
                    && task.demand.gpu.share_of(device.memory).is_some()
            }
        };
        Some(host.open && lasts && has_device)
    };
    slots.len() == segment.allotment.size as usize
        && slots.iter().all(|slot| suits(slot) == Some(true))
        && slots.iter().filter(|slot| slot.device.is_some()).all_unique()
        && (!task.demand.one_node || slots.iter().map(|slot| &slot.node).all_equal())
}
