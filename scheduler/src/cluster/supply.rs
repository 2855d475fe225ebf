//! Capacity that is not held yet: what the driver knows of it, and what plans may count on.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Cluster, Device, Inventory, Job, Node, ON_TIME};
use crate::{Cpus, GpuType, Gpus, Instant, JobId, Mib, Span, Steps};

/// After this many time limits, capacity is taken to be unbroken.
const TERMS_AHEAD: usize = 32;

/// What the driver knows of Slurm's queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Supply {
    pub pools: Vec<LeasePool>,
    /// Whether the site has GPUs, even if none is held or in a pool.
    pub site_has_gpus: bool,
    /// The one that the manager runs in.
    pub own_allocation: Option<String>,
    /// How long before its time limit Slurm may tell that allocation to stop.
    pub own_signal_lead: Span,
    /// From its end until Slurm expects the next one, if Slurm has said. Nothing is leased meanwhile.
    pub handover: Option<(Instant, Instant)>,
    /// The allocation that will follow it, if one will.
    pub successor: Option<LeaseParameters>,
}

/// Nodes of one kind that can be had as Slurm jobs of their own.
#[derive(Clone, Debug, PartialEq)]
pub struct LeasePool {
    pub name: String,
    pub gpu_type: GpuType,
    pub gpus: u32,
    pub gpu_memory: Option<Mib>,
    /// If they are MIG slices, how many GPUs a lease's are known to be cut from.
    pub sliced_gpus: Option<u32>,
    /// What a node is asked for with, and what it can be asked for with if the work needs more.
    pub usual: Resources,
    pub most: Resources,
    pub most_nodes: u32,
    /// Whether one lease may have several nodes.
    pub allows_gangs: bool,
    pub parameters: LeaseParameters,
    /// How long a node is kept beyond the time it would take to get it back.
    pub linger: Span,
    /// After a failure, nothing is asked for before this.
    pub paused_until: Instant,
    /// A new lease would not start before those that wait ahead of it.
    pub earliest_start: Instant,
    /// What is wrong with it, for people.
    pub fault: Option<String>,
    pub leases: Vec<Lease>,
}

/// What one node has beside its GPUs. An unknown amount is taken to be enough for any job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub cpus: Option<Cpus>,
    pub memory: Option<Mib>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaseParameters {
    /// From asking until the agent attaches.
    pub wait: Span,
    pub time_limit: Option<Span>,
}

/// One Slurm job of a pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// As its agents report it.
    pub allocation: String,
    /// The job for which it was asked for.
    pub job: Option<JobId>,
    pub nodes: u32,
    pub resources: Resources,
    pub stage: LeaseStage,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LeaseStage {
    Awaited {
        /// When its agents should attach; [`Instant::NEVER`] if Slurm will not start it.
        due: Instant,
        /// The shortest time limit that it may get.
        time_min: Span,
        /// What Slurm says of it, for people.
        status: String,
    },
    Held,
    /// It has failed or has been given back, and is about to end.
    Ending,
}

/// Some devices that come at `from`, and again after each time limit.
pub(super) struct ExpectedCapacity<'a> {
    pub gpu_type: &'a GpuType,
    pub gpus: Gpus,
    from: Instant,
    parameters: LeaseParameters,
}

impl ExpectedCapacity<'_> {
    /// When the devices can be used. `lead` is lost at the end of each term.
    pub fn windows(&self, lead: Span) -> Vec<(Instant, Instant)> {
        let Some(limit) = self.parameters.time_limit else {
            return vec![(self.from, Instant::NEVER)];
        };
        let starts =
            (0..=TERMS_AHEAD).map(|term| self.from + (limit + self.parameters.wait) * term as f64);
        let mut windows = starts.map(|start| (start, start + limit - lead)).collect_vec();
        windows.retain(|(start, end)| start < end);
        if let Some((_, end)) = windows.last_mut() {
            *end = Instant::NEVER;
        }
        windows
    }
}

impl Supply {
    pub(super) fn is_leased(&self, node: &Node) -> bool {
        let mut leases = self.pools.iter().flat_map(|pool| &pool.leases);
        leases.any(|lease| node.belongs_to(&lease.allocation))
    }
}

impl Node {
    pub fn belongs_to(&self, allocation: &str) -> bool {
        self.inventory.allocation.as_deref() == Some(allocation)
    }
}

impl LeasePool {
    /// One of its nodes, before any is held.
    pub(super) fn model(&self, resources: Resources) -> Node {
        let device = |index: u32| Device {
            memory: self.gpu_memory,
            parent: self.sliced_gpus.map(|gpus| (index % gpus.max(1)).to_string().as_str().into()),
            ..Device::new(index.to_string().as_str().into(), self.gpu_type.clone())
        };
        let inventory = Inventory {
            cpus: resources.cpus.unwrap_or(Cpus::whole(u32::MAX)),
            memory: resources.memory.unwrap_or(Mib(u64::MAX)),
            devices: (0..self.gpus).map(device).collect(),
            ..Inventory::default()
        };
        Node { inventory, ..Node::new(Instant::EPOCH, "".into()) }
    }

    pub(super) fn unasked_nodes(&self) -> u32 {
        self.most_nodes.saturating_sub(self.leases.iter().map(|lease| lease.nodes).sum())
    }

    /// When a node would attach that was asked for as soon after `when` as can be.
    pub(super) fn start_if_asked_at(&self, when: Instant) -> Instant {
        (when.max(self.paused_until) + self.parameters.wait).max(self.earliest_start)
    }
}

impl Cluster {
    pub(super) fn take_supply(&mut self, now: Instant, supply: Supply) {
        if supply != self.supply {
            self.supply = supply;
            self.capacity_changed(now);
        }
    }

    pub(super) fn nodes_of(&self, allocation: &str) -> impl Iterator<Item = &Node> {
        self.fleet.nodes().iter().filter(move |node| node.belongs_to(allocation))
    }

    fn own_nodes(&self) -> impl Iterator<Item = &Node> {
        self.supply.own_allocation.iter().flat_map(|own| self.nodes_of(own))
    }

    /// When the node is emptied ahead of its time limit.
    pub(super) fn usable_until(&self, node: &Node) -> Instant {
        let is_own = self.supply.own_allocation.as_ref().is_some_and(|own| node.belongs_to(own));
        let lead = if is_own { self.own_lead() } else { self.settings.time_limit_lead };
        node.inventory.ends_at.map_or(Instant::NEVER, |end| end - lead)
    }

    pub(super) fn own_lead(&self) -> Span {
        self.settings.time_limit_lead.max(self.supply.own_signal_lead)
    }

    /// Without a successor, all work stops with the manager, on whichever nodes.
    pub(super) fn horizon(&self) -> Instant {
        let own = self.own_nodes().next().filter(|_| self.supply.successor.is_none());
        own.map_or(Instant::NEVER, |node| self.usable_until(node))
    }

    /// The nodes that could yet be leased.
    pub(super) fn reserve(&self) -> Vec<Node> {
        let missing = self.supply.pools.iter().flat_map(|pool| {
            let held = pool.leases.iter().flat_map(|lease| self.nodes_of(&lease.allocation));
            let count = (pool.most_nodes as usize).saturating_sub(held.count());
            std::iter::repeat_n(pool.model(pool.most), count)
        });
        missing.collect()
    }

    pub(super) fn expected_capacity(&self, now: Instant) -> Vec<ExpectedCapacity<'_>> {
        let mut expected = Vec::new();
        for pool in &self.supply.pools {
            let LeasePool { gpu_type, parameters, .. } = pool;
            let if_asked_at = |when: Instant| pool.start_if_asked_at(when.max(now));
            let mut expect = |nodes: u32, from| {
                let gpus = Gpus::whole(pool.gpus) * nodes;
                expected.push(ExpectedCapacity { gpu_type, gpus, from, parameters: *parameters });
            };
            expect(pool.unasked_nodes(), if_asked_at(now));
            for lease in &pool.leases {
                let mut absent = lease.nodes;
                for node in self.nodes_of(&lease.allocation) {
                    absent = absent.saturating_sub(1);
                    let end = if node.takes_work() { node.inventory.ends_at } else { Some(now) };
                    end.into_iter().for_each(|end| expect(1, if_asked_at(end)));
                }
                match lease.stage {
                    LeaseStage::Awaited { due, .. } => expect(absent, due.max(now + ON_TIME)),
                    _ => expect(absent, if_asked_at(now)),
                }
            }
        }
        expected.extend(self.renewals(now));
        expected.retain(|capacity| capacity.gpus > Gpus::ZERO && capacity.from < Instant::NEVER);
        expected
    }

    /// The devices of the manager's own allocation, as its successors will hold them.
    fn renewals(&self, now: Instant) -> Vec<ExpectedCapacity<'_>> {
        let Some(LeaseParameters { wait, time_limit }) = self.supply.successor else {
            return Vec::new();
        };
        // A successor is told to stop as early as this allocation is.
        let lost = self.own_lead() - self.settings.time_limit_lead;
        let parameters =
            LeaseParameters { wait: wait + lost, time_limit: time_limit.map(|limit| limit - lost) };
        let mut counts = BTreeMap::<(&GpuType, Instant), Gpus>::new();
        for Node { inventory, .. } in self.own_nodes() {
            let Some(end) = inventory.ends_at else { continue };
            for device in inventory.devices.iter().filter(|device| self.fleet.counts(device)) {
                *counts.entry((&device.gpu_type, end.max(now) + wait)).or_default() += Gpus::ONE;
            }
        }
        let capacity =
            |((gpu_type, from), gpus)| ExpectedCapacity { gpu_type, gpus, from, parameters };
        counts.into_iter().map(capacity).collect()
    }

    /// What the plan uses of a type, less what is held. It is negative where there is some to spare.
    pub(super) fn shortfall(&self, now: Instant, gpu_type: &GpuType) -> Steps<Gpus> {
        let mut shortfall = Steps::constant(Gpus::ZERO);
        for job in self.jobs.values().filter(|job| job.is_live()) {
            let stretches = self.plan.segments(job.id).iter();
            for stretch in stretches.filter(|stretch| stretch.allotment.gpu_type == *gpu_type) {
                let gpus = self.gpus_taken(job, &stretch.allotment);
                let overstays =
                    job.allotment().is_some() && self.plan.finish(job.id) == Some(stretch.end);
                let end = if overstays { stretch.end.max(now + ON_TIME) } else { stretch.end };
                shortfall.update(stretch.start.max(now), end, |sum| sum + gpus);
            }
        }
        for (_, until, gpus) in self.held_capacity(now).filter(|(held, ..)| *held == gpu_type) {
            shortfall.update(Instant::DAWN, until, |sum| sum - gpus);
        }
        shortfall
    }

    /// For each type, when the plan first needs more than is held.
    pub(super) fn first_shortfalls(&self, now: Instant) -> BTreeMap<GpuType, Instant> {
        let expected = self.expected_capacity(now);
        let types = expected.iter().map(|capacity| capacity.gpu_type).unique();
        let first = |gpu_type: &GpuType| {
            let shortfall = self.shortfall(now, gpu_type);
            let (start, ..) = shortfall.pieces(now, Instant::NEVER).find(|p| p.2 > Gpus::ZERO)?;
            Some((gpu_type.clone(), start))
        };
        types.filter_map(first).collect()
    }

    /// Whether the job's plan lasts into a time that needs nodes not yet held.
    pub(super) fn counts_on_expected_capacity(&self, job: &Job) -> bool {
        self.plan.segments(job.id).iter().any(|stretch| {
            self.shortfalls.get(&stretch.allotment.gpu_type).is_some_and(|&from| from < stretch.end)
        })
    }

    /// What Slurm says of the nodes that the job could use and that are not held, if there are any.
    /// The flag is whether a lease waits for this very job.
    pub(super) fn awaited_lease(&self, job: &Job) -> Option<(String, bool)> {
        let pools = self.supply.pools.iter().filter(|pool| job.spec.demand.allows(&pool.gpu_type));
        let awaited = pools.clone().flat_map(|pool| &pool.leases).filter_map(|lease| {
            let LeaseStage::Awaited { due, status, .. } = &lease.stage else { return None };
            Some((*due == Instant::NEVER, lease.job != Some(job.id), due, status))
        });
        if let Some((_, is_anothers, _, status)) = awaited.min() {
            return Some((status.clone(), !is_anothers));
        }
        let unasked = pools.filter(|pool| pool.unasked_nodes() > 0);
        let pool = unasked.min_by_key(|pool| pool.fault.is_some())?;
        let status = || format!("one is about to be asked for in pool {}", pool.name);
        let is_needed =
            self.counts_on_expected_capacity(job) || self.unseated.contains_key(&job.id);
        Some((pool.fault.clone().or_else(|| is_needed.then(status))?, false))
    }
}
