//! Why a request was not placed.

use itertools::Itertools;

use super::fit::room;
use super::{Host, Layout, Request};
use crate::{Cpus, GpuNeed, GpuType, Mib};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Misfit {
    #[error("no node has a GPU")]
    NoGpus,
    #[error("no GPU is of type {}; the cluster offers {}", .asked.iter().join(" or "), .offered.iter().join(", "))]
    UnknownGpuType { asked: Vec<GpuType>, offered: Vec<GpuType> },
    #[error("it needs {asked} of GPU memory, but the largest suitable GPU has {largest}")]
    GpuMemory { asked: Mib, largest: Mib },
    #[error(
        "no suitable GPU reports how much memory it has; ask for a share of a GPU instead, or give \
         its pool a `gpu_memory_mib`"
    )]
    GpuMemoryUnknown,
    #[error("it needs {asked} CPUs on one node, but the largest suitable node has {largest}")]
    Cpus { asked: Cpus, largest: Cpus },
    #[error("it needs {asked} of RAM on one node, but no node with enough CPUs has over {largest}")]
    Memory { asked: Mib, largest: Mib },
    #[error("even when idle, the cluster has {} on devices of one type", shortage(*.asked, *.max))]
    TooManyRanks { asked: u32, max: u32 },
    #[error("even when idle, the cluster has {}; a job can have only one MIG slice of each GPU", shortage(*.asked, *.max))]
    TooFewSlicedGpus { asked: u32, max: u32 },
    #[error("it must run on one node, and the largest has {}", shortage(*.asked, *.max))]
    TooManyForOneNode { asked: u32, max: u32 },
    /// The only refusal that waiting can cure.
    #[error("the cluster now has {}", shortage(*.asked, *.room))]
    NoRoom { asked: u32, room: u32 },
}

impl Misfit {
    /// Why `request` would not fit even if every host were open, sound and idle.
    pub fn permanent(hosts: &[Host], request: &Request) -> Option<Self> {
        let Request { demand, ranks, .. } = request;
        let needs_gpu = request.needs_gpu();
        let devices = || hosts.iter().flat_map(|host| &host.devices);
        let accepted = || devices().filter(|device| request.accepts(&device.gpu_type));
        if needs_gpu && accepted().next().is_none() {
            let offered = devices().map(|d| d.gpu_type.clone()).sorted().dedup().collect_vec();
            let asked = request.gpu_type.clone().map_or(demand.gpu_types.clone(), |t| vec![t]);
            let unknown = !offered.is_empty();
            return Some(if unknown {
                Self::UnknownGpuType { asked, offered }
            } else {
                Self::NoGpus
            });
        }
        if let GpuNeed::Memory(asked) = demand.gpu {
            match accepted().filter_map(|device| device.memory).max() {
                None => return Some(Self::GpuMemoryUnknown),
                Some(largest) if largest < asked => {
                    return Some(Self::GpuMemory { asked, largest });
                }
                Some(_) => {}
            }
        }

        let together = if request.layout == Layout::AnyNodes { 1 } else { *ranks };
        let (cpus, memory) = request.beside_gpus(together);
        let suits = |host: &&Host| {
            let mut devices = host.devices.iter();
            !needs_gpu
                || devices.any(|d| {
                    request.accepts(&d.gpu_type) && demand.gpu.share_of(d.memory).is_some()
                })
        };
        let suitable = || hosts.iter().filter(suits);
        if let Some(largest) = suitable().map(|host| host.cpus).max().filter(|&max| max < cpus) {
            return Some(Self::Cpus { asked: cpus, largest });
        }
        let largest = suitable().filter(|host| host.cpus >= cpus).map(|host| host.memory).max();
        if let Some(largest) = largest.filter(|&max| max < memory) {
            return Some(Self::Memory { asked: memory, largest });
        }

        let as_new = Request { held: vec![], ..request.clone() };
        let max = room(suitable().map(Host::idle), &as_new);
        (max < *ranks).then(|| match needs_gpu && accepted().any(|d| d.parent.is_some()) {
            true => Self::TooFewSlicedGpus { asked: *ranks, max },
            false if demand.one_node => Self::TooManyForOneNode { asked: *ranks, max },
            false => Self::TooManyRanks { asked: *ranks, max },
        })
    }

    /// Why `request`, which does not fit, does not.
    pub(super) fn of(hosts: &[Host], request: &Request) -> Self {
        Self::permanent(hosts, request)
            .unwrap_or_else(|| Self::NoRoom { asked: request.ranks, room: room(hosts, request) })
    }
}

fn shortage(asked: u32, room: u32) -> String {
    if room == 0 {
        "no room for it".into()
    } else {
        format!("room for {room} of its {asked} ranks")
    }
}
