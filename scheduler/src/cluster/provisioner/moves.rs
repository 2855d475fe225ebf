//! When to ask Slurm for nodes, and when to give them back.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Provisioner;
use super::capacity::{held_capacity, shortfall};
use super::packing::Packing;
use super::site_limit::NodeCap;
use crate::cluster::{Job, Lease, LeasePool, LeaseStage, Node, Nodes, Resources, View};
use crate::{Gpus, Instant, JobId, NodeName, Span};

/// Emptying a node must save this many times what the restarts lose, since an arrival or a change
/// of plan may bring the node back early.
const MIN_GAIN_OF_A_MOVE: f64 = 4.0;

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
        let caps = self.current_caps(view);
        for pool in &self.supply.pools {
            let cap_by = |when: Instant| {
                let caps = caps.iter().filter(|it| it.pool.name == pool.name && it.from <= when);
                caps.min_by_key(|cap| cap.nodes)
            };
            let soon = pool.start_if_asked_at(now) - Span::from_millis(1);
            let mut room =
                cap_by(soon).map_or(u32::MAX, |cap| cap.nodes.saturating_sub(pool.wanted_nodes()));
            moves.retain(|it| match it {
                LeaseMove::Acquire(need) if need.pool == pool.name => {
                    room.checked_sub(need.nodes).map(|left| room = left).is_some()
                }
                _ => true,
            });
            let excess =
                cap_by(now + interval).map(|cap| beyond(view, cap, &needed)).unwrap_or_default();
            let is_in_question =
                |lease: &Lease| is_late(now, pool, lease) && !needed.contains(&*lease.allocation);
            let may_keep = !packing.lacks_room_in(pool) && pool.leases.iter().any(is_in_question);
            let mut wanted = if may_keep { wanted(view, pool) } else { 0 };
            for lease in &pool.leases {
                let is_wanted = needed.contains(lease.allocation.as_str())
                    || wanted > 0 && is_late(now, pool, lease);
                let is_kept = is_wanted && !excess.contains(&lease);
                if is_kept && matches!(lease.stage, LeaseStage::Awaited { .. }) {
                    wanted = wanted.saturating_sub(lease.nodes * pool.gpus);
                } else if !is_kept {
                    moves.extend(give_back(view.nodes, &lease.allocation));
                }
            }
        }
        moves
    }

    /// Whether a restriction bounds the nodes that the pool could start now.
    pub fn is_capped(&self, view: View, pool: &str) -> bool {
        self.current_caps(view).iter().any(|it| it.bounds(pool, view.now))
    }

    /// Until when a restriction allows no node at all in the pools that the job could use.
    pub fn shut_out_until(&self, view: View, job: &Job) -> Option<Instant> {
        let caps = self.current_caps(view);
        let until = |pool: &LeasePool| {
            let own = caps.iter().filter(|it| it.nodes == 0 && it.bounds(&pool.name, view.now));
            own.map(|it| it.until).max()
        };
        let pools = self.pools().iter().filter(|pool| job.spec.demand.allows(&pool.gpu_type));
        pools.map(until).min().flatten()
    }

    /// When the plan next needs a node to be asked for, or a restriction one to be given back.
    pub fn next_move(&self, view: View) -> Instant {
        let starts = || view.plan.iter().flat_map(|(_, segments)| segments).map(|it| it.start);
        let asks =
            self.pools().iter().flat_map(|pool| starts().map(|at| at - pool.parameters.wait));
        let caps = self.current_caps(view);
        let moves = asks.chain(caps.iter().flat_map(|cap| [cap.from, cap.until]));
        moves.filter(|&at| at > view.now).min().unwrap_or(Instant::NEVER)
    }
}

/// The leases that must go for the pool to keep its cap: those that are missed least.
fn beyond<'a>(view: View, cap: &NodeCap<'a>, needed: &BTreeSet<&str>) -> Vec<&'a Lease> {
    let (pool, mut excess) = (cap.pool, cap.pool.wanted_nodes().saturating_sub(cap.nodes));
    let leases = pool.wanted_leases().filter(|_| excess > 0).sorted_by_cached_key(|lease| {
        let nodes = || view.nodes.of_allocation(&lease.allocation);
        (
            cap.kept.contains(lease),
            !cap.evicted.contains(lease),
            nodes().any(Node::is_available) && needed.contains(lease.allocation.as_str()),
            jobs_on(view, lease).filter_map(Job::allotment).map(|it| it.size).sum::<u32>(),
        )
    });
    let goes = |lease: &&Lease| {
        let left = excess.saturating_sub(lease.nodes);
        std::mem::replace(&mut excess, left) > 0
    };
    leases.take_while(goes).collect()
}

pub(super) fn jobs_on<'a>(view: View<'a>, lease: &'a Lease) -> impl Iterator<Item = &'a Job> {
    let workers = view.nodes.of_allocation(&lease.allocation).flat_map(|node| node.bindings.keys());
    workers.map(|id| id.job).dedup().filter_map(move |id| view.jobs.get(id))
}

/// What moving the jobs off a lease would lose in their restarts, in joules. `None` if one cannot
/// move or has no time to, or if the nodes would soon be empty anyway.
fn cost_of_emptying(view: View, pool: &LeasePool, lease: &Lease) -> Option<f64> {
    let (now, awake) = (view.now, view.settings.awake_watts(pool));
    let (mut joules, mut busy_until) = (0.0, now);
    for job in jobs_on(view, lease) {
        let segments = view.plan.segments(job.id).iter().filter(|it| it.end > now);
        let mut from = now;
        let staying = segments.take_while(|it| {
            job.holds(&it.allotment) && it.start <= std::mem::replace(&mut from, it.end)
        });
        let Some(last) = staying.last().filter(|_| !job.keeps_its_size()) else {
            job.run().is_none().then_some(())?;
            continue;
        };
        let forecast = view.forecast(job);
        let config = forecast.peak_configuration(&last.allotment)?;
        let due = job.spec.deadline.map(|deadline| deadline - view.slack(job, Some(deadline)));
        let due = due.into_iter().chain(job.transient.precedence.due).min();
        let fastest = forecast.peak_configuration(&last.allotment.under(None))?;
        let is_free = view.energy.next_limit_change(now).is_none_or(|at| at > last.end)
            && !view.energy.is_restricted(now);
        let gain = if is_free { 1.0 - fastest.step_s / config.step_s } else { 0.0 };
        let finish = view.plan.finish(job.id)? + config.restart - (last.end - now) * gain;
        due.is_none_or(|due| finish <= due).then_some(())?;
        let watts = config.watts + awake * (config.gpus.as_f64() / f64::from(pool.gpus.max(1)));
        (joules, busy_until) = (joules + watts.0 * config.restart.secs(), busy_until.max(last.end));
    }
    let saved = awake.0 * f64::from(lease.nodes) * (busy_until - now).secs();
    (joules * MIN_GAIN_OF_A_MOVE <= saved).then_some(joules)
}

/// The held lease that is cheapest to empty, if that pays and the others have room for its work.
fn spare_lease<'a>(
    view: View<'a>,
    interval: Span,
    packing: &Packing,
    needed: &BTreeSet<&str>,
) -> Option<&'a str> {
    // The pool that is named last is the last resort, so it is given back first.
    let pools = view.provisioner.pools().iter();
    let (spare, _) = (pools.flat_map(|pool| pool.leases.iter().map(move |it| (pool, it))).rev())
        .filter(|(_, lease)| lease.stage == LeaseStage::Held)
        .filter(|(_, lease)| needed.contains(lease.allocation.as_str()))
        .filter_map(|(pool, lease)| Some((lease, cost_of_emptying(view, pool, lease)?)))
        .min_by(|(a, x), (b, y)| {
            x.total_cmp(y).then(jobs_on(view, a).count().cmp(&jobs_on(view, b).count()))
        })?;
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
