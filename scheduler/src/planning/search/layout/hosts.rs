//! What is still free on each node over time, and where a segment's ranks could go.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use crate::placement::Slot;
use crate::planning::search::timeline::amount;
use crate::planning::{Allotment, NodeSlot, PlannedHost, Slots, Snapshot};
use crate::{Demand, GpuNeed, Instant, NodeName};

const CPUS: usize = 0;
const MEMORY: usize = 1;
const FIRST_DEVICE: usize = 2;

/// The ranks of one segment.
#[derive(Clone, Copy)]
pub struct Ranks<'a> {
    pub demand: &'a Demand,
    pub allotment: &'a Allotment,
    /// They need a node that lasts to their end.
    pub is_rigid: bool,
}

/// One node: for each interval of time, a row of its free CPUs, RAM and devices.
#[derive(Clone)]
struct HostTimeline {
    starts: Vec<Instant>,
    free: Vec<i64>,
    width: usize,
}

impl HostTimeline {
    fn new(PlannedHost { host, until, .. }: &PlannedHost) -> Self {
        let devices = host.devices.iter().map(|device| device.free().milli());
        let free =
            [host.cpus.milli(), amount(host.memory)].into_iter().chain(devices).collect_vec();
        let mut timeline = Self { starts: vec![Instant::DAWN], width: free.len(), free };
        timeline.split_at(*until);
        timeline
    }

    fn row(&self, index: usize) -> &[i64] {
        &self.free[index * self.width..][..self.width]
    }

    fn rows(&self, time: &Range<Instant>) -> Range<usize> {
        let first = self.starts.partition_point(|&start| start <= time.start).saturating_sub(1);
        first..self.starts.partition_point(|&start| start < time.end).max(first + 1)
    }

    /// What is free throughout `time`.
    fn least(&self, time: &Range<Instant>) -> Vec<i64> {
        let mut least = vec![i64::MAX; self.width];
        for row in self.rows(time) {
            least
                .iter_mut()
                .zip(self.row(row))
                .for_each(|(least, &free)| *least = free.min(*least));
        }
        least
    }

    fn split_at(&mut self, at: Instant) -> usize {
        let index = self.starts.partition_point(|&start| start < at);
        if at < Instant::NEVER && index > 0 && self.starts.get(index) != Some(&at) {
            let (row, place) = (self.row(index - 1).to_vec(), index * self.width);
            self.starts.insert(index, at);
            self.free.splice(place..place, row);
        }
        index
    }
}

#[derive(Clone)]
pub struct Hosts<'a> {
    specs: &'a [PlannedHost],
    timelines: Vec<HostTimeline>,
    indices: HashMap<&'a NodeName, usize>,
}

impl<'a> Hosts<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let specs = &snapshot.hosts[..];
        let indices = specs.iter().map(|spec| &spec.name).zip(0..).collect();
        Self { specs, timelines: specs.iter().map(HostTimeline::new).collect(), indices }
    }

    /// Those of `slots` that still exist, by node.
    pub fn find(&self, slots: &[NodeSlot]) -> Vec<Slot> {
        let found = slots.iter().filter_map(|&NodeSlot { ref node, device }| {
            let host = *self.indices.get(node)?;
            let exists = device.is_none_or(|device| device < self.specs[host].host.devices.len());
            exists.then_some(Slot { host, device })
        });
        found.sorted_unstable().collect()
    }

    pub fn name(&self, slots: &[Slot]) -> Slots {
        let name = |slot: &Slot| NodeSlot {
            node: self.specs[slot.host].name.clone(),
            device: slot.device,
        };
        slots.iter().map(name).sorted().collect()
    }

    /// The work of looking at all nodes once.
    pub fn size(&self) -> usize {
        self.timelines.iter().map(|timeline| 20 + timeline.free.len() / 4).sum()
    }

    /// The instants after `from` at which anything changes.
    pub fn changes(&self, from: Instant) -> Vec<Instant> {
        let all = self.timelines.iter().flat_map(|timeline| &timeline.starts).copied();
        all.filter(|&at| at > from).sorted_unstable().dedup().collect()
    }

    pub fn last_change(&self) -> Instant {
        let lasts = self.timelines.iter().filter_map(|timeline| timeline.starts.last());
        lasts.copied().fold(Instant::DAWN, Instant::max)
    }

    pub fn book(&mut self, time: &Range<Instant>, demand: &Demand, slots: &[Slot]) {
        self.add(time, demand, slots, -1);
    }

    pub fn release(&mut self, time: &Range<Instant>, demand: &Demand, slots: &[Slot]) {
        self.add(time, demand, slots, 1);
    }

    fn add(&mut self, time: &Range<Instant>, demand: &Demand, slots: &[Slot], sign: i64) {
        for &slot in slots.iter().filter(|_| !time.is_empty()) {
            let takes = self.takes(demand, slot);
            let timeline = &mut self.timelines[slot.host];
            let (first, end) = (timeline.split_at(time.start), timeline.split_at(time.end));
            for row in timeline.free.chunks_exact_mut(timeline.width).take(end).skip(first) {
                takes.iter().for_each(|&(column, amount)| row[column] += sign * amount);
            }
        }
    }

    /// The columns that one rank draws on, and how much of each it takes.
    fn takes(&self, demand: &Demand, Slot { host, device }: Slot) -> [(usize, i64); 3] {
        let share = device.map_or((CPUS, 0), |device| {
            let share = demand.gpu.share_of(self.specs[host].host.devices[device].memory);
            (FIRST_DEVICE + device, share.map_or(1000, |share| share.milli()))
        });
        [(CPUS, demand.cpus.milli()), (MEMORY, amount(demand.memory)), share]
    }

    /// Takes one rank out of `free`, if it fits.
    fn take(&self, free: &mut [i64], demand: &Demand, slot: Slot) -> bool {
        let takes = self.takes(demand, slot);
        let fits = takes.iter().all(|&(column, amount)| amount == 0 || amount <= free[column]);
        takes.iter().filter(|_| fits).for_each(|&(column, amount)| free[column] -= amount);
        fits
    }

    /// When ranks that are on `slots` would first be in the way during `time`.
    pub fn first_conflict(
        &self,
        time: &Range<Instant>,
        demand: &Demand,
        slots: &[Slot],
    ) -> Option<Instant> {
        let conflicts = slots.chunk_by(|a, b| a.host == b.host).filter_map(|slots| {
            let (timeline, is_open) =
                (&self.timelines[slots[0].host], self.specs[slots[0].host].host.open);
            let row = timeline.rows(time).find(|&row| {
                let mut free = timeline.row(row).to_vec();
                !(is_open && slots.iter().all(|&slot| self.take(&mut free, demand, slot)))
            });
            Some(timeline.starts[row?].max(time.start))
        });
        conflicts.min()
    }

    fn serves(&self, host: usize, ranks: Ranks, time: &Range<Instant>) -> bool {
        let PlannedHost { host, until, .. } = &self.specs[host];
        host.open && time.start < *until && (!ranks.is_rigid || time.end <= *until)
    }

    /// Whether one more of the ranks may join `others` on this slot, room aside.
    fn suits(&self, ranks: Ranks, slot: Slot, others: &[Slot]) -> bool {
        let devices = &self.specs[slot.host].host.devices;
        let Some(device) = slot.device.map(|device| &devices[device]) else {
            return ranks.demand.gpu == GpuNeed::None;
        };
        let is_taken = |other: &Slot| {
            other.host == slot.host
                && (*other == slot
                    || other.device.is_some_and(|it| devices[it].is_sibling_of(device)))
        };
        device.gpu_type == ranks.allotment.gpu_type
            && ranks.demand.gpu.share_of(device.memory).is_some()
            && !others.iter().any(is_taken)
    }

    /// Adds up to `most` ranks on one node to `slots`, on its fullest devices first.
    fn fill(
        &self,
        host: usize,
        free: &mut [i64],
        ranks: Ranks,
        most: usize,
        slots: &mut Vec<Slot>,
    ) {
        let devices = match ranks.demand.gpu {
            GpuNeed::None => vec![None; most],
            _ => (0..free.len() - FIRST_DEVICE)
                .filter(|device| free[FIRST_DEVICE + device] > 0)
                .sorted_by_key(|device| free[FIRST_DEVICE + device])
                .map(Some)
                .collect(),
        };
        let end = slots.len() + most;
        for slot in devices.into_iter().map(|device| Slot { host, device }) {
            if slots.len() < end
                && self.suits(ranks, slot, slots)
                && self.take(free, ranks.demand, slot)
            {
                slots.push(slot);
            }
        }
    }

    /// As many of `preferred` as serve the ranks throughout `time`.
    pub fn keep(&self, time: &Range<Instant>, ranks: Ranks, preferred: &[Slot]) -> Vec<Slot> {
        let mut slots = Vec::new();
        let by_host = preferred.chunk_by(|a, b| a.host == b.host);
        for on_host in by_host.filter(|on_host| self.serves(on_host[0].host, ranks, time)) {
            let (mut free, first) = (self.timelines[on_host[0].host].least(time), slots.len());
            for &slot in on_host {
                let is_wanted = slots.len() < ranks.allotment.size as usize;
                if is_wanted
                    && self.suits(ranks, slot, &slots[first..])
                    && self.take(&mut free, ranks.demand, slot)
                {
                    slots.push(slot);
                }
            }
        }
        slots
    }

    /// Slots for all ranks throughout `time`: the `preferred` ones, and then by best fit.
    pub fn choose(
        &self,
        time: &Range<Instant>,
        ranks: Ranks,
        preferred: &[Slot],
    ) -> Option<Vec<Slot>> {
        let (size, mut slots) = (ranks.allotment.size as usize, self.keep(time, ranks, preferred));
        if slots.len() == size {
            return Some(slots);
        } else if ranks.demand.one_node {
            slots.clear();
        }
        let missing = size - slots.len();
        let hosts = (0..self.specs.len()).filter(|&host| self.serves(host, ranks, time));
        let offers = hosts.filter_map(|host| {
            let mut free = self.timelines[host].least(time);
            let mut there = slots.iter().copied().filter(|slot| slot.host == host).collect_vec();
            let kept =
                there.iter().filter(|&&slot| self.take(&mut free, ranks.demand, slot)).count();
            self.fill(host, &mut free, ranks, missing, &mut there);
            let left = (free[FIRST_DEVICE..].iter().sum::<i64>(), free[MEMORY], free[CPUS]);
            (there.len() > kept).then(|| (there.split_off(kept), left))
        });
        let offers = offers.sorted_by_key(|(offer, left)| (Reverse(offer.len()), *left));
        let offers = offers.take(if ranks.demand.one_node { 1 } else { missing });
        slots.extend(offers.flat_map(|(offer, _)| offer).take(missing));
        slots.sort_unstable();
        (slots.len() == size).then_some(slots)
    }

    /// Each instant from which the ranks fit, or no longer do. Two instants at which they fit need
    /// not have the same slots free.
    pub fn fit_over_time(&self, now: Instant, ranks: Ranks) -> Vec<(Instant, bool)> {
        let (size, mut changes, mut slots) =
            (ranks.allotment.size as usize, vec![(now, 0)], Vec::new());
        for (host, timeline) in self.timelines.iter().enumerate() {
            let mut before = 0;
            for row in timeline.rows(&(now..Instant::NEVER)) {
                let start = timeline.starts[row].max(now);
                slots.clear();
                if self.serves(host, ranks, &(start..start)) {
                    self.fill(host, &mut timeline.row(row).to_vec(), ranks, size, &mut slots);
                }
                let room = if ranks.demand.one_node && slots.len() < size {
                    0
                } else {
                    slots.len() as i64
                };
                changes.extend((room != before).then_some((start, room - before)));
                before = room;
            }
        }
        changes.sort_unstable();
        let mut room = 0;
        let fits = changes.chunk_by(|a, b| a.0 == b.0).map(|changes| {
            room += changes.iter().map(|change| change.1).sum::<i64>();
            (changes[0].0, room >= size as i64)
        });
        fits.dedup_by(|a, b| a.1 == b.1).collect()
    }
}
