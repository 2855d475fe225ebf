//! Which ranks fit on which host, whatever the price.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::host::ranks_within;
use super::{Device, Host, Layout, Request, Slot};
use crate::GpuType;

/// One host as one request sees it.
#[derive(Clone, Copy)]
pub struct HostFit<'a> {
    pub request: &'a Request,
    pub host: &'a Host,
    pub index: usize,
}

impl<'a> HostFit<'a> {
    /// The types of which a device could take a rank, or just `None` if the ranks need no device.
    /// A host whose devices alternate between types yields each more than once.
    pub fn gpu_types(self) -> impl Iterator<Item = Option<&'a GpuType>> {
        let needs_gpu = self.request.needs_gpu();
        let devices = self.suitable_devices().take_while(move |_| needs_gpu);
        let gpu_types = devices.map(|(_, device)| Some(&device.gpu_type)).dedup();
        gpu_types.chain((!needs_gpu).then_some(None))
    }

    /// Those that could take a rank. The request's ranks may have any of them together.
    pub fn devices(self, gpu_type: &GpuType) -> impl Iterator<Item = (usize, &'a Device)> {
        let Request { demand, ranks, .. } = self.request;
        let suits = move |d: &Device| d.gpu_type == *gpu_type && d.has_room_for(demand.gpu);
        self.suitable_devices().filter(move |&(index, device)| {
            device.gpu_type == *gpu_type
                && (*ranks == 1 || !self.host.follows_sibling(index, suits))
        })
    }

    /// How many of the request's ranks fit, up to all of them.
    pub fn room(self, gpu_type: Option<&GpuType>) -> u32 {
        let (cpus, memory) = self.request.beside_gpus(0);
        if !self.has_cpus_and_memory_for(1) {
            return 0;
        }
        let (cpus, memory) = (self.host.free_cpus() - cpus, self.host.free_memory() - memory);
        let devices = gpu_type.map_or(u32::MAX, |gpu_type| self.devices(gpu_type).count() as u32);
        ranks_within(cpus, memory, &self.request.demand).min(devices).min(self.request.ranks)
    }

    pub fn has_cpus_and_memory_for(self, ranks: u32) -> bool {
        let (cpus, memory) = self.request.beside_gpus(ranks);
        self.host.open && cpus <= self.host.free_cpus() && memory <= self.host.free_memory()
    }

    /// Whether slots that once suited the request are still free.
    pub fn still_has(self, slots: &[Slot]) -> bool {
        let is_free =
            |device: usize| self.host.devices[device].has_room_for(self.request.demand.gpu);
        self.has_cpus_and_memory_for(slots.len() as u32)
            && slots.iter().filter_map(|slot| slot.device).all(is_free)
    }

    pub fn slot(self, device: Option<usize>) -> Slot {
        Slot { host: self.index, device }
    }

    fn suitable_devices(self) -> impl Iterator<Item = (usize, &'a Device)> {
        self.host.devices.iter().enumerate().filter(move |&(index, device)| {
            device.has_room_for(self.request.demand.gpu)
                && self.request.accepts(&device.gpu_type)
                && !self.request.held.contains(&self.slot(Some(index)))
                && (device.parent.is_none() || !self.holds_sibling_of(device))
        })
    }

    fn holds_sibling_of(self, slice: &Device) -> bool {
        let here = self.request.held.iter().filter(|slot| slot.host == self.index);
        here.filter_map(|slot| self.host.devices.get(slot.device?)).any(|d| d.is_sibling_of(slice))
    }
}

/// How many of the request's ranks could be placed together, up to all of them.
pub fn room(hosts: impl IntoIterator<Item = impl Borrow<Host>>, request: &Request) -> u32 {
    let mut by_type = BTreeMap::<Option<GpuType>, u32>::new();
    for (index, host) in hosts.into_iter().enumerate() {
        let fit = HostFit { request, host: host.borrow(), index };
        for gpu_type in fit.gpu_types().sorted().dedup() {
            let (here, total) = (fit.room(gpu_type), by_type.entry(gpu_type.cloned()).or_default());
            *total = match request.layout {
                Layout::AnyNodes => total.saturating_add(here),
                Layout::OneNode { .. } => here.max(*total),
            };
            if *total >= request.ranks {
                return request.ranks;
            }
        }
    }
    by_type.into_values().max().unwrap_or(0)
}
