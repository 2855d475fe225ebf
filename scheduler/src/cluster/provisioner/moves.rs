//! When to ask Slurm for nodes, and when to give them back.

use std::collections::BTreeSet;

use super::Provisioner;
use super::capacity::{held_capacity, shortfall};
use super::packing::Packing;
use crate::cluster::{Job, Lease, LeasePool, LeaseStage, Nodes, Resources, View};
use crate::{Gpus, Instant, JobId, NodeName, Span};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaseMove {
    Acquire(LeaseNeed),
    /// Let a queued lease start in a gap that is only this long.
    Shorten {
        allocation: String,
        least_time: Span,
    },
    /// Move the work off a node, so that it can be released.
    Drain(NodeName),
    Release {
        allocation: String,
    },
}

/// One more lease, as the work needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseNeed {
    pub pool: String,
    pub job: JobId,
    /// Several only if they are of no use apart.
    pub nodes: u32,
    pub resources: Resources,
    /// With a shorter time limit it would be of no use.
    pub least_time: Span,
    /// A longer time limit is worth no further wait.
    pub ample_time: Span,
}

impl Provisioner {
    /// What to ask of Slurm now, given that the next call comes within `interval`.
    pub fn lease_moves(&self, view: View, interval: Span) -> Vec<LeaseMove> {
        if self.supply.pools.is_empty() {
            return Vec::new();
        }
        let (now, packing) = (view.now, Packing::of_plan(view, interval, None));
        let mut needed = packing.needed_leases();
        if let Some(spare) = spare_lease(view, interval, &packing, &needed) {
            needed.remove(spare);
        }
        let mut moves: Vec<_> = packing.requests().collect();
        for pool in &self.supply.pools {
            let is_in_question =
                |lease: &Lease| is_late(now, pool, lease) && !needed.contains(&*lease.allocation);
            let may_keep = !packing.lacks_room_in(pool) && pool.leases.iter().any(is_in_question);
            let mut wanted = if may_keep { wanted(view, pool) } else { 0 };
            for lease in &pool.leases {
                let is_kept = needed.contains(lease.allocation.as_str())
                    || wanted > 0 && is_late(now, pool, lease);
                if is_kept && matches!(lease.stage, LeaseStage::Awaited { .. }) {
                    wanted = wanted.saturating_sub(lease.nodes * pool.gpus);
                } else if !is_kept {
                    moves.extend(give_back(view.nodes, &lease.allocation));
                }
            }
        }
        moves
    }
}

/// The least used of the held leases, if its work can move and the others have room for it.
fn spare_lease<'a>(
    view: View<'a>,
    interval: Span,
    packing: &Packing,
    needed: &BTreeSet<&str>,
) -> Option<&'a str> {
    let jobs_on = |lease: &'a Lease| {
        let workers =
            view.nodes.of_allocation(&lease.allocation).flat_map(|node| node.bindings.keys());
        workers.filter_map(|id| view.jobs.get(id.job))
    };
    // The pool that is named last is the last resort, so it is given back first.
    let leases = view.provisioner.pools().iter().flat_map(|pool| &pool.leases).rev();
    let spare = leases
        .filter(|lease| lease.stage == LeaseStage::Held)
        .filter(|lease| needed.contains(lease.allocation.as_str()))
        .filter(|lease| !jobs_on(lease).any(Job::keeps_its_size))
        .min_by_key(|lease| jobs_on(lease).count())?;
    let without = Packing::of_plan(view, interval, Some(&spare.allocation));
    let is_no_worse = without.time_on_held_nodes() >= packing.time_on_held_nodes()
        && without.needed_leases().is_subset(needed);
    is_no_worse.then_some(&spare.allocation)
}

/// How many more GPUs of the pool the jobs could use at once, if all that is held is in use.
///
/// Slurm's estimates assume that every job runs to its limit. The plan makes no use of a lease
/// that is expected late, and yet that may start at any moment.
fn wanted(view: View, pool: &LeasePool) -> u32 {
    let of_type = held_capacity(view).filter(|(gpu_type, ..)| **gpu_type == pool.gpu_type);
    let held: Gpus = of_type.map(|(.., gpus)| gpus).sum();
    let spare = Gpus::ZERO - shortfall(view, &pool.gpu_type).at(view.now);
    let is_served_elsewhere = |job: &Job| {
        let other = job.allotment().filter(|held| held.gpu_type != pool.gpu_type);
        other.is_some_and(|held| job.is_pinned() || held.size >= job.usable_sizes().max())
    };
    let jobs = view.jobs.live().filter(|job| job.blocker().is_none() && !is_served_elsewhere(job));
    let most = jobs.filter(|job| job.spec.demand.allows(&pool.gpu_type)).map(|job| {
        job.spec.demand.gpu.share_of(None).unwrap_or(Gpus::ONE) * job.usable_sizes().max()
    });
    let bounds =
        [&view.energy.outlook().ceiling, view.energy.limits()].map(|it| it.gpus.at(view.now));
    let most = bounds.into_iter().flatten().fold(most.sum(), Gpus::min);
    if spare >= Gpus::whole(pool.gpus) { 0 } else { (most - held).as_f64().ceil() as u32 }
}

/// The next steps in giving a lease back. A node is closed before it is released, or work could
/// be placed on it in between.
fn give_back(nodes: &Nodes, allocation: &str) -> Vec<LeaseMove> {
    let nodes = || nodes.of_allocation(allocation);
    if nodes().all(|node| !node.is_available() && node.bindings.is_empty()) {
        return vec![LeaseMove::Release { allocation: allocation.into() }];
    }
    let open = nodes().filter(|node| node.is_available());
    open.map(|node| LeaseMove::Drain(node.name.clone())).collect()
}

fn is_late(now: Instant, pool: &LeasePool, lease: &Lease) -> bool {
    matches!(lease.stage, LeaseStage::Awaited { due, .. } if due > now + pool.parameters.wait)
}
