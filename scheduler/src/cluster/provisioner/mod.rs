//! Every rule for leases: what plans may count on, when to ask Slurm for a node and when to give it
//! back. The driver tells it what Slurm has said, and makes the calls.

mod bin;
mod capacity;
mod moves;
mod packing;
mod site_limit;
pub mod supply;
mod time_limits;

use std::collections::BTreeMap;

use super::{Inventory, Job, LeasePool, LeaseStage, Node, Nodes, Settings, Supply, View};
use crate::{GpuNeed, GpuType, Instant, Resize, Span};
pub use moves::{LeaseMove, LeaseNeed};
pub use site_limit::{NodeDraws, PoolDraw};

/// Nodes that come within this of each other, or of a job's planned start, are as good as any.
const TOLERATED_DELAY: Span = Span::from_mins(1);

#[derive(Default)]
pub struct Provisioner {
    supply: Supply,
    /// From when the plan needs nodes of each type that are not held yet.
    shortfalls: BTreeMap<GpuType, Instant>,
    lingering: Lingering,
}

/// For each pool, when each node that was given back falls asleep, in order.
pub type Lingering = BTreeMap<String, Vec<Instant>>;

impl Provisioner {
    pub fn restore(lingering: Lingering) -> Self {
        Self { lingering, ..Self::default() }
    }

    pub fn lingering(&self) -> &Lingering {
        &self.lingering
    }

    /// Returns whether it has changed.
    pub fn set_supply(&mut self, now: Instant, supply: Supply, settings: &Settings) -> bool {
        supply.pools.iter().for_each(|pool| self.note_lingering(now, pool, settings));
        std::mem::replace(&mut self.supply, supply) != self.supply
    }

    pub fn set_shortfalls(&mut self, shortfalls: BTreeMap<GpuType, Instant>) {
        self.shortfalls = shortfalls;
    }

    pub fn pools(&self) -> &[LeasePool] {
        &self.supply.pools
    }

    /// Tells `nodes` which could yet be leased, which are, and how long each lasts. Returns whether
    /// jobs may now be offered something else.
    pub fn take_stock(&self, nodes: &mut Nodes, settings: &Settings) -> bool {
        let reserve = self.pools().iter().flat_map(|pool| {
            let held = pool.leases.iter().flat_map(|lease| nodes.of_allocation(&lease.allocation));
            let count = (pool.most_nodes as usize).saturating_sub(held.count());
            std::iter::repeat_n(pool.model(pool.most), count)
        });
        let site_has_gpus = self.supply.site_has_gpus || !self.pools().is_empty();
        nodes.take_stock(reserve.collect(), site_has_gpus, settings, |node| {
            let lead =
                if self.is_own(node) { self.own_lead(settings) } else { settings.time_limit_lead };
            let until = node.inventory.ends_at.map_or(Instant::NEVER, |end| end - lead);
            (self.is_leased(node), until)
        })
    }

    pub fn is_idle_lease(&self, node: &Node) -> bool {
        node.bindings.is_empty() && self.is_leased(node)
    }

    fn is_leased(&self, node: &Node) -> bool {
        let mut leases = self.pools().iter().flat_map(|pool| &pool.leases);
        leases.any(|lease| node.belongs_to(&lease.allocation))
    }

    fn is_own(&self, node: &Node) -> bool {
        self.supply.own_allocation.as_ref().is_some_and(|own| node.belongs_to(own))
    }

    fn own_lead(&self, settings: &Settings) -> Span {
        settings.time_limit_lead.max(self.supply.own_signal_lead)
    }

    /// Whether the job's plan lasts into a time that needs nodes not yet held.
    pub fn counts_on_expected_capacity(&self, view: View, job: &Job) -> bool {
        self.first_node_for(view, job).is_some()
            || view.plan.segments(job.id).iter().any(|segment| {
                self.shortfalls
                    .get(&segment.allotment.gpu_type)
                    .is_some_and(|&from| from < segment.end)
            })
    }

    /// When a job can start that needs no GPU and fits on no held node. Plans count only GPUs, so
    /// they would start it at once.
    pub fn first_node_for(&self, view: View, job: &Job) -> Option<Instant> {
        let demand = &job.spec.demand;
        let fits = |node: &&Node| {
            let Inventory { cpus, memory, .. } = node.inventory;
            demand.cpus <= cpus && demand.memory <= memory
        };
        let fitting = || view.nodes.iter().filter(fits);
        // A silent node of the manager's own is waited for, and not replaced by a lease.
        let is_open = |node: &Node| if node.is_leased { node.takes_work() } else { !node.drained };
        if demand.gpu != GpuNeed::None || job.run().is_some() || fitting().any(is_open) {
            return None;
        }
        let expected = self.expected_from(view).into_iter().filter(|(it, _)| demand.allows(it));
        expected.map(|(_, from)| from).min().or(fitting().next().map(|_| Instant::NEVER))
    }

    /// When a job can start whose own lease waits for its length or its size, or that may ask for
    /// none. The pools' other nodes would come sooner, but not for this job.
    pub fn held_back_until(&self, view: View, job: &Job) -> Option<Instant> {
        if let Some(&until) = self.supply.stalled.get(&job.id) {
            return Some(until);
        }
        let demand = &job.spec.demand;
        let pools = || self.pools().iter().filter(|pool| demand.allows(&pool.gpu_type));
        let dues = pools().flat_map(|pool| {
            pool.leases.iter().filter_map(move |lease| match lease.stage {
                LeaseStage::Awaited { due, .. } if lease.job == Some(job.id) => {
                    Some((pool, lease, due))
                }
                _ => None,
            })
        });
        let (pool, lease, due) =
            dues.min_by_key(|&(.., due)| due).filter(|_| job.run().is_none())?;
        pool.held_back(view.now, lease)?;
        let rigid = view.plan.segments(job.id).first().filter(|_| job.spec.resize == Resize::Never);
        let needed_until = view.now + rigid.map_or(Span::ZERO, |it| it.end - it.start);
        let held =
            view.nodes.iter().filter(|it| it.takes_work() && it.usable_until >= needed_until);
        let devices = held.flat_map(|node| &node.inventory.devices);
        let of_use = devices.filter(|it| view.nodes.counts(it) && demand.allows(&it.gpu_type));
        let has_choice = pools().count() > 1 || of_use.count() >= job.usable_sizes().min() as usize;
        (!has_choice).then_some(due)
    }

    /// What Slurm says of the nodes that the job could use and that are not held, if there are any.
    /// The flag is whether a lease waits for this very job.
    pub fn awaited_lease(&self, view: View, job: &Job) -> Option<(String, bool)> {
        let pools = self.supply.pools.iter().filter(|pool| job.spec.demand.allows(&pool.gpu_type));
        let awaited = pools.clone().flat_map(|pool| &pool.leases).filter_map(|lease| {
            let LeaseStage::Awaited { due, status, .. } = &lease.stage else { return None };
            Some((*due == Instant::NEVER, lease.job != Some(job.id), due, status))
        });
        if let Some((_, is_anothers, _, status)) = awaited.min() {
            return Some((status.clone(), !is_anothers));
        }
        let unasked = pools.filter(|pool| pool.unasked_nodes() > 0);
        let is_planned = |pool: &LeasePool| {
            let soon = pool.start_if_asked_at(view.now) + TOLERATED_DELAY;
            let next = view.plan.segments(job.id).iter().filter(|it| it.end > view.now);
            next.take_while(|it| it.start <= soon)
                .any(|it| it.allotment.gpu_type == pool.gpu_type && !job.holds(&it.allotment))
        };
        let pool = unasked.min_by_key(|pool| (pool.fault.is_some(), !is_planned(pool)))?;
        let status = || format!("one is about to be asked for in pool {}", pool.name);
        let is_needed = is_planned(pool) && self.counts_on_expected_capacity(view, job)
            || view.dispatcher.unplaced(job.id).is_some();
        Some((pool.fault.clone().or_else(|| is_needed.then(status))?, false))
    }
}
