//! When a node counts as silent, as lost, or as about to end.

use super::Nodes;
use crate::cluster::{Node, NodeState};
use crate::{Instant, NodeName, Span};

/// For an agent to notice that its grace is over, and for clocks that run at different speeds.
const KILL_MARGIN: Span = Span::from_secs(2);
/// A device whose memory stays taken for this long is not about to come free.
pub const CLEANUP_TIMEOUT: Span = Span::from_secs(30);

impl Nodes {
    pub fn set_handing_over(&mut self, is_handing_over: bool) {
        self.is_handing_over = is_handing_over;
    }

    /// The nodes that are due to fall silent, be lost or end.
    pub fn timed_out(&self, now: Instant) -> Vec<NodeName> {
        self.iter().filter(|node| self.timeout(node) <= now).map(|it| it.name.clone()).collect()
    }

    pub fn next_timeout(&self) -> Instant {
        self.iter().map(|node| self.timeout(node)).fold(Instant::NEVER, Instant::min)
    }

    /// When a device that is not let go of is next written off.
    pub fn next_cleanup(&self, now: Instant) -> Instant {
        let unclean = self.iter().flat_map(|node| {
            (0..node.readings.len()).filter_map(|device| node.unclean_since(device))
        });
        let timeouts = unclean.map(|since| since + CLEANUP_TIMEOUT);
        timeouts.filter(|&when| when > now).fold(Instant::NEVER, Instant::min)
    }

    fn timeout(&self, node: &Node) -> Instant {
        let contact =
            if node.state == NodeState::Silent { self.lost_at(node) } else { self.silent_at(node) };
        let ending = Some(node.usable_until).filter(|_| !node.ending);
        contact.into_iter().chain(ending).fold(Instant::NEVER, Instant::min)
    }

    /// Until when the node's workers are known to have run: now, unless it is out of touch.
    pub fn heard_until(&self, now: Instant, node: &Node) -> Instant {
        let is_overdue = self.silent_at(node).is_some_and(|silent_at| silent_at < now);
        if node.state == NodeState::Up && !is_overdue { now } else { node.read_at.min(now) }
    }

    pub fn silent_at(&self, node: &Node) -> Option<Instant> {
        Some(node.last_heard + self.liveness?.silence)
    }

    /// When its agent, if it lives, must have killed the last worker. It gets no orders once it is
    /// silent, so its grace begins by then. At a handover it may go on, and the next manager decides.
    pub fn lost_at(&self, node: &Node) -> Option<Instant> {
        let stop_grace = node.bindings.values().map(|it| it.stop_grace).max().unwrap_or_default();
        let grace = self.liveness.filter(|_| !self.is_handing_over)?.grace.max(node.grace);
        Some(self.silent_at(node)? + grace + stop_grace + KILL_MARGIN)
    }
}
