//! Keeps the plan in force valid, and has it improved off the event loop.

pub mod admission;
mod batch;
pub mod deferrals;
mod scope;
mod snapshot;
mod windows;

use std::mem;
use std::sync::Arc;

use super::{Jobs, Promise, View};
use crate::planning::{
    GpuGroup, Plan, Policy, RateUnit, Reason, Snapshot, Violation, broken_promises, check,
};
use crate::{Instant, JobId, Span};

/// How long starts and stops wait for a search, which may well undo what the repair decided.
const SEARCH_TIMEOUT: Span = Span::from_millis(250);
/// After a long search, repairs alone serve for this many times as long. Else a large cluster would
/// search without a break, and move jobs for gains that the next search undoes.
const REST_PER_SEARCH: f64 = 5.0;
const MAX_REST: Span = Span::from_secs(10);
/// A command that changes many jobs would take too long if it waited for a longer search at each.
const MAX_AWAITED_SEARCH: Span = Span::from_secs(1);
/// New estimates wait for a search by this share of their job's time left, which bounds the loss.
const SEARCH_DELAY_PER_TIME_LEFT: f64 = 0.02;
const MAX_SEARCH_DELAY: Span = Span::from_mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Staleness {
    Fresh,
    /// The plan is being followed, a little late.
    Slipped,
    /// Another plan may now be better, since a job has come, gone or changed.
    Disturbed,
    /// What has changed concerns all jobs.
    Upset,
}

/// Each tick calls [`Self::begin_tick`], [`Self::replan`] if that says so, and [`Self::end_tick`].
pub struct Planner {
    policy: Arc<dyn Policy>,
    plan: Arc<Plan>,
    staleness: Staleness,
    /// When the world that the plan was made for changes by itself.
    review_at: Instant,
    retries_declined: bool,
    leases_changed: bool,
    /// Why the checker turned down the last plan.
    rejection: Option<Violation>,
    /// The last repair was turned down too, so the plan in force may break a limit.
    is_unsound: bool,
    /// How many promises the plan in force missed when it was adopted.
    broken: usize,
    search: Search,
    batch: batch::Batch,
}

#[derive(Default)]
struct Search {
    is_wanted: bool,
    changes: scope::Changes,
    /// It will be wanted then.
    wanted_at: Option<Instant>,
    /// What the last one had.
    gpu_groups: Vec<GpuGroup>,
    out_since: Option<Instant>,
    /// Nothing has changed since it went out.
    is_current: bool,
    /// Nothing is dispatched before this.
    awaited_until: Option<Instant>,
    rest_until: Option<Instant>,
    last_took: Span,
    /// The next one goes out without a rest.
    is_hurried: bool,
    /// One has just answered, so waiting for the next one could go on for ever.
    just_answered: bool,
}

impl Search {
    fn is_due(&self) -> bool {
        self.is_wanted && self.out_since.is_none() && (self.rest_until.is_none() || self.is_hurried)
    }
}

impl Planner {
    pub fn new(policy: Arc<dyn Policy>, jobs: &Jobs) -> Self {
        let mut plan = Plan::default();
        let reserved = jobs.live().filter(|job| !job.reserved.is_empty());
        reserved.for_each(|job| plan.restore(job.id, &job.reserved));
        let plan = Arc::new(plan);
        let (review_at, retries_declined, rejection, is_unsound, search) = Default::default();
        let staleness = Staleness::Upset;
        Self {
            policy,
            plan,
            staleness,
            review_at,
            retries_declined,
            rejection,
            is_unsound,
            leases_changed: false,
            broken: 0,
            batch: <_>::default(),
            search,
        }
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub fn explain(&self, view: View, snapshot: &Snapshot, job: JobId) -> (Reason, RateUnit) {
        let outlook = view.energy.outlook_at(view.now, view.nodes, view.settings);
        (self.policy.explain(snapshot, job), outlook.rate_unit.clone())
    }

    pub fn rejection(&self) -> Option<&Violation> {
        self.rejection.as_ref()
    }

    pub fn is_unsound(&self) -> bool {
        self.is_unsound
    }

    pub fn set_policy(&mut self, policy: Arc<dyn Policy>) {
        self.policy = policy;
    }

    pub fn review_at(&mut self, when: Instant) {
        self.review_at = when;
    }

    /// Has the deadlines that could not be promised judged again.
    pub fn retry_declined(&mut self) {
        self.retries_declined = true;
    }

    pub fn take_retry_declined(&mut self) -> bool {
        mem::take(&mut self.retries_declined)
    }

    pub fn is_stale(&self) -> bool {
        self.staleness != Staleness::Fresh
    }

    /// No repair or search is under way that may change the plan.
    pub fn is_settled(&self) -> bool {
        !self.is_stale() && self.search.out_since.is_none() && !self.search.is_hurried
    }

    pub fn invalidate(&mut self, staleness: Staleness) {
        self.staleness = self.staleness.max(staleness);
        self.search.is_current = false;
        if staleness == Staleness::Disturbed {
            self.search.changes.note_job();
        }
    }

    /// For a change whose author waits to hear when the job will start.
    pub fn hurry(&mut self) {
        self.search.is_hurried = self.search.last_took <= MAX_AWAITED_SEARCH;
    }

    pub fn next_timeout(&self) -> Instant {
        let timeouts = self
            .search
            .awaited_until
            .into_iter()
            .chain(self.search.rest_until)
            .chain(self.search.wanted_at);
        timeouts.chain(self.search.changes.whole_due()).fold(self.review_at, Instant::min)
    }

    /// Returns whether there is planning to do.
    pub fn begin_tick(&mut self, now: Instant) -> bool {
        if now >= self.review_at || self.search.changes.whole_due().is_some_and(|due| due <= now) {
            self.invalidate(Staleness::Upset);
        }
        self.search.rest_until.take_if(|until| *until <= now);
        self.search.is_wanted |= self.search.wanted_at.take_if(|at| *at <= now).is_some();
        self.staleness != Staleness::Fresh || self.search.is_due()
    }

    /// Returns whether starts and stops should wait for the search.
    pub fn end_tick(&mut self, now: Instant) -> bool {
        self.search.just_answered = false;
        self.search.awaited_until.take_if(|until| *until <= now);
        self.search.awaited_until.is_some()
    }

    /// Repairs a stale plan. Returns what to search, if a search is due. `pause` is
    /// [`crate::cluster::Settings::batch_pause`].
    pub fn replan(&mut self, snapshot: Snapshot, jobs: &mut Jobs, pause: Span) -> Option<Snapshot> {
        let staleness = mem::replace(&mut self.staleness, Staleness::Fresh);
        if staleness != Staleness::Fresh {
            self.search.is_wanted |= staleness >= Staleness::Disturbed;
            if staleness == Staleness::Upset {
                self.search.changes.note_upset();
            }
            self.is_unsound = true;
            self.batch = batch::Batch::after_repair(snapshot.now, snapshot.tasks.len(), pause);
            let broken = self.broken;
            self.adopt(&snapshot, self.policy.repair(&snapshot), jobs);
            if self.broken > broken {
                self.search.is_wanted |= self.search.wanted_at.is_some();
                self.search.changes.note_upset();
            }
        }
        let search = Some(&mut self.search).filter(|search| search.is_due())?;
        (search.is_wanted, search.is_hurried, search.wanted_at) = (false, false, None);
        let scope = search.changes.take_scope(&snapshot);
        snapshot.tasks.first()?;
        search.gpu_groups.clone_from(&snapshot.gpu_groups);
        (search.out_since, search.is_current) = (Some(snapshot.now), true);
        search.awaited_until = (!search.just_answered).then(|| snapshot.now + SEARCH_TIMEOUT);
        Some(Snapshot { plan: self.plan.clone(), scope, ..snapshot })
    }

    /// A running job's estimates have changed. The plan is repaired at once, but the search waits a
    /// little, since more is often learned soon. They hasten no whole search: jobs that started
    /// together are all first measured together, and each such search would start more.
    pub fn note_estimate(&mut self, now: Instant, job: JobId) {
        let left = self.plan.finish(job).map_or(Span::ZERO, |finish| finish - now);
        let due = now + (left * SEARCH_DELAY_PER_TIME_LEFT).min(MAX_SEARCH_DELAY);
        self.search.wanted_at = Some(self.search.wanted_at.map_or(due, |at| at.min(due)));
        self.invalidate(Staleness::Slipped);
    }

    pub fn note_lease_change(&mut self) {
        self.leases_changed = true;
        self.invalidate(Staleness::Slipped);
    }

    pub fn take_lease_change(&mut self) -> bool {
        mem::take(&mut self.leases_changed)
    }

    /// Whether the plan in force no longer fits the capacity, or was searched for with less.
    pub fn is_surprised_by(&self, snapshot: &Snapshot) -> bool {
        let has_grown = |(new, old): (&GpuGroup, &GpuGroup)| {
            new.capacity.pieces(snapshot.now, Instant::NEVER).any(|(start, end, gpus)| {
                old.capacity.pieces(start, end).any(|(.., before)| before < gpus)
            })
        };
        !snapshot.hosts.is_empty()
            || snapshot.gpu_groups.len() != self.search.gpu_groups.len()
            || snapshot.gpu_groups.iter().zip(&self.search.gpu_groups).any(has_grown)
            || check(snapshot, &self.plan).is_err()
    }

    pub fn take_search_result(&mut self, snapshot: Snapshot, plan: Plan, jobs: &mut Jobs) {
        let (now, search) = (snapshot.now, &mut self.search);
        let took = search.out_since.take().map(|since| now - since);
        search.last_took = took.unwrap_or_default();
        let was_long = took.filter(|&took| took > SEARCH_TIMEOUT);
        search.rest_until = was_long.map(|took| now + (took * REST_PER_SEARCH).min(MAX_REST));
        (search.awaited_until, search.just_answered) = (None, true);
        if search.is_current && took == Some(Span::ZERO) {
            return self.adopt(&snapshot, plan, jobs);
        }
        let snapshot = Snapshot { plan: Arc::new(plan), ..snapshot };
        let plan = self.policy.repair(&snapshot);
        // Promises may have been made, on another plan, while the search ran.
        if broken(&snapshot, &plan, jobs).len() <= self.broken {
            self.adopt(&snapshot, plan, jobs);
        }
    }

    /// Puts `plan` in force if the checker passes it, and says which promises it keeps.
    pub fn adopt(&mut self, snapshot: &Snapshot, plan: Plan, jobs: &mut Jobs) {
        self.rejection = check(snapshot, &plan).err();
        if self.rejection.is_some() {
            return;
        }
        let broken = broken(snapshot, &plan, jobs);
        // Only a promised job is planned clear of these, so another one's finish proves nothing.
        let mut running = snapshot.tasks.iter().filter_map(|task| task.running.as_ref());
        let is_proof = !snapshot.on_loan && running.all(|running| running.may_last_until.is_none());
        for task in &snapshot.tasks {
            let Some(job) = task.deadline.and_then(|_| jobs.get(task.id)) else { continue };
            // The task's deadline may be an earlier one, for the sake of a job that waits for it.
            let Some(deadline) = job.spec.deadline else { continue };
            let ends_by = |when| plan.finish(task.id).is_some_and(|end| end <= when);
            let is_broken = broken.binary_search(&task.id).is_ok() && !ends_by(deadline);
            let promise = match job.promise {
                Some(Promise::NotMade) if is_proof && ends_by(deadline - task.slack) => {
                    Promise::Made
                }
                Some(Promise::Made) if is_broken => Promise::Broken,
                Some(Promise::Broken) if !is_broken => Promise::Made,
                _ => continue,
            };
            jobs.set_promise(task.id, promise);
        }
        self.batch.forget_residuals();
        jobs.reserve(snapshot.now, &plan);
        (self.plan, self.is_unsound, self.broken) = (Arc::new(plan), false, broken.len());
    }
}

/// The promises that were made and that `plan` misses, in the order of their ids.
fn broken(snapshot: &Snapshot, plan: &Plan, jobs: &Jobs) -> Vec<JobId> {
    let mut broken = broken_promises(snapshot, plan);
    broken.retain(|&id| jobs.get(id).is_some_and(|job| job.promise != Some(Promise::Pending)));
    broken
}
