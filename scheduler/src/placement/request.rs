//! What is asked of placement, and what it answers.

use super::Host;
use crate::{Cpus, Demand, GpuNeed, GpuType, Mib};

/// Ranks to be seated together: all of them or none, each on its own device, all of one type.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// What each rank needs.
    pub demand: Demand,
    /// `None` leaves the choice among the demand's types to placement.
    pub gpu_type: Option<GpuType>,
    pub ranks: u32,
    /// Higher goes first.
    pub priority: i32,
    pub layout: Layout,
    /// The seats that a growing job keeps. New ranks prefer their hosts and avoid their devices.
    pub held: Vec<Seat>,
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
pub struct Seat {
    pub host: usize,
    pub device: Option<usize>,
}

impl Request {
    /// A new job of priority 0 that may span nodes.
    pub fn new(demand: Demand, ranks: u32) -> Self {
        Self { demand, gpu_type: None, ranks, priority: 0, layout: Layout::AnyNodes, held: vec![] }
    }

    /// Books the seats that this request was given.
    pub fn book(&self, hosts: &mut [Host], seats: &[Seat]) {
        for seat in seats {
            hosts[seat.host].book(&self.demand, seat.device);
        }
        if let (Layout::OneNode { cpus, memory }, Some(seat)) = (self.layout, seats.first()) {
            let shared = Demand { gpu: GpuNeed::None, cpus, memory, gpu_types: vec![] };
            hosts[seat.host].book(&shared, None);
        }
    }

    pub(super) fn accepts(&self, gpu_type: &GpuType) -> bool {
        self.gpu_type.as_ref().is_none_or(|chosen| chosen == gpu_type)
            && self.demand.allows(gpu_type)
    }
}
