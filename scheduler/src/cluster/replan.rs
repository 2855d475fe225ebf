//! Keeping the plan in force valid, and improving it off the event loop.

use std::mem;
use std::sync::Arc;

use super::{Cluster, Promise};
use crate::planning::{Plan, Snapshot, Violation, broken_promises, check};
use crate::{Instant, Span};

/// How long starts and stops wait for a search, which may well undo what the repair decided.
const SEARCH_TIMEOUT: Span = Span::from_millis(250);
/// After a long search, repairs alone serve for this many times as long. Else a large cluster would
/// search without a break, and move jobs for gains that the next search undoes.
const REST_PER_SEARCH: f64 = 5.0;
const LONGEST_REST: Span = Span::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Staleness {
    Fresh,
    /// The plan is being followed, a little late.
    Slipped,
    /// Another plan may now be better.
    #[default]
    Disturbed,
}

#[derive(Debug, Default)]
pub(super) struct Replanning {
    pub staleness: Staleness,
    pub outlook_is_current: bool,
    pub capacity_changed: bool,
    /// Why the checker turned down the last plan.
    pub rejection: Option<Violation>,
    /// The last repair was turned down too, so the plan in force may break a limit.
    pub is_unsound: bool,
    /// When a limit or the outlook changes next.
    pub review_at: Instant,
    /// Nothing is dispatched before this.
    pub hold_until: Option<Instant>,
    /// The instant of the search that is out, for as long as nothing has changed since.
    searched_at: Option<Instant>,
    searching_since: Option<Instant>,
    rest_until: Option<Instant>,
    search_wanted: bool,
    /// A search has just answered, so waiting for the next one could go on for ever.
    just_answered: bool,
}

impl Replanning {
    pub fn timeouts(&self) -> impl Iterator<Item = Instant> {
        self.hold_until.into_iter().chain(self.rest_until)
    }
}

impl Cluster {
    pub(super) fn unsettle(&mut self, now: Instant, staleness: Staleness) {
        self.replanning.staleness = self.replanning.staleness.max(staleness);
        self.replanning.searched_at = None;
        self.wake(now);
    }

    /// A node has come, gone, or changed in what it offers.
    pub(super) fn capacity_changed(&mut self, now: Instant) {
        self.fleet.take_stock(self.reserve(), &self.supply);
        for job in self.jobs.values_mut() {
            job.transient.forecast = None;
        }
        self.unseated.clear();
        self.replanning.capacity_changed = true;
        self.replanning.outlook_is_current = false;
        self.effects.nodes_changed = true;
        self.unsettle(now, Staleness::Disturbed);
    }

    pub(super) fn replan(&mut self, now: Instant) {
        let mut snapshot = None;
        if self.replanning.staleness != Staleness::Fresh {
            snapshot = Some(self.repair(now));
        }
        let state = &mut self.replanning;
        let just_answered = mem::take(&mut state.just_answered);
        state.rest_until.take_if(|until| *until <= now);
        if state.search_wanted && state.searching_since.is_none() && state.rest_until.is_none() {
            let snapshot = snapshot.unwrap_or_else(|| self.refresh(now));
            let state = &mut self.replanning;
            state.search_wanted = false;
            if !snapshot.tasks.is_empty() {
                (state.searching_since, state.searched_at) = (Some(now), Some(now));
                state.hold_until = (!just_answered).then(|| now + SEARCH_TIMEOUT);
                self.effects.search = Some(Snapshot { plan: self.plan.clone(), ..snapshot });
            }
        }
    }

    fn repair(&mut self, now: Instant) -> Snapshot {
        let mut snapshot = self.refresh(now);
        let capacity_changed = mem::take(&mut self.replanning.capacity_changed);
        if self.retry_admissions(now, capacity_changed) {
            snapshot = self.refresh(now);
        }
        let staleness = mem::replace(&mut self.replanning.staleness, Staleness::Fresh);
        self.replanning.search_wanted |= staleness == Staleness::Disturbed;
        let plan = self.policy.repair(&snapshot);
        self.replanning.is_unsound = true;
        if self.passes_check(&snapshot, &plan) {
            self.adopt(&snapshot, plan);
        }
        snapshot
    }

    pub(super) fn take_search_result(&mut self, now: Instant, plan: Plan) {
        let state = &mut self.replanning;
        let took = state.searching_since.take().map(|since| now - since);
        let was_long = took.filter(|&took| took > SEARCH_TIMEOUT);
        state.rest_until = was_long.map(|took| now + (took * REST_PER_SEARCH).min(LONGEST_REST));
        (state.hold_until, state.just_answered) = (None, true);
        let is_current = state.searched_at.take() == Some(now);
        self.wake(now);
        let mut snapshot = self.refresh(now);
        let plan = if is_current {
            plan
        } else {
            snapshot.plan = Arc::new(plan);
            self.policy.repair(&snapshot)
        };
        // Promises may have been made, on another plan, while the search ran.
        let broken = |promise| promise == Some(Promise::Broken);
        let broken_before = self.jobs.values().filter(|job| broken(job.promise)).count();
        let keeps_promises = is_current || self.broken(&snapshot, &plan).len() <= broken_before;
        if keeps_promises && self.passes_check(&snapshot, &plan) {
            self.adopt(&snapshot, plan);
        }
    }

    pub(super) fn passes_check(&mut self, snapshot: &Snapshot, plan: &Plan) -> bool {
        let verdict = check(snapshot, plan);
        verdict.map_err(|violation| self.replanning.rejection = Some(violation)).is_ok()
    }

    /// The promises that were made and that `plan` misses, in the order of their ids.
    fn broken(&self, snapshot: &Snapshot, plan: &Plan) -> Vec<crate::JobId> {
        let mut broken = broken_promises(snapshot, plan);
        broken.retain(|id| self.jobs.get(id).is_some_and(|j| j.promise != Some(Promise::Pending)));
        broken
    }

    fn adopt(&mut self, snapshot: &Snapshot, plan: Plan) {
        let broken = self.broken(snapshot, &plan);
        for task in &snapshot.tasks {
            let Some(deadline) = task.deadline else { continue };
            let is_met = plan.finish(task.id).is_some_and(|end| end + task.slack <= deadline);
            let promise = match self.jobs.get(&task.id).and_then(|job| job.promise) {
                Some(Promise::NotMade) if is_met => Promise::Made,
                Some(Promise::Made) if broken.binary_search(&task.id).is_ok() => Promise::Broken,
                Some(Promise::Broken) if broken.binary_search(&task.id).is_err() => Promise::Made,
                _ => continue,
            };
            self.set_promise(task.id, promise);
        }
        self.plan = Arc::new(plan);
        self.shortfalls = self.first_shortfalls(snapshot.now);
        (self.replanning.rejection, self.replanning.is_unsound) = (None, false);
    }
}
