//! Which agent speaks for each node, which nodes are drained, and the agents' dismissal.

use std::collections::{BTreeSet, HashMap};
use std::sync::Weak;

use ebbtide_scheduler::NodeName;
use ebbtide_scheduler::cluster::{Closing, Event, HostReading, Node, NodeReport, NodeState};

use super::{Core, Error};
use crate::model::{EventKind, host_of};
use crate::store::{Document, Store, StoreError, Write};

pub struct Agents {
    by_node: HashMap<NodeName, Agent>,
    /// The nodes that an admin has drained, also while they are away. A leased node's name never
    /// returns, so its host stands here.
    drained: BTreeSet<NodeName>,
    dismissed: bool,
}

/// As of its last report.
pub struct Agent {
    /// Its stream holds the only strong reference, for as long as it is open.
    pub connection: Weak<()>,
    pub incarnation: u64,
    /// Slurm has told it to stop.
    pub is_stopping: bool,
    pub has_simulated_devices: bool,
    pub host: HostReading,
    /// Why the site's command gave no reading of the node's power.
    pub power_fault: Option<String>,
}

fn host(node: &Node) -> NodeName {
    if node.is_leased { host_of(node.name.as_str()).into() } else { node.name.clone() }
}

impl Agents {
    pub(super) async fn load(store: &Store) -> Result<Self, StoreError> {
        let drained = store.document(Document::Drained).await?;
        Ok(Self { by_node: HashMap::new(), drained, dismissed: false })
    }

    pub(super) fn keep_connections(&mut self, old: Self) {
        (self.by_node, self.dismissed) = (old.by_node, old.dismissed);
    }

    pub(super) fn is_connected(&self, node: &NodeName) -> bool {
        self.by_node.get(node).is_some_and(|agent| agent.connection.strong_count() > 0)
    }

    pub(super) fn is_stopping(&self, node: &NodeName) -> bool {
        self.by_node.get(node).is_some_and(|agent| agent.is_stopping)
    }

    pub(super) fn any_is_simulated(&self) -> bool {
        self.by_node.values().any(|agent| agent.has_simulated_devices)
    }

    /// One node stands for all, since a command mostly fails everywhere alike.
    pub fn power_warning(&self, core: &Core) -> Option<String> {
        let faults = core.cluster.node_views().filter_map(|view| {
            let agent = self.by_node.get(&view.node.name)?;
            let gpus: f64 = view.devices.iter().map(|it| it.measured.unwrap_or(it.assumed).0).sum();
            let too_low = agent.host.watts.filter(|whole| whole.0 <= gpus);
            let too_low = too_low
                .map(|_| "it printed no more watts than the GPUs draw, which it must include");
            Some((&view.node.name, agent.power_fault.as_deref().or(too_low)?))
        });
        let (node, fault) = faults.min()?;
        Some(format!(
            "`agent.node_power_command` gives no reading on {node}, so its host is estimated: {fault}"
        ))
    }

    pub(super) fn forget(&mut self, node: &NodeName) {
        self.by_node.remove(node);
    }

    pub(super) fn admit(
        &self,
        core: &mut Core,
        NodeReport { name, inventory, .. }: &NodeReport,
        Agent { connection, incarnation, .. }: &Agent,
    ) -> Result<(), Error> {
        let known = self.by_node.get(name);
        // Taking this one would write off the workers of an agent that is plainly alive.
        if known.is_some_and(|old| old.incarnation != *incarnation) && self.is_connected(name) {
            return Err(Error::AgentConnected(name.clone()));
        } else if known.is_none_or(|old| !old.connection.ptr_eq(connection)) {
            let devices = inventory.devices.len();
            let plural = if devices == 1 { "" } else { "s" };
            let message = format!("node {name} has attached, with {devices} device{plural}");
            core.announce(EventKind::NodeAttached, message);
        }
        Ok(())
    }

    pub(super) fn take_report(
        &mut self,
        core: &mut Core,
        report: NodeReport,
        agent: Agent,
    ) -> Result<(), Error> {
        let name = report.name.clone();
        core.handle(Event::Host { node: name.clone(), reading: agent.host })?;
        core.handle(Event::Report(report.into()))?;
        if core
            .cluster
            .node(&name)
            .is_some_and(|it| !it.drained && self.drained.contains(&host(it)))
        {
            core.handle(Event::Drain { node: name.clone(), drained: true })?;
        }
        self.by_node.insert(name, agent);
        Ok(())
    }

    pub fn drained(&self) -> &BTreeSet<NodeName> {
        &self.drained
    }

    pub fn drain(&mut self, core: &mut Core, node: NodeName) -> Result<(), Error> {
        core.handle(Event::Drain { node: node.clone(), drained: true })?;
        self.drained.extend(core.cluster.node(&node).map(host));
        core.write(Write::document(Document::Drained, &self.drained));
        Ok(())
    }

    /// `name` is a node or a host, which need not be held now.
    pub fn undrain(&mut self, core: &mut Core, name: NodeName) -> Result<(), Error> {
        let names = [name.clone(), host_of(name.as_str()).into()];
        let nodes = match names.into_iter().find(|it| self.drained.remove(it)) {
            Some(reopened) => {
                let on_host = core.cluster.nodes().iter().filter(|it| host(it) == reopened);
                on_host.map(|it| it.name.clone()).collect()
            }
            None => vec![name],
        };
        for node in nodes {
            core.handle(Event::Drain { node, drained: false })?;
        }
        core.write(Write::document(Document::Drained, &self.drained));
        Ok(())
    }

    /// Tells the agents that end with this manager to exit. Returns their nodes.
    pub fn dismiss(&mut self, core: &mut Core) -> Vec<NodeName> {
        self.dismissed = true;
        core.renew_orders();
        nodes_that_end(core).map(|node| node.name.clone()).collect()
    }

    pub fn is_dismissed(&self, core: &Core, node: &Node) -> bool {
        self.dismissed && !outlasts_manager(core, node)
    }

    /// Whether no worker is left that the manager could wait for.
    pub fn are_quiet(&self, core: &Core) -> bool {
        let mut nodes = nodes_that_end(core);
        nodes.all(|node| node.state == NodeState::Silent || node.workers().next().is_none())
    }

    /// So that the next manager does not wait for them.
    pub fn forget_dismissed_nodes(&mut self, core: &mut Core) {
        let empty = nodes_that_end(core).filter(|node| node.workers().next().is_none());
        for name in empty.map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.forget(&name);
            core.notify(Event::NodeGone(name));
        }
    }
}

fn outlasts_manager(core: &Core, node: &Node) -> bool {
    node.is_leased && core.cluster.closing() == Some(Closing::Handover)
}

fn nodes_that_end(core: &Core) -> impl Iterator<Item = &Node> {
    core.cluster.nodes().iter().filter(|node| !outlasts_manager(core, node))
}
