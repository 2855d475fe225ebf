//! Which ranks a shrinking job gives up.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Host, Slot};

/// Chooses `how_many` of a job's `seats`, as ascending indices, so that whole nodes come free.
///
/// Seats on closed hosts and unusable devices go first. Among equals the last ranks go, so that
/// rank 0 stays.
pub fn surplus(hosts: &[Host], seats: &[Slot], how_many: usize) -> Vec<usize> {
    let (mut chosen, sound): (Vec<_>, Vec<_>) =
        (0..seats.len()).rev().partition(|&rank| !is_sound(hosts, seats[rank]));
    chosen.truncate(how_many);

    let mut by_host =
        sound.into_iter().into_group_map_by(|&rank| seats[rank].host).into_values().collect_vec();
    while chosen.len() < how_many {
        let wanted = how_many - chosen.len();
        let next = by_host.iter().position_min_by_key(|ranks| {
            let shared = hosts[seats[ranks[0]].host].ranks() > ranks.len();
            (ranks.len() > wanted, shared, ranks.len(), Reverse(ranks[0]))
        });
        let Some(next) = next else { break };
        chosen.extend(by_host.swap_remove(next).into_iter().take(wanted));
    }
    chosen.sort_unstable();
    chosen
}

fn is_sound(hosts: &[Host], seat: Slot) -> bool {
    let Some(host) = hosts.get(seat.host).filter(|host| host.open) else { return false };
    seat.device.is_none_or(|index| host.devices.get(index).is_some_and(|device| device.usable))
}
