//! What agents report, and what follows when they fall silent.

use itertools::Itertools;

use super::replan::Staleness;
use super::{Closing, Cluster, Exit, Node, NodeReport, NodeState, ON_TIME, Refusal, WorkerId};
use crate::{Instant, NodeName, Resize, Span};

const REMEMBERED_INCARNATIONS: usize = 8;
/// For an agent to notice that its grace is over, and for clocks that run at different speeds.
const KILL_MARGIN: Span = Span::from_secs(2);

impl Cluster {
    pub(super) fn take_report(&mut self, now: Instant, report: NodeReport) -> Result<(), Refusal> {
        let NodeReport { name, incarnation, sequence, inventory, readings, workers } = report;
        self.fleet.ensure(now, &name);
        let Some(node) = self.fleet.get(&name) else { return Ok(()) };
        let same_agent = node.incarnation == incarnation;
        if node.past_incarnations.contains(&incarnation) {
            return Err(Refusal::Superseded(name));
        } else if same_agent && sequence <= node.sequence {
            return Ok(());
        }
        let is_news = !same_agent || node.state != NodeState::Up || node.inventory != inventory;
        // A node that only its workers' records name has no incarnation to compare.
        let was_replaced = !same_agent && node.sequence > 0;
        if was_replaced {
            self.evict(now, &name);
        } else if same_agent && node.inventory.devices.len() == inventory.devices.len() {
            self.meter(now, &name, &readings);
        }
        for worker in &workers {
            if let Some(exit) = &worker.exit {
                self.take_exit(now, &name, worker.id, exit);
            }
        }
        let grace = self.settings.liveness.map(|liveness| liveness.grace).unwrap_or_default();
        let seats_changed = self.fleet.update(&name, |node| {
            node.grace = if same_agent { node.grace.max(grace) } else { grace };
            if was_replaced {
                node.past_incarnations.insert(0, node.incarnation);
                node.past_incarnations.truncate(REMEMBERED_INCARNATIONS);
            }
            if node.inventory.ends_at != inventory.ends_at {
                node.ending = false;
            }
            (node.incarnation, node.sequence, node.inventory) = (incarnation, sequence, inventory);
            let running = workers.iter().filter(|worker| worker.exit.is_none());
            node.launched.extend(running.clone().map(|worker| worker.id));
            node.launched.retain(|id| node.bindings.contains_key(id));
            node.has_strays = running.clone().any(|worker| !node.bindings.contains_key(&worker.id));
            (node.state, node.last_heard) = (NodeState::Up, now);
            node.take_readings(now, readings);
        });
        if is_news {
            self.capacity_changed(now);
        } else if seats_changed {
            self.unseated.clear();
            self.unsettle(now, Staleness::Disturbed);
        }
        self.learn_draws(now, &name);
        self.effects.orders.insert(name);
        Ok(())
    }

    pub(super) fn take_last_report(&mut self, now: Instant, report: NodeReport, at: Instant) {
        let NodeReport { name, incarnation, readings, workers, .. } = report;
        if self.fleet.get(&name).is_none_or(|node| node.incarnation != incarnation) {
            return;
        }
        self.meter(at.min(now), &name, &readings);
        for worker in &workers {
            self.take_exit(
                now,
                &name,
                worker.id,
                worker.exit.as_ref().unwrap_or(&Exit::Interrupted),
            );
        }
        self.lose_node(now, &name);
    }

    fn take_exit(&mut self, now: Instant, node: &NodeName, id: WorkerId, exit: &Exit) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        if job.group.get(id.serial).is_none_or(|worker| worker.node != *node) {
            return;
        }
        let generation = job.generation().clone();
        let Some(worker) = job.group.remove(id.serial) else { return };
        let was_training = generation.members.contains(&id.serial);
        let was_finishing = job.group.finishing;
        let failure = match exit {
            _ if !worker.is_wanted() => {
                if *exit != Exit::Success && worker.member_since.is_some() && !worker.must_stop() {
                    job.group.break_last_generation();
                }
                None
            }
            Exit::Success
                if job.group.finishing
                    || !job.group.wanted().any(|w| w.joined) && !worker.joined =>
            {
                job.group.finishing = true;
                None
            }
            Exit::Success if was_training => {
                job.group.finish(generation.number);
                None
            }
            Exit::Success => Some(("exited without joining the others", None)),
            Exit::Failure { cause, code } => Some((cause.as_str(), *code)),
            Exit::Interrupted => None,
        };
        // The order to stop may have come too late for all of them.
        job.group.was_cut_short |= *exit != Exit::Success;
        job.group.finishing |= job.is_live()
            && job.workers().is_empty()
            && !job.group.has_joined
            && !job.group.was_cut_short;
        let is_loss = worker.is_wanted() && (failure.is_some() || *exit == Exit::Interrupted);
        if is_loss {
            job.close_ranks();
        }
        if let Some((cause, code)) = failure.filter(|_| id.serial > job.failures.counted_serial) {
            job.fail(now, format!("worker {} on {node} {cause}", id.serial), code);
        }
        let on_time = |finish| now - ON_TIME <= finish && finish <= now + ON_TIME;
        let finishes_off_plan = job.group.finishing
            && (!was_finishing || job.group.wanted().next().is_none())
            && !self.plan.finish(id.job).is_some_and(on_time);
        if is_loss || finishes_off_plan {
            job.transient.forecast = None;
        }
        if is_loss || finishes_off_plan || !self.unseated.is_empty() {
            self.unseated.clear();
            self.unsettle(now, Staleness::Disturbed);
        }
        self.fleet.update(node, |node| drop(node.bindings.remove(&id)));
        self.settle(now, id.job);
    }

    /// Writes off all of a node's workers.
    fn evict(&mut self, now: Instant, name: &NodeName) {
        let bindings = self.fleet.get(name).into_iter().flat_map(|node| node.bindings.keys());
        for id in bindings.copied().collect_vec() {
            self.take_exit(now, name, id, &Exit::Interrupted);
        }
    }

    pub(super) fn lose_node(&mut self, now: Instant, name: &NodeName) {
        self.evict(now, name);
        self.fleet.remove(name);
        self.capacity_changed(now);
    }

    pub(super) fn drain(
        &mut self,
        now: Instant,
        name: &NodeName,
        drained: bool,
    ) -> Result<(), Refusal> {
        self.fleet.get(name).ok_or_else(|| Refusal::UnknownNode(name.clone()))?;
        self.fleet.update(name, |node| node.drained = drained);
        self.capacity_changed(now);
        Ok(())
    }

    pub(super) fn watch_nodes(&mut self, now: Instant) {
        let due = self.fleet.nodes().iter().filter(|node| self.next_node_timeout(node) <= now);
        for name in due.map(|node| node.name.clone()).collect_vec() {
            let Some(node) = self.fleet.get(&name) else { continue };
            let has_come = |when: Option<Instant>| when.is_some_and(|when| when <= now);
            if has_come(self.lost_at(node)) {
                self.lose_node(now, &name);
                continue;
            }
            let (ending, silent) = (self.usable_until(node) <= now, has_come(self.silent_at(node)));
            self.fleet.update(&name, |node| {
                node.ending = ending;
                node.state = if silent { NodeState::Silent } else { node.state };
            });
            if silent {
                self.regroup_without(now, &name);
            }
            self.capacity_changed(now);
        }
    }

    /// Jobs that resize in place carry on at once, if they have members elsewhere.
    fn regroup_without(&mut self, now: Instant, name: &NodeName) {
        let bindings = self.fleet.get(name).into_iter().flat_map(|node| node.bindings.keys());
        for id in bindings.copied().collect_vec() {
            let Some(job) = self.jobs.get_mut(&id.job) else { continue };
            // Until a generation has formed, its older members may train on without the newer.
            let since = job.group.get(id.serial).and_then(|worker| worker.member_since);
            let since = since.filter(|_| !job.group.formed).unwrap_or(u64::MAX);
            let has_peer = (job.group.survivors())
                .any(|peer| peer.member_since <= Some(since) && !self.fleet.is_silent(&peer.node));
            let carries_on = job.spec.resize == Resize::InPlace && !job.group.finishing && has_peer;
            if carries_on {
                job.group.fence(id.serial);
                self.settle(now, id.job);
            }
        }
    }

    pub(super) fn next_node_timeout(&self, node: &Node) -> Instant {
        let contact =
            if node.state == NodeState::Silent { self.lost_at(node) } else { self.silent_at(node) };
        let ending = Some(self.usable_until(node)).filter(|_| !node.ending);
        contact.into_iter().chain(ending).fold(Instant::NEVER, Instant::min)
    }

    fn silent_at(&self, node: &Node) -> Option<Instant> {
        Some(node.last_heard + self.settings.liveness?.silence)
    }

    /// When its agent, if it lives, must have killed the last worker. It gets no orders once it is
    /// silent, so its grace begins by then. At a handover it may go on, and the next manager decides.
    pub(super) fn lost_at(&self, node: &Node) -> Option<Instant> {
        let jobs = node.bindings.keys().filter_map(|id| self.jobs.get(&id.job));
        let stop_grace = jobs.map(|job| job.spec.stop_grace).max().unwrap_or_default();
        let liveness = self.settings.liveness.filter(|_| self.closing != Some(Closing::Handover));
        let grace = liveness?.grace.max(node.grace);
        Some(self.silent_at(node)? + grace + stop_grace + KILL_MARGIN)
    }
}
