//! The best slots for one request, given all other bookings.

use std::cell::Cell;
use std::cmp::Reverse;

use itertools::Itertools;

use super::fit::HostFit;
use super::pricing::{Price, Pricing};
use super::tentative::TentativeHosts;
use super::{Device, Layout, Request, Slot};
use crate::{GpuNeed, GpuType, Gpus};

/// Slots on one or more hosts. Less is better, so ties go to the first host.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct PricedSlots {
    new_nodes: u32,
    price: Price,
    /// Those on one host are next to each other.
    slots: Vec<Slot>,
}

pub struct Greedy<'a> {
    pub pricing: Pricing<'a>,
    hosts_priced: Cell<u64>,
}

impl<'a> Greedy<'a> {
    pub fn new(pricing: Pricing<'a>) -> Self {
        Self { pricing, hosts_priced: Cell::new(0) }
    }

    /// The work done so far.
    pub fn hosts_priced(&self) -> u64 {
        self.hosts_priced.get()
    }

    /// The `length` best hosts that could each take the whole request, best first.
    pub fn shortlist(
        &self,
        tentative: &TentativeHosts,
        request: &Request,
        length: usize,
    ) -> Vec<usize> {
        let options = tentative.fits(request).filter_map(|fit| self.for_all_ranks(fit));
        options.k_smallest_relaxed(length).map(|option| option.slots[0].host).collect()
    }

    /// `shortlist` was made before any tentative booking, and is longer than the list of touched
    /// hosts can get. Its order still holds for the untouched ones, so only the first of those is
    /// tried.
    pub fn place(
        &self,
        tentative: &TentativeHosts,
        request: &Request,
        shortlist: &[usize],
    ) -> Option<Vec<Slot>> {
        let on_one_node = || {
            let untouched = shortlist.iter().find(|&&host| !tentative.is_touched(host));
            let hosts = tentative.touched().iter().chain(untouched);
            hosts.filter_map(|&host| self.for_all_ranks(tentative.fit(request, host))).min()
        };
        let option = match request.layout {
            Layout::OneNode { .. } => on_one_node(),
            Layout::AnyNodes if !request.held.is_empty() => self.across_nodes(tentative, request),
            Layout::AnyNodes => on_one_node().or_else(|| self.across_nodes(tentative, request)),
        };
        option.map(|option| option.slots)
    }

    fn for_all_ranks(&self, fit: HostFit) -> Option<PricedSlots> {
        let ranks = fit.request.ranks;
        if !fit.has_cpus_and_memory_for(ranks) {
            return None;
        }
        fit.gpu_types().filter_map(|gpu_type| self.option(fit, gpu_type, ranks)).min()
    }

    fn across_nodes(&self, tentative: &TentativeHosts, request: &Request) -> Option<PricedSlots> {
        let gpu_types = tentative.fits(request).flat_map(HostFit::gpu_types).dedup().unique();
        gpu_types.filter_map(|gpu_type| self.on_fewest_nodes(tentative, request, gpu_type)).min()
    }

    /// Fills the job's own hosts and then the roomiest, until one host can take the rest.
    fn on_fewest_nodes(
        &self,
        tentative: &TentativeHosts,
        request: &Request,
        gpu_type: Option<&GpuType>,
    ) -> Option<PricedSlots> {
        let filled = |fit: HostFit| self.option(fit, gpu_type, fit.room(gpu_type));
        let mut full = tentative.fits(request).filter_map(filled).collect_vec();
        full.sort_by_key(|option| (option.new_nodes, Reverse(option.slots.len()), option.price));

        let mut all = PricedSlots::default();
        for (position, next) in full.iter().enumerate() {
            let wanted = request.ranks as usize - all.slots.len();
            if next.slots.len() >= wanted {
                let roomy = full[position..].iter().filter(|option| option.slots.len() >= wanted);
                let fits = roomy.map(|option| tentative.fit(request, option.slots[0].host));
                all.add(&fits.filter_map(|v| self.option(v, gpu_type, wanted as u32)).min()?);
                return Some(all);
            }
            all.add(next);
        }
        None
    }

    /// The best devices for `ranks` ranks, for which the host has the CPUs and RAM.
    fn option(&self, fit: HostFit, gpu_type: Option<&GpuType>, ranks: u32) -> Option<PricedSlots> {
        let HostFit { request, host, index } = fit;
        if ranks == 0 {
            return None;
        }
        self.hosts_priced.update(|count| count + 1);
        let slots = match gpu_type {
            None => vec![fit.slot(None); ranks as usize],
            Some(gpu_type) => self.best_devices(fit, gpu_type, ranks as usize)?,
        };
        let before = self.pricing.spare(host);
        let mut after = before;
        let (cpus, memory) = request.beside_gpus(ranks);
        after.free[0] -= cpus.as_f64();
        after.free[1] -= memory.0 as f64;
        for device in slots.iter().filter_map(|slot| Some(&host.devices[slot.device?])) {
            let share = device.share_for(request.demand.gpu);
            after.free[2] -= share.as_f64();
            after.in_holes += self.waste_added(device.free(), share);
        }
        let price = self.pricing.of_change(index, host, before, after);
        Some(PricedSlots { new_nodes: request.is_new_to(index).into(), price, slots })
    }

    fn best_devices(&self, fit: HostFit, gpu_type: &GpuType, count: usize) -> Option<Vec<Slot>> {
        let need = fit.request.demand.gpu;
        let misfit = |(_, device): &(usize, &Device)| {
            let waste = self.waste_added(device.free(), device.share_for(need));
            ((waste * 1e9) as Price, device.free())
        };
        let slot = |(index, _)| fit.slot(Some(index));
        let devices = fit.devices(gpu_type);
        // Most requests need no sorting: free devices are all alike, and most shares have one rank.
        let slots: Vec<_> = match (need, count) {
            (GpuNeed::Whole, _) => devices.take(count).map(slot).collect(),
            (_, 1) => vec![slot(devices.min_by_key(misfit)?)],
            _ => devices.sorted_by_key(misfit).take(count).map(slot).collect(),
        };
        (slots.len() == count).then_some(slots)
    }

    fn waste_added(&self, free: Gpus, share: Gpus) -> f64 {
        self.pricing.in_hole(free - share) - self.pricing.in_hole(free)
    }
}

impl PricedSlots {
    fn add(&mut self, other: &Self) {
        self.new_nodes += other.new_nodes;
        self.price = self.price.saturating_add(other.price);
        self.slots.extend(&other.slots);
    }
}
