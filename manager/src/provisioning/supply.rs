//! The pools and their leases, as the scheduler needs to know them.

use ebbtide_scheduler::cluster::{self, LeaseParameters, LeasePool, LeaseStage, Node, Supply};
use ebbtide_scheduler::{Cpus, Instant, Mib, Span};
use ebbtide_slurm::{Obstacle, Resources, Site};
use itertools::Itertools;

use super::pool::PoolState;
use super::{LeaseTracker, QUERY_INTERVALS, ROUND};
use crate::config::{Config, Pool, Successor};
use crate::model::{Lease, Stage};

impl LeaseTracker {
    pub fn supply(&self, config: &Config, nodes: &[Node]) -> Supply {
        // A lease stays for as long as the cluster knows its nodes, so that they get no work.
        let is_there = |lease: &&Lease| {
            let allocation = lease.id.to_string();
            matches!(lease.stage, Stage::Awaited | Stage::Held | Stage::Unwanted)
                || nodes.iter().any(|node| node.belongs_to(&allocation))
        };
        let leases = self.leases.values().filter(|lease| !lease.is_successor()).filter(is_there);
        let mut leases = leases.into_group_map_by(|lease| lease.pool.as_str());
        let booted_by = self.booted_by();
        let mut pools = (self.pools.iter())
            .map(|pool| {
                self.offered(
                    pool,
                    &leases.remove(&*pool.config.name).unwrap_or_default(),
                    booted_by,
                )
            })
            .collect_vec();
        for (name, leases) in leases.into_iter().sorted_by_key(|&(name, _)| name) {
            let (name, gpu_type) = (name.into(), leases[0].gpu_type.clone());
            let removed = PoolState::new(Pool { name, gpu_type, ..Pool::default() });
            pools.push(self.offered(&removed, &leases, booted_by));
        }
        let has_gpus = |site: &Site| site.nodes.iter().any(|node| !node.gpus.is_empty());
        Supply {
            // An admin who sets the number of CPU slots means them to be used.
            site_has_gpus: self.own.id.is_some()
                && config.agent.cpu_slots.is_none()
                && self.site.as_ref().is_none_or(has_gpus),
            pools,
            stalled: self.stalled.clone(),
            own_allocation: self.own.id.map(|id| id.to_string()),
            handover: self.own.end.zip(self.successor().and_then(Lease::expected_start)),
            own_signal_lead: self.own.signal_lead,
            successor: config
                .successor
                .as_ref()
                .and_then(|successor| self.successor_parameters(successor)),
        }
    }

    fn offered(&self, pool: &PoolState, leases: &[&Lease], booted_by: Instant) -> LeasePool {
        let config = &pool.config;
        let mut earliest_start = Instant::default();
        let in_order = leases.iter().map(|&it| {
            // A larger or longer lease may wait for reasons that the next one would not have.
            if it.nodes > 1 || !matches!(it.obstacle(), Some(Obstacle::Turn | Obstacle::Limit)) {
                return lease(it, it.due);
            }
            // One that Slurm has no estimate for waits behind those that were submitted before it.
            earliest_start = earliest_start.max(it.due);
            lease(it, if it.expected_start().is_some() { it.due } else { earliest_start })
        });
        let leases = in_order.collect();
        let earliest_start = earliest_start.max(booted_by);
        let is_blocked = self.blockage_of(pool).is_some() || self.is_failing(pool);
        LeasePool {
            name: config.name.clone(),
            gpu_type: pool.gpu_type().into(),
            gpus: config.gpus,
            gpu_memory: config.gpu_memory_mib.map(Mib),
            sliced_gpus: pool.limits.sliced_gpus,
            usual: resources(pool.usual()),
            most: resources(pool.most()),
            most_nodes: pool.most_nodes(),
            allows_gangs: !pool.limits.refuses_gangs,
            parameters: LeaseParameters {
                wait: self.wait(config),
                time_limit: Some(pool.time_limit()),
            },
            linger: config.linger,
            paused_until: if is_blocked { Instant::NEVER } else { pool.back_off.until },
            earliest_start,
            fault: self.fault_of(pool).or_else(|| self.outage.clone()),
            leases,
        }
    }

    /// When the nodes that boot are expected, and those of leases that Slurm has not listed yet and
    /// that may boot. Another node may have to be powered up too, so none is expected sooner.
    fn booted_by(&self) -> Instant {
        let awaited =
            self.leases.values().filter(|it| it.stage == Stage::Awaited && !it.is_successor());
        let dues = awaited.filter_map(|it| match it.obstacle() {
            None => Some(it.due),
            Some(_) => {
                it.state.is_empty().then(|| it.due.min(it.asked_at + QUERY_INTERVALS[0] * 2.0))
            }
        });
        dues.max().map_or(Instant::default(), |due| due + ROUND)
    }

    /// `None` if no successor can be counted on.
    fn successor_parameters(&self, successor: &Successor) -> Option<LeaseParameters> {
        self.own.id.filter(|_| self.successor.cause.is_none())?;
        let queued = self.successor();
        if queued.and_then(Lease::blockage).is_some() {
            return None;
        }
        let late =
            queued.and_then(Lease::expected_start).zip(self.own.end).map(|(at, end)| at - end);
        let own_limit = self.own.end.zip(self.own.start).map(|(end, start)| end - start);
        let limit = queued.map(|it| it.time_limit).filter(|&limit| limit > Span::ZERO);
        let wait = successor.queue_wait.max(late.unwrap_or_default());
        Some(LeaseParameters { wait, time_limit: limit.or(own_limit) })
    }
}

fn lease(lease: &Lease, due: Instant) -> cluster::Lease {
    let time_min = lease.time_min;
    cluster::Lease {
        allocation: lease.id.to_string(),
        job: lease.job,
        nodes: lease.nodes,
        resources: resources(lease.resources),
        stage: match lease.stage {
            Stage::Awaited => LeaseStage::Awaited { due, time_min, status: lease.status() },
            Stage::Held => LeaseStage::Held,
            _ => LeaseStage::Ending,
        },
    }
}

pub(super) fn resources(Resources { cpus, memory_mib }: Resources) -> cluster::Resources {
    cluster::Resources { cpus: cpus.map(Cpus::whole), memory: memory_mib.map(Mib) }
}
