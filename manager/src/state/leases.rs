//! Where the book of leases meets the cluster.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Closing, Event, LeaseMove, Node};
use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::{Phase, QueuedJob, SlurmError, SlurmJobId};
use itertools::Itertools;
use tonic::Status;

use super::State;
use crate::leases::{AgentCommand, Call, Findings, Lease, ROUND, Stage, host_of};
use crate::wire;

/// Of the leases that have ended, this many are shown.
const SHOWN_ENDED: usize = 10;

impl State {
    /// Returns what to ask of Slurm, and whether a successor should take over now. Without `agent`,
    /// nothing is submitted.
    pub fn attend_to_leases(
        &mut self,
        mut findings: Findings,
        agent: Option<AgentCommand>,
    ) -> Result<(Vec<Call>, bool), Status> {
        if findings.site.is_some() || findings.failure.is_some() {
            // Submissions wait for a commit that shows the book to be ready.
            self.save_usage();
        }
        self.leases.take_findings(&mut findings);
        self.leases.observe(self.now, self.cluster.nodes());
        findings.farewells.iter().for_each(|farewell| self.take_farewell(farewell));
        let mut calls = Vec::new();
        if let Some(queue) = &findings.queue {
            self.take_listing(queue);
            calls = self.leases.shortenings();
        }
        self.forget_ended_leases();
        self.tell_supply();
        // The plan must have taken all that in before anything is asked for or given back by it.
        self.tick();

        let mut needs = Vec::new();
        for lease_move in self.cluster.lease_moves(self.now, ROUND * 2.0) {
            match lease_move {
                LeaseMove::Acquire(need) => needs.push(need),
                LeaseMove::Drain(node) => self.handle(Event::Drain { node, drained: true })?,
                LeaseMove::Release { allocation } => self.release(&allocation),
            }
        }
        let config = self.around.config();
        let own_nodes = || self.cluster.nodes().iter().filter(|node| !node.is_leased);
        let holds_gpus = own_nodes()
            .flat_map(|node| &node.inventory.devices)
            .any(|it| !it.gpu_type.is_cpu_slot());
        let is_idle = own_nodes().all(|node| node.workers().next().is_none());
        if let Some(agent) = agent {
            let has_work = self.cluster.jobs().any(|job| job.ended.is_none());
            let overlaps = !config.pools.is_empty() && !holds_gpus;
            let successor = config.successor.as_ref();
            calls.extend(self.leases.submissions(self.now, &needs, &agent));
            calls.extend(self.leases.attend_to_successor(self.now, successor, has_work, overlaps));
        }
        calls.splice(..0, self.leases.cancellations(self.now));
        self.tell_supply();
        Ok((calls, is_idle && self.leases.successor_is_waiting()))
    }

    pub fn take_submission(
        &mut self,
        lease: Lease,
        answer: Result<SlurmJobId, SlurmError>,
    ) -> Result<(), Status> {
        match answer {
            Ok(SlurmJobId(id)) => self.leases.submitted(Lease { id, ..lease }),
            Err(error) => self.leases.refused(self.now, &lease, &error),
        }
        self.tell_supply();
        Ok(())
    }

    /// A manager hands over if a successor is there to follow it.
    pub fn closing(&mut self, queue: Option<Vec<QueuedJob>>) -> Closing {
        queue.inspect(|queue| self.take_listing(queue));
        match self.leases.successor().filter(|successor| successor.blockage().is_none()) {
            Some(_) => Closing::Handover,
            None => Closing::Shutdown,
        }
    }

    /// The leases' agents stop their workers and leave, even if the manager is killed meanwhile.
    pub fn release_all(&mut self, queue: Option<Vec<QueuedJob>>, is_for_good: bool) -> Vec<Call> {
        self.leases.observe(self.now, self.cluster.nodes());
        queue.inspect(|queue| self.take_listing(queue));
        let leases = self.leases.leases.values().filter(|it| is_for_good || !it.is_successor());
        for id in leases.map(|lease| lease.id).collect_vec() {
            self.leases.release(self.now, id);
        }
        self.renew_orders();
        self.tell_supply();
        self.leases.cancellations(self.now)
    }

    fn release(&mut self, allocation: &str) {
        let Some(lease) = self.leases.lease_of(allocation) else { return };
        if lease.is_wanted() || lease.stage == Stage::Unwanted {
            self.leases.release(self.now, lease.id);
            let nodes = self.cluster.nodes().iter().filter(|node| node.belongs_to(allocation));
            self.effects.orders.extend(nodes.map(|node| node.name.clone()));
        }
    }

    pub(super) fn lease_of(&self, node: &Node) -> Option<&Lease> {
        self.leases.lease_of(node.inventory.allocation.as_ref()?)
    }

    /// Takes what a report says of its lease. Returns the lease's end, if Slurm has listed it: an
    /// agent asks only once, and a time limit can be changed.
    pub(super) fn take_lease_news(&mut self, report: &v1::NodeReport) -> Option<Instant> {
        let lease = self.leases.lease_of(&report.allocation)?;
        let (id, end) = (lease.id, lease.end.filter(|_| lease.phase() == Phase::Running));
        if report.stopping && lease.is_wanted() {
            self.leases.lose(self.now, id, "was preempted or cancelled".into(), Vec::new());
            self.tell_supply();
        }
        end
    }

    fn take_farewell(&mut self, farewell: &v1::Farewell) {
        let times = farewell.started_at.zip(farewell.ended_at);
        let Some((report, (started_at, ended_at))) = farewell.report.as_ref().zip(times) else {
            return;
        };
        let (started_at, at) = (wire::instant(started_at), wire::instant(ended_at));
        if let Ok(last) = wire::node_report(report) {
            self.agents.forget(&last.name);
            self.notify(Event::LastReport { report: last.into(), at });
        }
        let Some(id) = self.leases.lease_of(&report.allocation).map(|it| it.id) else { return };
        let host = host_of(&report.node).to_owned();
        let Some(lease) = self.leases.leases.get_mut(&id) else { return };
        lease.last_seen = lease.last_seen.max(at);
        if lease.started().is_none() {
            (lease.start, lease.node_names) = (Some(started_at), vec![host.clone()]);
        }
        if report.stopping {
            self.take_lease_news(report);
        } else if started_at < self.around.started_at || farewell.fault.is_empty() {
            // Work may still run on the lease's other nodes.
            lease.stage = if lease.is_wanted() { Stage::Unwanted } else { lease.stage };
        } else {
            let cause = format!("gave up on {host}: {}", farewell.fault);
            self.leases.lose(self.now, id, cause, vec![host]);
        }
    }

    /// Books what Slurm billed for the leases that have ended, and no agent's report covered.
    fn take_listing(&mut self, queue: &[QueuedJob]) {
        self.leases.credit(self.cluster.take_metered());
        for id in self.leases.reconcile(self.now, queue) {
            let Some(lease) = self.leases.leases.get(&id) else { continue };
            let Some((until, gpus @ 1..)) = lease.end.zip(Some(lease.total_gpus())) else {
                continue;
            };
            let metered = Span::from_secs_f64(lease.metered / f64::from(gpus));
            let from = until - (lease.billed(self.now) - metered);
            let gpu_type = lease.gpu_type.as_str().into();
            self.notify(Event::Unmetered { gpu_type, gpus, from, until });
        }
    }

    /// A node that is cut off runs on after its lease has ended, so one with workers is left to fall
    /// silent, unless its agent was already stopping them.
    fn forget_ended_leases(&mut self) {
        let is_gone = |node: &&Node| {
            let is_empty = node.workers().next().is_none();
            self.lease_of(node).is_some_and(Lease::has_ended)
                && !self.agents.is_connected(&node.name)
                && (is_empty || self.agents.is_stopping(&node.name))
        };
        let gone = self.cluster.nodes().iter().filter(is_gone);
        for name in gone.map(|node| node.name.clone()).collect_vec() {
            self.agents.forget(&name);
            self.notify(Event::NodeGone(name));
        }
    }

    pub(super) fn tell_supply(&mut self) {
        let supply = self.leases.supply(&self.around.config(), self.cluster.nodes());
        self.notify(Event::Supply(supply));
    }

    /// Those that have not ended, and the last few that have.
    pub fn shown_leases(&self) -> Vec<v1::Lease> {
        let (ended, live): (Vec<_>, Vec<_>) =
            self.leases.leases.values().partition(|it| it.has_ended());
        let ended = &ended[ended.len().saturating_sub(SHOWN_ENDED)..];
        ended.iter().chain(&live).map(|lease| wire::lease(lease, self.now)).collect()
    }
}
