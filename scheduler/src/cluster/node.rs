//! One node, as its agent describes it and as the cluster remembers it.

use std::collections::{BTreeMap, BTreeSet};

use super::WorkerId;
use crate::placement::{self, Host};
use crate::{Cpus, Demand, DeviceId, GpuType, Gpus, Instant, JobId, Mib, NodeName, Span, Watts};

/// An agent's whole state.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub name: NodeName,
    /// New at each start of the agent. No worker outlives its agent.
    pub incarnation: u64,
    /// Rises within an incarnation.
    pub sequence: u64,
    pub inventory: Inventory,
    /// One for each device, or none at all.
    pub readings: Vec<Reading>,
    /// A worker that is left out stays as it was.
    pub workers: Vec<WorkerReport>,
}

/// What a node has. It seldom changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// The name under which other nodes reach it.
    pub host: String,
    pub cpus: Cpus,
    pub memory: Mib,
    pub devices: Vec<Device>,
    /// The Slurm job that holds it, and when that reaches its time limit.
    pub allocation: Option<String>,
    pub ends_at: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: DeviceId,
    pub gpu_type: GpuType,
    pub memory: Option<Mib>,
    /// The driver's power limit.
    pub rated: Option<Watts>,
    /// The lowest power limit, if the agent may set one.
    pub least_settable: Option<Watts>,
    /// For a MIG slice, the GPU that it is cut from.
    pub parent: Option<DeviceId>,
    pub faulty: bool,
}

impl Device {
    /// A sound device of which nothing else is known.
    pub fn new(id: DeviceId, gpu_type: GpuType) -> Self {
        let (memory, rated, least_settable, parent) = Default::default();
        Self { id, gpu_type, memory, rated, least_settable, parent, faulty: false }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub watts: Option<Watts>,
    /// Never falls within an incarnation.
    pub joules: Option<f64>,
    pub memory_used: Option<Mib>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerReport {
    pub id: WorkerId,
    /// `None` while it runs.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Exit {
    Success,
    /// `cause` continues a sentence about the worker, as in "exited with code 1".
    Failure {
        cause: String,
        code: Option<i32>,
    },
    /// It was told to stop, or its node was lost. Lightning and the Hugging Face Trainer exit with
    /// 0 when told to stop, so the code says nothing.
    Interrupted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodeState {
    Up,
    /// Known from before the manager's start, and not yet heard from.
    #[default]
    Awaited,
    /// Out of touch. Its workers may still run.
    Silent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: NodeName,
    pub inventory: Inventory,
    pub drained: bool,
    /// Stored with the usage that they led to, so that a counter also covers a manager's absence.
    pub readings: Vec<Reading>,
    pub read_at: Instant,
    pub incarnation: u64,
    /// The last few, whose reports may yet arrive.
    pub past_incarnations: Vec<u64>,
    /// Of the latest report.
    pub sequence: u64,
    /// The longest that this agent has been granted, which it may still go by.
    pub grace: Span,
    /// The workers that ran at that report.
    pub launched: BTreeSet<WorkerId>,
    /// From here on, nothing outlasts the manager.
    pub state: NodeState,
    pub last_heard: Instant,
    /// Its allocation is about to end.
    pub ending: bool,
    /// It belongs to a lease, not to the manager's own allocation.
    pub is_leased: bool,
    /// It still runs workers that the cluster has written off.
    pub has_strays: bool,
    pub bindings: BTreeMap<WorkerId, Binding>,
    /// Devices without a worker, and the reading at which each was first seen so.
    pub vacant_since: BTreeMap<DeviceId, Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub demand: Demand,
    pub slots: Vec<Option<DeviceId>>,
}

/// A display or an ECC reserve takes less than this; a process that has not let go takes more.
const RESIDUAL_MEMORY: Mib = Mib(1024);

impl Node {
    pub(super) fn new(now: Instant, name: NodeName) -> Self {
        Self {
            name,
            inventory: Inventory::default(),
            drained: false,
            readings: Vec::new(),
            read_at: now,
            incarnation: 0,
            past_incarnations: Vec::new(),
            sequence: 0,
            grace: Span::ZERO,
            launched: BTreeSet::new(),
            state: NodeState::Awaited,
            last_heard: now,
            ending: false,
            is_leased: false,
            has_strays: false,
            bindings: BTreeMap::new(),
            vacant_since: BTreeMap::new(),
        }
    }

    /// Whether plans may count on it.
    pub fn is_available(&self) -> bool {
        self.state != NodeState::Silent && !self.drained && !self.ending
    }

    /// An agent that has been told to stop reports all of its devices as faulty.
    pub(super) fn takes_work(&self) -> bool {
        self.is_available() && self.inventory.devices.iter().any(|device| !device.faulty)
    }

    /// Its workers, and whether the agent has yet reported each.
    pub fn workers(&self) -> impl Iterator<Item = (WorkerId, bool)> {
        self.bindings.keys().map(|id| (*id, self.launched.contains(id)))
    }

    pub(super) fn device_index(&self, id: &DeviceId) -> Option<usize> {
        self.inventory.devices.iter().position(|device| device.id == *id)
    }

    pub(super) fn reading(&self, device: usize) -> Reading {
        self.readings.get(device).copied().unwrap_or_default()
    }

    /// The jobs that run on `device`, with their shares.
    pub(super) fn occupants(&self, device: &Device) -> Vec<(JobId, Gpus)> {
        let on_it = |binding: &Binding| binding.slots.iter().flatten().any(|id| *id == device.id);
        (self.bindings.iter().filter(|(id, binding)| self.launched.contains(id) && on_it(binding)))
            .map(|(id, binding)| (id.job, binding.demand.gpu.share_of(device.memory)))
            .map(|(job, share)| (job, share.unwrap_or(Gpus::ONE)))
            .collect()
    }

    /// If no worker runs on the device and yet its memory is taken, since when it has been vacant.
    pub(super) fn unclean_since(&self, device: usize) -> Option<Instant> {
        self.reading(device).memory_used.filter(|&used| used > RESIDUAL_MEMORY)?;
        self.vacant_since.get(&self.inventory.devices[device].id).copied()
    }

    /// The node with nothing on it.
    pub(super) fn empty_host(&self) -> Host {
        let Inventory { cpus, memory, devices, .. } = &self.inventory;
        let first_slice_of =
            |gpu| devices.iter().position(|other| other.parent.as_ref() == Some(gpu));
        let devices = devices.iter().map(|device| {
            let mut placed = placement::Device::new(device.gpu_type.clone(), device.memory);
            placed.parent = device.parent.as_ref().and_then(first_slice_of).map(|at| at as u16);
            placed
        });
        Host::new(*cpus, *memory, devices.collect())
    }

    /// The node as placement should see it.
    pub(super) fn host(&self) -> Host {
        let mut host = self.empty_host();
        host.open = self.is_available() && self.state == NodeState::Up && !self.has_strays;
        for (index, device) in host.devices.iter_mut().enumerate() {
            let faulty = self.inventory.devices[index].faulty;
            device.usable = !faulty && self.unclean_since(index).is_none();
        }
        for binding in self.bindings.values() {
            for seat in &binding.slots {
                host.book(&binding.demand, seat.as_ref().and_then(|id| self.device_index(id)));
            }
        }
        host
    }
}
