//! Which ranks a shrinking job gives up.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Host, Slot};

/// Chooses `how_many` of a job's `slots`, as ascending indices, so that whole nodes come free.
///
/// Slots on closed hosts and unusable devices go first. Among equals the last ranks go, so that
/// rank 0 stays.
pub fn surplus(hosts: &[Host], slots: &[Slot], how_many: usize) -> Vec<usize> {
    let (mut chosen, sound): (Vec<_>, Vec<_>) =
        (0..slots.len()).rev().partition(|&rank| !is_sound(hosts, slots[rank]));
    chosen.truncate(how_many);

    let mut by_host =
        sound.into_iter().into_group_map_by(|&rank| slots[rank].host).into_values().collect_vec();
    while chosen.len() < how_many {
        let wanted = how_many - chosen.len();
        let next = by_host.iter().position_min_by_key(|ranks| {
            let shared = hosts[slots[ranks[0]].host].ranks() > ranks.len();
            (ranks.len() > wanted, shared, ranks.len(), Reverse(ranks[0]))
        });
        let Some(next) = next else { break };
        chosen.extend(by_host.swap_remove(next).into_iter().take(wanted));
    }
    chosen.sort_unstable();
    chosen
}

fn is_sound(hosts: &[Host], slot: Slot) -> bool {
    let Some(host) = hosts.get(slot.host).filter(|host| host.open) else { return false };
    slot.device.is_none_or(|index| host.devices.get(index).is_some_and(|device| device.usable))
}
