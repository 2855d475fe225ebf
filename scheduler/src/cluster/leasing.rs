//! Capacity that is not held yet: what plans may count on, and when to ask Slurm for it or give it back.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Cluster, Device, Inventory, Job, Node};
use crate::{Cpus, GpuType, Gpus, Instant, Mib, NodeName, Span, Steps};

/// After this many time limits, capacity is taken to be unbroken.
const TERMS_AHEAD: usize = 32;

/// What the driver knows of Slurm's queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Supply {
    pub pools: Vec<LeasePool>,
    /// The one that the manager runs in.
    pub own_allocation: Option<String>,
    /// The allocation that will follow it, if one will.
    pub successor: Option<Terms>,
}

/// Nodes of one kind that can be had one at a time, each as its own Slurm job.
#[derive(Clone, Debug, PartialEq)]
pub struct LeasePool {
    pub gpu_type: GpuType,
    pub gpus: u32,
    pub gpu_memory: Option<Mib>,
    /// Unknown ones are taken to be enough for any job.
    pub cpus: Option<Cpus>,
    pub memory: Option<Mib>,
    pub most_nodes: u32,
    pub terms: Terms,
    /// How long a node is kept beyond the time it would take to get it back.
    pub linger: Span,
    /// After a failure, nothing is asked for before this.
    pub paused_until: Instant,
    pub leases: Vec<Lease>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// From asking until the agent attaches.
    pub wait: Span,
    pub time_limit: Option<Span>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// As its agent reports it.
    pub allocation: String,
    /// When it should attach, if it has yet to.
    pub due: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaseMove {
    /// Ask for one more node of the pool with this index.
    Acquire {
        pool: usize,
    },
    /// Move the work off a node, so that it can be released.
    Drain(NodeName),
    Release {
        allocation: String,
    },
}

/// Some devices that come at `from`, and again after each time limit.
pub(super) struct Prospect<'a> {
    pub gpu_type: &'a GpuType,
    pub gpus: Gpus,
    from: Instant,
    terms: Terms,
}

impl Prospect<'_> {
    /// When the devices can be used. `lead` is lost at the end of each term.
    pub fn windows(&self, lead: Span) -> Vec<(Instant, Instant)> {
        let Some(limit) = self.terms.time_limit else { return vec![(self.from, Instant::NEVER)] };
        let starts =
            (0..=TERMS_AHEAD).map(|term| self.from + (limit + self.terms.wait) * term as f64);
        let mut windows = starts.map(|start| (start, start + limit - lead)).collect_vec();
        windows.retain(|(start, end)| start < end);
        if let Some((_, end)) = windows.last_mut() {
            *end = Instant::NEVER;
        }
        windows
    }
}

impl LeasePool {
    /// One of its nodes, as far as the config tells.
    pub(super) fn model(&self) -> Node {
        let device = |index: u32| Device {
            memory: self.gpu_memory,
            ..Device::new(index.to_string().as_str().into(), self.gpu_type.clone())
        };
        let inventory = Inventory {
            cpus: self.cpus.unwrap_or(Cpus::whole(u32::MAX)),
            memory: self.memory.unwrap_or(Mib(u64::MAX)),
            devices: (0..self.gpus).map(device).collect(),
            ..Inventory::default()
        };
        Node { inventory, ..Node::new(Instant::EPOCH, "".into()) }
    }
}

impl Cluster {
    pub(super) fn take_supply(&mut self, now: Instant, supply: Supply) {
        if supply != self.supply {
            self.supply = supply;
            self.capacity_changed(now);
        }
    }

    fn leased_node(&self, lease: &Lease) -> Option<&Node> {
        self.nodes_of(&lease.allocation).next()
    }

    fn nodes_of(&self, allocation: &str) -> impl Iterator<Item = &Node> {
        let nodes = self.fleet.nodes().iter();
        nodes.filter(move |node| node.inventory.allocation.as_deref() == Some(allocation))
    }

    fn own_nodes(&self) -> impl Iterator<Item = &Node> {
        self.supply.own_allocation.iter().flat_map(|own| self.nodes_of(own))
    }

    /// Nothing runs without a manager, on whichever nodes.
    pub(super) fn horizon(&self) -> Instant {
        let end = self.own_nodes().find_map(|node| node.inventory.ends_at);
        let end = end.filter(|_| self.supply.successor.is_none());
        end.map_or(Instant::NEVER, |end| end - self.settings.time_limit_lead)
    }

    /// The nodes that could yet be leased.
    pub(super) fn reserve(&self) -> Vec<Node> {
        let missing = self.supply.pools.iter().flat_map(|pool| {
            let held = pool.leases.iter().filter_map(|lease| self.leased_node(lease)).count();
            std::iter::repeat_n(pool.model(), (pool.most_nodes as usize).saturating_sub(held))
        });
        missing.collect()
    }

    pub(super) fn prospects(&self, now: Instant) -> Vec<Prospect<'_>> {
        let mut prospects = Vec::new();
        for pool in &self.supply.pools {
            let LeasePool { gpu_type, terms, .. } = pool;
            let if_asked_at = |when: Instant| when.max(now).max(pool.paused_until) + terms.wait;
            let mut expect = |nodes: u32, from| {
                let gpus = Gpus::whole(pool.gpus) * nodes;
                prospects.push(Prospect { gpu_type, gpus, from, terms: *terms });
            };
            expect(pool.most_nodes.saturating_sub(pool.leases.len() as u32), if_asked_at(now));
            for lease in &pool.leases {
                match self.leased_node(lease) {
                    None => expect(1, lease.due.max(now + super::ON_TIME)),
                    Some(node) if !node.is_available() => expect(1, if_asked_at(now)),
                    Some(node) => node.inventory.ends_at.into_iter().for_each(|end| {
                        expect(1, if_asked_at(end));
                    }),
                }
            }
        }
        prospects.extend(self.renewals(now));
        prospects
    }

    /// The devices of the manager's own allocation, as its successors will hold them.
    fn renewals(&self, now: Instant) -> Vec<Prospect<'_>> {
        let Some(terms) = self.supply.successor else { return Vec::new() };
        let mut counts = BTreeMap::<(&GpuType, Instant), Gpus>::new();
        for Node { inventory, .. } in self.own_nodes() {
            let Some(end) = inventory.ends_at else { continue };
            for device in &inventory.devices {
                *counts.entry((&device.gpu_type, end.max(now) + terms.wait)).or_default() +=
                    Gpus::ONE;
            }
        }
        let prospect = |((gpu_type, from), gpus)| Prospect { gpu_type, gpus, from, terms };
        counts.into_iter().map(prospect).collect()
    }

    /// What the plan uses of a type, less what is held. It is negative where there is some to spare.
    fn shortfall(&self, now: Instant, gpu_type: &GpuType) -> Steps<Gpus> {
        let mut shortfall = Steps::constant(Gpus::ZERO);
        for job in self.jobs.values().filter(|job| job.ended.is_none()) {
            let stretches = self.plan.stretches(job.id).iter();
            for stretch in stretches.filter(|stretch| stretch.allotment.gpu_type == *gpu_type) {
                let gpus = self.gpus_taken(job, &stretch.allotment);
                let overstays = job.held.is_some() && self.plan.finish(job.id) == Some(stretch.end);
                let end =
                    if overstays { stretch.end.max(now + super::ON_TIME) } else { stretch.end };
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
        let prospects = self.prospects(now);
        let types = prospects.iter().map(|prospect| prospect.gpu_type).unique();
        let first = |gpu_type: &GpuType| {
            let shortfall = self.shortfall(now, gpu_type);
            let (start, ..) = shortfall.pieces(now, Instant::NEVER).find(|p| p.2 > Gpus::ZERO)?;
            Some((gpu_type.clone(), start))
        };
        types.filter_map(first).collect()
    }

    /// Whether the job's plan lasts into a time that needs nodes not yet held.
    pub(super) fn counts_on_prospects(&self, job: &Job) -> bool {
        self.plan.stretches(job.id).iter().any(|stretch| {
            self.shortfalls.get(&stretch.allotment.gpu_type).is_some_and(|&from| from < stretch.end)
        })
    }

    /// What to ask of Slurm now, given that the next call comes within `interval`.
    pub fn lease_moves(&self, now: Instant, interval: Span) -> Vec<LeaseMove> {
        let pools = self.supply.pools.iter().enumerate();
        let by_type =
            pools.sorted_by_key(|(_, pool)| &pool.gpu_type).chunk_by(|(_, pool)| &pool.gpu_type);
        let mut moves = Vec::new();
        for (gpu_type, pools) in &by_type {
            let pools = pools.collect_vec();
            let mut shortfall = self.shortfall(now, gpu_type);
            let peak = |shortfall: &Steps<Gpus>, ahead: Span| {
                let pieces = shortfall.pieces(now, now + ahead + interval);
                pieces.map(|(.., gpus)| gpus).max().unwrap_or_default()
            };
            let count_in = |shortfall: &mut Steps<Gpus>, gpus: Gpus| {
                shortfall.update(Instant::DAWN, Instant::NEVER, |sum| sum - gpus);
            };
            for (_, pool) in &pools {
                let awaited = pool.leases.iter().filter(|lease| self.leased_node(lease).is_none());
                count_in(&mut shortfall, Gpus::whole(pool.gpus) * awaited.count() as u32);
            }
            for &(index, pool) in &pools {
                let (node, mut leases) = (Gpus::whole(pool.gpus), pool.leases.len());
                while peak(&shortfall, pool.terms.wait) > Gpus::ZERO
                    && leases < pool.most_nodes as usize
                    && pool.paused_until <= now
                {
                    moves.push(LeaseMove::Acquire { pool: index });
                    count_in(&mut shortfall, node);
                    leases += 1;
                }
            }
            // The pool that is named last is the last resort, so it is given back first.
            for (_, pool) in pools.iter().rev() {
                let (gpus, ahead) = (Gpus::whole(pool.gpus), pool.terms.wait + pool.linger);
                for (lease, node) in self.least_needed_first(pool) {
                    let is_closed = node.is_some_and(|node| !node.is_available());
                    if !is_closed && peak(&shortfall, ahead) + gpus > Gpus::ZERO {
                        continue;
                    } else if !is_closed {
                        count_in(&mut shortfall, Gpus::ZERO - gpus);
                    }
                    moves.extend(self.give_back(&lease.allocation));
                }
            }
        }
        moves
    }

    /// Without the nodes that run a job which cannot move.
    fn least_needed_first<'a>(
        &'a self,
        pool: &'a LeasePool,
    ) -> impl Iterator<Item = (&'a Lease, Option<&'a Node>)> {
        let is_tied = |node: &Node| {
            node.tenants.keys().filter_map(|id| self.jobs.get(&id.job)).any(Job::keeps_its_size)
        };
        (pool.leases.iter().rev().map(|lease| (lease, self.leased_node(lease))))
            .filter(move |(_, node)| !node.is_some_and(is_tied))
            .sorted_by_key(|(_, node)| node.map(|node| node.tenants.len()))
    }

    /// The next step in giving a lease back, if it is not to wait for its workers. A node is closed
    /// before it is released, or work could be placed on it in between.
    pub fn give_back(&self, allocation: &str) -> Option<LeaseMove> {
        match self.nodes_of(allocation).next() {
            Some(node) if node.is_available() => Some(LeaseMove::Drain(node.name.clone())),
            Some(node) if !node.tenants.is_empty() => None,
            _ => Some(LeaseMove::Release { allocation: allocation.into() }),
        }
    }
}
