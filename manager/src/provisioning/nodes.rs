//! What follows from the agents of a lease: that they attach, fail to, or leave.

use ebbtide_scheduler::cluster::{Node, NodeReport};
use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::Resources;
use itertools::Itertools;

use super::{LeaseTracker, ROUND};
use crate::model::{Lease, Stage, host_of};

const REMEMBERED_WAITS: usize = 5;
/// For how long a lease that has ended is still shown.
const RETENTION: Span = Span::from_hours(1);

/// An agent tries Slurm for 40 s, and then waits 30 s for NVML.
const ATTACH_TIMEOUT: Span = Span::from_mins(2);

/// What the agent of a lease leaves in the state folder when it exits.
pub struct Farewell {
    pub report: NodeReport,
    /// Slurm had told it to stop.
    pub was_stopped: bool,
    pub started_at: Instant,
    pub ended_at: Instant,
    /// Why it gave up, if it did.
    pub fault: Option<String>,
}

impl LeaseTracker {
    /// Brings the leases in line with the nodes whose agents have attached, and with the time.
    pub fn observe(&mut self, now: Instant, nodes: &[Node]) {
        let attached = nodes.iter().filter_map(|node| {
            Some((self.lease_of(node.inventory.allocation.as_ref()?)?.id, node))
        });
        for (id, nodes) in attached.into_group_map().into_iter().sorted_by_key(|(id, _)| *id) {
            let Some(lease) = self.leases.get_mut(&id) else { continue };
            lease.has_attached = true;
            lease.has_run_work |= nodes.iter().any(|node| node.workers().next().is_some());
            lease.last_seen = nodes.iter().map(|node| node.read_at).fold(lease.last_seen, Ord::max);
            if lease.stage == Stage::Awaited && nodes.len() >= lease.nodes as usize {
                self.attached(now, id, &nodes);
            }
        }
        self.give_up_on_absent_agents(now, nodes);
        self.revise_dues(now, |lease| lease.due < now + ROUND * 1.5);
        self.pools.iter_mut().for_each(|pool| pool.forget_the_outdated(now));
        self.refusals.retain(|&(at, _)| now < at + RETENTION);
        self.leases
            .retain(|_, it| !matches!(it.stage, Stage::Ended { at } if at + RETENTION <= now));
    }

    fn attached(&mut self, now: Instant, id: u32, nodes: &[&Node]) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        for Node { name, inventory, .. } in nodes {
            let host = host_of(name.as_str());
            let found = inventory.devices.iter().map(|device| device.gpu_type.as_str()).counts();
            if inventory.devices.iter().any(|device| device.faulty) {
                let cause = format!(
                    "got a GPU that does not work on {host}; see leases/{id}.out in the state folder"
                );
                return self.lose(now, id, cause, vec![host.into()]);
            } else if found.get(&*lease.gpu_type).is_none_or(|&count| count < lease.gpus as usize) {
                let found =
                    found.iter().map(|(name, count)| format!("{count} of type {name}")).join(", ");
                let cause =
                    format!("got {found}; set the pool's `gpu_type` and `gpus` to what it gets");
                return self.lose(now, id, cause, Vec::new());
            }
        }
        let Some(granted) = nodes.first().map(|node| &node.inventory) else { return };
        lease.stage = Stage::Held;
        let lease = lease.clone();
        if !lease.was_obstructed {
            let waits = self.waits.0.entry(lease.pool.clone()).or_default();
            waits.insert(0, now - lease.asked_at);
            waits.truncate(REMEMBERED_WAITS);
        }
        let Some(pool) = self.pool_mut(&lease.pool) else { return };
        (pool.is_in_doubt, pool.back_off.cause) = (false, None);
        let parents = granted.devices.iter().filter_map(|it| it.parent.as_ref()).unique().count();
        if parents > 0 {
            pool.learn(now, None).sliced_gpus = Some(parents as u32);
        }
        let (cpus, mib) = (granted.cpus.as_f64() as u32, granted.memory.0);
        let Resources { cpus: asked_cpus, memory_mib: asked_mib } = lease.resources;
        if let Some(asked) = asked_cpus.filter(|&asked| cpus < asked) {
            let note = format!("Slurm grants {cpus} of the {asked} CPUs that are asked for");
            pool.learn(now, Some(note)).resources.cpus = Some(cpus);
        }
        if let Some(asked) = asked_mib.filter(|&asked| mib < asked) {
            let note = format!("Slurm grants {mib} of the {asked} MiB of RAM that are asked for");
            pool.learn(now, Some(note)).resources.memory_mib = Some(mib);
        }
    }

    fn give_up_on_absent_agents(&mut self, now: Instant, attached: &[Node]) {
        let is_overdue = |lease: &&Lease| {
            let since = lease.running_since.filter(|_| !lease.is_successor());
            lease.stage == Stage::Awaited && since.is_some_and(|at| at + ATTACH_TIMEOUT <= now)
        };
        for Lease { id, mut node_names, .. } in
            self.leases.values().filter(is_overdue).cloned().collect_vec()
        {
            node_names.retain(|host| {
                !attached.iter().any(|it| it.name.as_str() == format!("{host}+{id}"))
            });
            let hosts = node_names.join(",");
            let cause = format!(
                "runs, but no agent has attached on {hosts}; see leases/{id}.out in the state folder"
            );
            self.lose(now, id, cause, node_names);
        }
    }

    /// Slurm has told the agent of `allocation` to stop.
    pub fn take_stop(&mut self, now: Instant, allocation: &str) {
        if let Some(id) = self.lease_of(allocation).map(|lease| lease.id) {
            self.lose(now, id, "was preempted or cancelled".into(), Vec::new());
        }
    }

    /// `since` is this manager's start. An agent that began earlier may have given up for want of one.
    pub fn take_farewell(&mut self, now: Instant, farewell: &Farewell, since: Instant) {
        let Some(allocation) = &farewell.report.inventory.allocation else { return };
        let Some(id) = self.lease_of(allocation).map(|it| it.id) else { return };
        let Some(lease) = self.leases.get_mut(&id) else { return };
        let host = host_of(farewell.report.name.as_str()).to_owned();
        lease.last_seen = lease.last_seen.max(farewell.ended_at);
        if lease.started().is_none() {
            (lease.start, lease.node_names) = (Some(farewell.started_at), vec![host.clone()]);
        }
        match &farewell.fault {
            _ if farewell.was_stopped => self.take_stop(now, allocation),
            Some(fault) if farewell.started_at >= since => {
                self.lose(now, id, format!("gave up on {host}: {fault}"), vec![host]);
            }
            // Work may still run on the lease's other nodes.
            _ if lease.is_wanted() => lease.stage = Stage::Unwanted,
            _ => {}
        }
    }
}
