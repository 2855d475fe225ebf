//! The agents' streams: reports in, orders out.

use std::collections::HashMap;

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Closing, Event, Node, NodeState};
use ebbtide_scheduler::{NodeName, Span};
use tokio::sync::watch;
use tonic::Status;

use super::State;
use crate::journal::Kind;
use crate::leases::Stage;
use crate::store::{Document, Write};
use crate::wire::{self, duration, timestamp};

/// Under a power limit, a job that draws more than expected must be noticed soon.
const WATCHFUL_INTERVAL: Span = Span::from_secs(1);

/// One agent's stream. Only the latest orders matter, so a slow agent holds nothing up.
pub type Link = watch::Sender<v1::Orders>;

#[derive(Default)]
pub(super) struct Agents {
    by_node: HashMap<NodeName, Agent>,
    sequence: u64,
    dismissed: bool,
}

impl Agents {
    pub fn is_connected(&self, node: &NodeName) -> bool {
        self.by_node.get(node).is_some_and(|agent| !agent.link.is_closed())
    }

    pub fn is_stopping(&self, node: &NodeName) -> bool {
        self.by_node.get(node).is_some_and(|agent| agent.is_stopping)
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.by_node.remove(node);
    }
}

struct Agent {
    link: Link,
    incarnation: u64,
    is_stopping: bool,
    /// As last reported, with what only people need: models, utilization, reasons.
    devices: Vec<v1::Device>,
}

impl State {
    pub fn take_report(&mut self, report: v1::NodeReport, link: Link) -> Result<(), Status> {
        let mut parsed = wire::node_report(&report)?;
        let name = parsed.name.clone();
        let known = self.agents.by_node.get(&name);
        // Taking this one would write off the workers of an agent that is plainly alive.
        if known.is_some_and(|old| old.incarnation != report.incarnation && !old.link.is_closed()) {
            let message = format!("another agent is still connected for node {name}");
            return Err(Status::unavailable(message));
        } else if known.is_none_or(|old| !old.link.same_channel(&link)) {
            let message =
                format!("node {name} has attached, with {} devices", report.devices.len());
            self.announce(Kind::NodeAttached, message);
        }
        parsed.inventory.ends_at = self.take_lease_news(&report).or(parsed.inventory.ends_at);
        self.handle(Event::Report(parsed.into()))?;
        if self.drained.contains(&name) && self.cluster.node(&name).is_some_and(|it| !it.drained) {
            self.handle(Event::Drain { node: name.clone(), drained: true })?;
        }
        let v1::NodeReport { incarnation, stopping: is_stopping, devices, .. } = report;
        let agent = Agent { link, incarnation, is_stopping, devices };
        self.agents.by_node.insert(name, agent);
        Ok(())
    }

    pub fn drain(&mut self, node: NodeName, drained: bool) -> Result<(), Status> {
        let was_remembered = !drained && self.drained.remove(&node);
        if !was_remembered || self.cluster.node(&node).is_some() {
            self.handle(Event::Drain { node: node.clone(), drained })?;
        }
        // A leased node is given back, and its name never returns.
        if drained && self.cluster.node(&node).is_some_and(|node| !node.is_leased) {
            self.drained.insert(node);
        }
        self.write(Write::document(Document::Drained, &self.drained));
        Ok(())
    }

    pub(super) fn reported_devices(&self, node: &NodeName) -> &[v1::Device] {
        self.agents.by_node.get(node).map_or(&[], |agent| &agent.devices)
    }

    /// A silent node gets none: its agent's grace must have begun by the time it fell silent.
    pub(super) fn send_orders(&mut self, name: &NodeName) {
        self.agents.sequence += 1;
        let node = self.cluster.node(name).filter(|node| node.state == NodeState::Up);
        if let Some((node, agent)) = node.zip(self.agents.by_node.get(name)) {
            agent.link.send_replace(self.orders(node));
        }
    }

    fn orders(&self, node: &Node) -> v1::Orders {
        let workers = node.workers().filter_map(|(id, is_launched)| {
            let job = self.cluster.job(id.job)?;
            let worker = job.workers().iter().find(|worker| worker.id == id)?;
            Some(v1::WorkerOrder {
                id: wire::pack(id),
                launch: (!is_launched).then(|| self.launch(job, worker)).flatten(),
                stop: worker.must_stop(),
                stop_if_alone_at: self.cluster.must_yield_at(self.now, job).and_then(timestamp),
            })
        });
        let config = &self.around.config().agent;
        let report_interval = match self.cluster.limits().power.at(self.now) {
            Some(_) => config.report_interval.min(WATCHFUL_INTERVAL),
            None => config.report_interval,
        };
        let power_limits = self.cluster.power_limits(node);
        v1::Orders {
            epoch: self.around.epoch,
            sequence: self.agents.sequence,
            workers: workers.collect(),
            grace: duration(config.grace),
            report_interval: duration(report_interval),
            power_limits: power_limits.map(|(id, limit)| (id.to_string(), limit.0)).collect(),
            leave: self.agents.dismissed && !self.outlasts_manager(node)
                || self.lease_of(node).is_some_and(|it| matches!(it.stage, Stage::Released { .. })),
            last_report: node.sequence,
        }
    }

    pub(super) fn renew_orders(&mut self) {
        self.effects.orders.extend(self.cluster.nodes().iter().map(|node| node.name.clone()));
    }

    fn outlasts_manager(&self, node: &Node) -> bool {
        node.is_leased && self.cluster.closing() == Some(Closing::Handover)
    }

    fn nodes_that_end(&self) -> impl Iterator<Item = &Node> {
        self.cluster.nodes().iter().filter(|node| !self.outlasts_manager(node))
    }

    /// Whether no worker is left that the manager could wait for.
    pub fn is_quiet(&self) -> bool {
        let mut nodes = self.nodes_that_end();
        nodes.all(|node| node.state == NodeState::Silent || node.workers().next().is_none())
    }

    /// Tells the agents to exit. Returns their streams, which end when they have.
    pub fn dismiss_agents(&mut self) -> Vec<Link> {
        self.agents.dismissed = true;
        self.renew_orders();
        let agents = self.nodes_that_end().filter_map(|node| self.agents.by_node.get(&node.name));
        agents.map(|agent| agent.link.clone()).collect()
    }

    /// So that the next manager does not wait for them.
    pub fn forget_dismissed_nodes(&mut self) {
        let empty = self.nodes_that_end().filter(|node| node.workers().next().is_none());
        for name in empty.map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.agents.forget(&name);
            self.notify(Event::NodeGone(name));
        }
    }
}
