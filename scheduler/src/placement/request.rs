//! What is asked of placement, and what it answers.

use super::Host;
use crate::{Cpus, Demand, GpuNeed, GpuType, Gpus, Mib};

/// Ranks to be placed together: all of them or none, each on its own GPU, all of one type.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// What each rank needs.
    pub demand: Demand,
    /// `None` leaves the choice among the demand's types to placement. A growing job names its own.
    pub gpu_type: Option<GpuType>,
    pub ranks: u32,
    /// Higher goes first.
    pub priority: i32,
    pub layout: Layout,
    /// The slots that a growing job keeps. New ranks prefer their hosts and avoid their GPUs.
    pub held: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// On as few nodes as possible.
    AnyNodes,
    /// On one node, which also gives the request as a whole this much beside its ranks' demand.
    OneNode { cpus: Cpus, memory: Mib },
}

/// Where one rank runs, as indices into the hosts and into that host's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub host: usize,
    pub device: Option<usize>,
}

impl Slot {
    pub(super) fn shares_host(&self, other: &Self) -> bool {
        self.host == other.host
    }
}

impl Request {
    /// A new job of priority 0.
    pub fn new(demand: Demand, ranks: u32) -> Self {
        let layout = match demand.one_node {
            true => Layout::OneNode { cpus: Cpus::ZERO, memory: Mib(0) },
            false => Layout::AnyNodes,
        };
        Self { demand, gpu_type: None, ranks, priority: 0, layout, held: vec![] }
    }

    /// Books the slots that this request was given.
    pub fn book(&self, hosts: &mut [Host], slots: &[Slot]) {
        for together in slots.chunk_by(Slot::shares_host) {
            self.book_on(&mut hosts[together[0].host], together);
        }
    }

    pub(super) fn book_on(&self, host: &mut Host, slots: &[Slot]) {
        for slot in slots {
            host.book(&self.demand, slot.device);
        }
        if let Layout::OneNode { cpus, memory } = self.layout {
            host.book(&Demand { gpu: GpuNeed::None, cpus, memory, ..Demand::default() }, None);
        }
    }

    /// The CPUs and RAM that `ranks` of its ranks take on one host.
    pub(super) fn beside_gpus(&self, ranks: u32) -> (Cpus, Mib) {
        let of_ranks =
            (self.demand.cpus * ranks, Mib(self.demand.memory.0.saturating_mul(ranks.into())));
        match self.layout {
            Layout::AnyNodes => of_ranks,
            Layout::OneNode { cpus, memory } => (of_ranks.0 + cpus, of_ranks.1 + memory),
        }
    }

    /// The GPU capacity that all its ranks take.
    pub fn gpus(&self, hosts: &[Host]) -> Gpus {
        self.share(hosts) * self.ranks
    }

    /// The part of a device that each rank takes. Memory is measured on the first that suits it.
    pub(super) fn share(&self, hosts: &[Host]) -> Gpus {
        let need = self.demand.gpu;
        let on_first_suitable = || {
            let devices = hosts.iter().flat_map(|host| &host.devices);
            devices.filter(|d| self.accepts(&d.gpu_type)).find_map(|d| need.share_of(d.memory))
        };
        need.share_of(None).or_else(on_first_suitable).unwrap_or(Gpus::ONE)
    }

    pub(super) fn needs_gpu(&self) -> bool {
        self.demand.gpu != GpuNeed::None
    }

    pub(super) fn is_new_to(&self, host: usize) -> bool {
        self.held.iter().all(|slot| slot.host != host)
    }

    pub(super) fn accepts(&self, gpu_type: &GpuType) -> bool {
        self.gpu_type.as_ref().is_none_or(|chosen| chosen == gpu_type)
            && self.demand.allows(gpu_type)
    }
}
