//! Which nodes to keep as they are, for the multi-GPU jobs to come.

use std::cmp::Reverse;
use std::iter::successors;
use std::ops::RangeBounds;

use itertools::Itertools;

use super::history::RequestHistory;
use super::{Host, Strategy, load};
use crate::Gpus;

/// Until the requests show otherwise, jobs that need over half of the largest node are taken to
/// ask for this part of all GPUs.
const PRESUMED_LARGE: f64 = 0.05;
/// The same for jobs of half that size, of a quarter, and so on.
const PRESUMED_SMALLER: f64 = 0.01;

/// For each host, how strongly it is reserved: 0 for most, and more for those to be used last. Any
/// job gets a reserved host once nothing else fits.
pub fn reserve(hosts: &[Host], history: &RequestHistory, strategy: Strategy) -> Vec<u32> {
    let mut levels = vec![0; hosts.len()];
    let largest = hosts.iter().map(|host| host.devices.len()).max().unwrap_or(0) as u32;
    if largest < 2 || strategy.is_baseline() {
        return levels;
    }
    let open = || hosts.iter().enumerate().filter(|(_, host)| host.open);

    // This does not shrink as the cluster fills, because a node in use may never be empty again.
    let [.., all_gpus] = load::total(hosts, load::capacity);
    let large = largest / 2 + 1;
    let wanted = jobs_to_expect(history, large.., largest, PRESUMED_LARGE, all_gpus);
    let empty = open().filter(|(_, host)| host.is_empty() && host.gpus() >= Gpus::whole(large));
    let kept = empty.k_largest_relaxed_by_key(wanted, |&(i, h)| (h.gpus(), h.cpus, h.memory, i));
    // The largest can stand in for any other, so they go last.
    let last_to_go = kept.len().div_ceil(3) as u32;
    for ((index, _), place) in kept.zip(0..) {
        levels[index] = 2 + last_to_go.saturating_sub(place);
    }

    // An even load leaves every node too full for a job of middling size, which would then break
    // into an empty one.
    if strategy == Strategy::Balance {
        let [.., free_gpus] = load::total(hosts, load::free);
        for size in successors(Some(largest / 2), |size| Some(size / 2)).take_while(|&s| s > 1) {
            let wanted =
                jobs_to_expect(history, size / 2 + 1..=size, size, PRESUMED_SMALLER, free_gpus);
            let in_use =
                open().filter(|&(i, host)| host.booked_gpus() > Gpus::ZERO && levels[i] == 0);
            let roomy = in_use.map(|(i, host)| (whole_gpus(host), Reverse(host.free_cpus()), i));
            for (.., index) in roomy.filter(|room| room.0 >= size).k_smallest_relaxed(wanted) {
                levels[index] = 1;
            }
        }
    }
    levels
}

fn whole_gpus(host: &Host) -> u32 {
    host.devices.iter().filter(|device| device.free() == Gpus::ONE).count() as u32
}

/// How many jobs of so many `ranks`, counted as jobs of `size`, may come while `gpus` are given
/// out: their expected number and one standard deviation.
fn jobs_to_expect(
    history: &RequestHistory,
    ranks: impl RangeBounds<u32>,
    size: u32,
    presumed: f64,
    gpus: f64,
) -> usize {
    let [seen, could_have_been] =
        [history.gpus_asked(ranks), history.gpus_asked(..)].map(|gpus| gpus / f64::from(size));
    // Such jobs are rare, so the presumption gives way only as far as chance cannot explain their
    // count. A count's square root has a standard deviation of a half; this allows three.
    let [least, max] = [-1.5, 1.5]
        .map(|error| ((seen + 1.0).sqrt() + error).max(0.0).powi(2) / could_have_been.max(1.0));
    let expected = presumed.clamp(least, max) * gpus / f64::from(size);
    (expected + expected.sqrt()) as usize
}
