//! A node, as its agent last described it.

use std::collections::BTreeSet;

use ebbtide_scheduler::cluster::{Device, Inventory, Node, Reading, WorkerId};
use ebbtide_scheduler::{Cpus, DeviceId, GpuType, Instant, Mib, NodeName, Span, Watts};

use super::{Invalid, Stored};

record! {
    struct NodeRecord for Node {
        name: NodeName,
        inventory: Inventory,
        drained: bool,
        readings: Vec<Reading>,
        read_at: Instant,
        incarnation: u64,
        past_incarnations: Vec<u64>,
        sequence: u64,
        grace: Span,
        launched: BTreeSet<WorkerId>,
    }
    transient { state, last_heard, ending, is_leased, usable_until, has_strays, bindings, vacant_since }
}

record! {
    struct InventoryRecord for Inventory {
        host: String,
        cpus: Cpus,
        memory: Mib,
        devices: Vec<Device>,
        allocation: Option<String>,
        ends_at: Option<Instant>,
    }
}

record! {
    struct DeviceRecord for Device {
        id: DeviceId,
        gpu_type: GpuType,
        memory: Option<Mib>,
        rated: Option<Watts>,
        min_power_limit as "least_settable": Option<Watts>,
        parent: Option<DeviceId>,
        faulty: bool,
    }
}

record! {
    struct ReadingRecord for Reading {
        watts: Option<Watts>,
        joules: Option<f64>,
        memory_used: Option<Mib>,
    }
}
