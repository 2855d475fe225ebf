//! One node's capacity, and what is booked of it.

use itertools::Itertools;

use crate::{Cpus, Demand, GpuNeed, GpuType, Gpus, Mib};

/// A GPU, or a MIG slice of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub gpu_type: GpuType,
    /// A device whose memory is unknown takes no request for memory.
    pub memory: Option<Mib>,
    /// An unusable device keeps its bookings and takes no new one.
    pub usable: bool,
    /// For a MIG slice, a number that it shares with the other slices of its GPU.
    pub parent: Option<u16>,
    booked: Gpus,
}

impl Device {
    pub fn new(gpu_type: GpuType, memory: Option<Mib>) -> Self {
        Self { gpu_type, memory, usable: true, parent: None, booked: Gpus::ZERO }
    }

    /// NCCL refuses two ranks on one bus id, so a job can have only one of two such slices.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        self.parent.is_some() && self.parent == other.parent
    }

    pub fn booked(&self) -> Gpus {
        self.booked
    }

    /// What a new rank could still take.
    pub fn free(&self) -> Gpus {
        if self.usable { (Gpus::ONE - self.booked).max(Gpus::ZERO) } else { Gpus::ZERO }
    }

    pub(super) fn share_for(&self, need: GpuNeed) -> Gpus {
        // A rank that is known to run here has the whole device if its part cannot be told.
        need.share_of(self.memory).unwrap_or(Gpus::ONE)
    }

    pub(super) fn has_room_for(&self, need: GpuNeed) -> bool {
        self.usable && need.share_of(self.memory).is_some_and(|share| share <= self.free())
    }
}

/// A node, as far as Slurm granted it.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub cpus: Cpus,
    pub memory: Mib,
    pub devices: Vec<Device>,
    /// A closed host, such as one that is draining or silent, takes nothing new.
    pub open: bool,
    booked_cpus: Cpus,
    booked_memory: Mib,
    ranks: u32,
}

impl Host {
    pub fn new(cpus: Cpus, memory: Mib, devices: Vec<Device>) -> Self {
        let (booked_cpus, booked_memory) = Default::default();
        Self { cpus, memory, devices, open: true, booked_cpus, booked_memory, ranks: 0 }
    }

    /// The same hardware, open and sound, with nothing booked.
    pub(super) fn idle(&self) -> Self {
        let idle = |device: &Device| Device { usable: true, booked: Gpus::ZERO, ..device.clone() };
        Self::new(self.cpus, self.memory, self.devices.iter().map(idle).collect())
    }

    pub fn booked_cpus(&self) -> Cpus {
        self.booked_cpus
    }

    pub fn booked_memory(&self) -> Mib {
        self.booked_memory
    }

    pub fn booked_gpus(&self) -> Gpus {
        self.devices.iter().map(Device::booked).sum()
    }

    /// The usable devices.
    pub fn gpus(&self) -> Gpus {
        Gpus::whole(self.devices.iter().filter(|device| device.usable).count() as u32)
    }

    pub(super) fn free_gpus(&self) -> Gpus {
        self.devices.iter().map(Device::free).sum()
    }

    pub fn free_cpus(&self) -> Cpus {
        (self.cpus - self.booked_cpus).max(Cpus::ZERO)
    }

    pub fn free_memory(&self) -> Mib {
        self.memory - self.booked_memory
    }

    pub fn is_empty(&self) -> bool {
        self.ranks == 0
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks as usize
    }

    /// Whether one more rank fits on this very device.
    pub fn has_room_on(&self, demand: &Demand, device: Option<usize>) -> bool {
        let has_room =
            |index| self.devices.get(index).is_some_and(|it: &Device| it.has_room_for(demand.gpu));
        self.open
            && device.is_none_or(has_room)
            && ranks_within(self.free_cpus(), self.free_memory(), demand) > 0
    }

    /// Records one rank, whether or not it fits: what already runs is a fact.
    pub fn book(&mut self, demand: &Demand, device: Option<usize>) {
        self.ranks += 1;
        self.booked_cpus += demand.cpus;
        self.booked_memory += demand.memory;
        if let Some(device) = device.and_then(|index| self.devices.get_mut(index)) {
            device.booked += device.share_for(demand.gpu);
        }
    }

    /// Undoes [`Self::book`].
    pub fn release(&mut self, demand: &Demand, device: Option<usize>) {
        self.ranks = self.ranks.saturating_sub(1);
        self.booked_cpus = (self.booked_cpus - demand.cpus).max(Cpus::ZERO);
        self.booked_memory -= demand.memory;
        if let Some(device) = device.and_then(|index| self.devices.get_mut(index)) {
            device.booked = (device.booked - device.share_for(demand.gpu)).max(Gpus::ZERO);
        }
    }

    /// Takes over the bookings of a host with the same hardware, without allocating.
    pub(super) fn copy_bookings(&mut self, from: &Self) {
        (self.booked_cpus, self.booked_memory) = (from.booked_cpus, from.booked_memory);
        self.ranks = from.ranks;
        for (device, from) in self.devices.iter_mut().zip(&from.devices) {
            device.booked = from.booked;
        }
    }

    /// Whether an earlier slice of the same GPU `suits`, and so stands for that GPU.
    pub(super) fn follows_sibling(&self, index: usize, suits: impl Fn(&Device) -> bool) -> bool {
        let device = &self.devices[index];
        device.parent.is_some()
            && self.devices[..index].iter().rev().any(|d| d.is_sibling_of(device) && suits(d))
    }

    /// How many ranks of one new job fit here. The type means nothing to a rank without a GPU,
    /// and one that asks for nothing at all fits `u32::MAX` times.
    pub fn room_for(&self, demand: &Demand, gpu_type: &GpuType) -> u32 {
        let suits = |d: &Device| d.gpu_type == *gpu_type && d.has_room_for(demand.gpu);
        let counts = |&index: &usize| !self.follows_sibling(index, suits);
        let devices = match demand.gpu {
            _ if !self.open => 0,
            GpuNeed::None => u32::MAX,
            _ if !demand.allows(gpu_type) => 0,
            _ => self.devices.iter().positions(suits).filter(counts).count() as u32,
        };
        devices.min(ranks_within(self.free_cpus(), self.free_memory(), demand))
    }
}

/// How many ranks these CPUs and this RAM are enough for.
pub(super) fn ranks_within(cpus: Cpus, memory: Mib, demand: &Demand) -> u32 {
    let times = |free: u64, each: u64| free.checked_div(each).unwrap_or(u64::MAX);
    let by_cpus = times(cpus.milli().max(0) as u64, demand.cpus.milli().max(0) as u64);
    u32::try_from(by_cpus.min(times(memory.0, demand.memory.0))).unwrap_or(u32::MAX)
}
