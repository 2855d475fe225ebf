//! One node, as its agent describes it and as the cluster remembers it.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::{Settings, WorkerId};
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
    /// Oldest first. They may come from reports that never arrived.
    pub changes: Vec<WorkerChange>,
}

/// What a report said when a worker had just started or ended.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkerChange {
    pub sequence: u64,
    /// By the agent's clock.
    pub at: Instant,
    pub running: Vec<WorkerId>,
    pub readings: Vec<Reading>,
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
    pub min_power_limit: Option<Watts>,
    /// For a MIG slice, the GPU that it is cut from.
    pub parent: Option<DeviceId>,
    pub faulty: bool,
}

impl Device {
    /// A sound device of which nothing else is known.
    pub fn new(id: DeviceId, gpu_type: GpuType) -> Self {
        let (memory, rated, min_power_limit, parent) = Default::default();
        Self { id, gpu_type, memory, rated, min_power_limit, parent, faulty: false }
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
    /// When it is emptied, ahead of its time limit.
    pub usable_until: Instant,
    /// It still runs workers that the cluster has written off.
    pub has_strays: bool,
    pub bindings: BTreeMap<WorkerId, Binding>,
    /// Devices without a worker, and the reading at which each was first seen so.
    pub vacant_since: BTreeMap<DeviceId, Instant>,
}

/// What a worker takes of its node.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub demand: Demand,
    pub slots: Vec<Option<DeviceId>>,
    pub stop_grace: Span,
    pub watts_per_gpu: Option<Watts>,
}

/// A display or an ECC reserve takes less than this; a process that has not let go takes more.
const RESIDUAL_MEMORY: Mib = Mib(1024);
/// A reading may lag, and a device takes a moment to ramp up or down.
pub(crate) const SETTLING: Span = Span::from_secs(1);
const REMEMBERED_INCARNATIONS: usize = 8;

impl Node {
    pub(crate) fn new(now: Instant, name: NodeName) -> Self {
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
            usable_until: Instant::NEVER,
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
    pub(crate) fn takes_work(&self) -> bool {
        self.is_available() && self.inventory.devices.iter().any(|device| !device.faulty)
    }

    /// Its workers, and whether the agent has yet reported each.
    pub fn workers(&self) -> impl Iterator<Item = (WorkerId, bool)> {
        self.bindings.keys().map(|id| (*id, self.launched.contains(id)))
    }

    /// Whether another agent than the one that reports was here before. A node that only its
    /// workers' records name has no incarnation to compare.
    pub(crate) fn is_taken_over(&self, report: &NodeReport) -> bool {
        self.incarnation != report.incarnation && self.sequence > 0
    }

    pub(crate) fn take_report(&mut self, now: Instant, report: NodeReport, grace: Span) {
        if self.is_taken_over(&report) {
            self.past_incarnations.insert(0, self.incarnation);
            self.past_incarnations.truncate(REMEMBERED_INCARNATIONS);
        }
        let NodeReport { incarnation, sequence, inventory, mut readings, workers, .. } = report;
        // No time has passed to book, so what the counters have gained waits for the next report.
        if self.incarnation == incarnation && now <= self.read_at {
            for (new, old) in readings.iter_mut().zip(&self.readings) {
                new.joules = old.joules.or(new.joules);
            }
        }
        self.grace = if self.incarnation == incarnation { self.grace.max(grace) } else { grace };
        self.ending &= self.inventory.ends_at == inventory.ends_at;
        (self.incarnation, self.sequence, self.inventory) = (incarnation, sequence, inventory);
        let running = workers.iter().filter(|worker| worker.exit.is_none());
        self.launched.extend(running.clone().map(|worker| worker.id));
        self.launched.retain(|id| self.bindings.contains_key(id));
        self.has_strays = running.clone().any(|worker| !self.bindings.contains_key(&worker.id));
        (self.state, self.last_heard) = (NodeState::Up, now);
        self.take_readings(now, readings);
    }

    /// Whether the change came in a report that was missed, or in one that has waited for a manager.
    pub(crate) fn has_missed(&self, change: &WorkerChange, report: &NodeReport) -> bool {
        let is_prompt = change.sequence >= report.sequence && self.state == NodeState::Up;
        change.sequence > self.sequence && !is_prompt
    }

    /// Goes back to how the node was `at` a change that was missed.
    pub(crate) fn take_change(&mut self, at: Instant, change: &WorkerChange) {
        let bound = change.running.iter().filter(|id| self.bindings.contains_key(id));
        self.launched = bound.copied().collect();
        if at > self.read_at {
            (self.readings, self.read_at) = (change.readings.clone(), at);
        }
    }

    fn take_readings(&mut self, now: Instant, mut readings: Vec<Reading>) {
        readings.truncate(self.inventory.devices.len());
        for device in &self.inventory.devices[..readings.len()] {
            let mut taken =
                self.bindings.values().flat_map(|binding| binding.slots.iter().flatten());
            if taken.any(|id| *id == device.id) {
                self.vacant_since.remove(&device.id);
            } else {
                self.vacant_since.entry(device.id.clone()).or_insert(now);
            }
        }
        (self.readings, self.read_at) = (readings, now);
    }

    /// What a device draws, if it has had no worker for a while.
    pub(crate) fn idle_draw(&self, device: usize) -> Option<Watts> {
        let watts = self.reading(device).watts?;
        let since = *self.vacant_since.get(&self.inventory.devices[device].id)?;
        (since + SETTLING <= self.read_at).then_some(watts)
    }

    pub fn belongs_to(&self, allocation: &str) -> bool {
        self.inventory.allocation.as_deref() == Some(allocation)
    }

    pub(crate) fn device_index(&self, id: &DeviceId) -> Option<usize> {
        self.inventory.devices.iter().position(|device| device.id == *id)
    }

    pub(crate) fn reading(&self, device: usize) -> Reading {
        self.readings.get(device).copied().unwrap_or_default()
    }

    /// The workers that run on `device`, with their shares.
    fn running_on(&self, device: &Device) -> impl Iterator<Item = (JobId, Option<Watts>, Gpus)> {
        let on_it = |it: &Binding| it.slots.iter().flatten().any(|id| *id == device.id);
        (self.bindings.iter().filter(move |(id, it)| self.launched.contains(id) && on_it(it))).map(
            |(id, it)| {
                (
                    id.job,
                    it.watts_per_gpu,
                    it.demand.gpu.share_of(device.memory).unwrap_or(Gpus::ONE),
                )
            },
        )
    }

    pub(crate) fn occupants(&self, device: &Device) -> Vec<(JobId, Gpus)> {
        self.running_on(device).map(|(job, _, share)| (job, share)).collect()
    }

    pub(crate) fn assumed_draw(&self, device: &Device, settings: &Settings) -> Watts {
        let booked: Gpus = self.running_on(device).map(|(.., share)| share).sum();
        let working = self.running_on(device).map(|(_, declared, share)| {
            declared.unwrap_or_else(|| settings.busy_watts(device)) * share.as_f64()
        });
        let vacant = (Gpus::ONE - booked).max(Gpus::ZERO).as_f64();
        working.sum::<Watts>() + settings.idle_watts(device) * vacant
    }

    /// If no worker runs on the device and yet its memory is taken, since when it has been vacant.
    pub(crate) fn unclean_since(&self, device: usize) -> Option<Instant> {
        self.reading(device).memory_used.filter(|&used| used > RESIDUAL_MEMORY)?;
        self.vacant_since.get(&self.inventory.devices[device].id).copied()
    }

    /// The node with nothing on it.
    pub(crate) fn empty_host(&self) -> Host {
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
    pub(crate) fn host(&self) -> Host {
        let mut host = self.empty_host();
        host.open = self.is_available() && self.state == NodeState::Up && !self.has_strays;
        for (index, device) in host.devices.iter_mut().enumerate() {
            let faulty = self.inventory.devices[index].faulty;
            device.usable = !faulty && self.unclean_since(index).is_none();
        }
        for binding in self.bindings.values() {
            for slot in &binding.slots {
                host.book(&binding.demand, slot.as_ref().and_then(|id| self.device_index(id)));
            }
        }
        host
    }
}
