//! What follows from Slurm's answers to queries, and when to query again.

use std::collections::BTreeMap;

use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::{Obstacle, Phase, QueuedJob, Site, SlurmError, UNLISTED};
use itertools::Itertools;

use super::{Farewell, LeaseTracker};
use crate::model::{EventKind, Lease, Stage, clock};

/// Between queries: while a lease is on its way in or out, while all are held, and without any.
pub const QUERY_INTERVALS: [Span; 3] =
    [Span::from_secs(10), Span::from_secs(30), Span::from_mins(5)];

/// What a round has found out.
#[derive(Default)]
pub struct Findings {
    pub signal_lead: Option<Span>,
    pub site: Option<Site>,
    pub queue: Option<Vec<QueuedJob>>,
    pub failure: Option<SlurmError>,
    pub farewells: Vec<Farewell>,
}

impl LeaseTracker {
    pub fn take_findings(&mut self, findings: &mut Findings) {
        self.own.signal_lead = findings.signal_lead.unwrap_or(self.own.signal_lead);
        if let Some(site) = findings.site.take() {
            self.pools.iter_mut().for_each(|pool| pool.take_survey(&site));
            self.site = Some(site);
        }
        if findings.queue.is_some() || findings.failure.is_some() {
            self.outage = findings.failure.as_ref().map(SlurmError::to_string);
        }
    }

    /// Whether the first queries have been answered, or have failed.
    pub fn is_ready(&self) -> bool {
        !self.needs_survey() || self.outage.is_some()
    }

    /// `None` if Slurm need not be asked at all.
    pub fn query_interval(&self, has_successor: bool) -> Option<Span> {
        let live = || self.leases.values().filter(|lease| !lease.has_ended());
        let is_settled = |it: &Lease| !it.state.is_empty() && it.stage == Stage::Held;
        let [soon, routine, seldom] = QUERY_INTERVALS;
        if self.outage.is_some() || self.needs_survey() || !live().all(is_settled) {
            Some(soon)
        } else if live().next().is_some() {
            Some(routine)
        } else {
            (has_successor || !self.pools.is_empty()).then_some(seldom)
        }
    }

    /// Takes the queue for the truth. Returns the leases that have now ended.
    pub fn reconcile(&mut self, now: Instant, queue: &[QueuedJob]) -> Vec<u32> {
        if let Some(own) = queue.iter().find(|job| Some(job.id.0) == self.own.id) {
            (self.own.start, self.own.end) =
                (own.start.map(clock::instant), own.end.map(clock::instant));
        }
        let ours = queue.iter().filter(|job| Some(job.id.0) != self.own.id);
        let ours =
            ours.filter_map(|job| Some((job.id.0, (job.name.strip_prefix(&self.prefix)?, job))));
        let ours: BTreeMap<_, _> = ours.collect();
        for &(pool, job) in ours.values() {
            self.adopt(now, pool, job);
        }
        let live = self.leases.values().filter(|lease| !lease.has_ended());
        let runs =
            |job: &QueuedJob| !matches!(Phase::of(&job.state), Phase::Pending | Phase::Ended);
        let is_alone = !queue.iter().any(|job| runs(job) && Some(job.id.0) != self.own.id);
        let mut ended = Vec::new();
        for id in live.map(|lease| lease.id).collect_vec() {
            if self.take_listing(now, id, ours.get(&id).map(|&(_, job)| job), is_alone) {
                ended.push(id);
            }
        }
        self.revise_dues(now, |_| true);
        ended
    }

    /// A crash, or an `sbatch` that gave no answer, may have left a job without a record.
    fn adopt(&mut self, now: Instant, pool: &str, job: &QueuedJob) {
        let asked_at = job.submitted.map_or(now, clock::instant);
        let time_limit = job.time_limit.map(Span::from).unwrap_or_default();
        let mut lease = Lease {
            id: job.id.0,
            pool: pool.into(),
            asked_at,
            nodes: job.node_count,
            time_limit,
            time_min: time_limit,
            least_time: time_limit,
            was_obstructed: true,
            ..Lease::default()
        };
        lease.take_listing(now, job, false);
        // A predecessor has a successor's name.
        let is_past =
            lease.is_successor() && lease.started().is_some() && Some(asked_at) <= self.own.start
                || matches!(lease.phase(), Phase::Completing | Phase::Ended);
        // One listing may have left it out by mistake.
        if is_past || self.leases.get(&lease.id).is_some_and(|known| known.state != UNLISTED) {
            return;
        }
        match self.pool(pool) {
            Some(pool) => {
                (lease.gpu_type, lease.gpus) = (pool.gpu_type().into(), pool.config.gpus);
                lease.resources = pool.usual();
            }
            None if lease.is_successor() => {}
            None => lease.stage = Stage::Unwanted,
        }
        // Its agent's reports may have been booked.
        lease.metered = lease.billed(now).secs() * f64::from(lease.total_gpus());
        self.leases.insert(lease.id, lease);
    }

    /// Returns whether the lease has ended.
    fn take_listing(
        &mut self,
        now: Instant,
        id: u32,
        job: Option<&QueuedJob>,
        is_alone: bool,
    ) -> bool {
        let Some(lease) = self.leases.get_mut(&id) else { return false };
        let before = lease.clone();
        match job {
            Some(job) => lease.take_listing(now, job, is_alone),
            None => (lease.state, lease.end) = (UNLISTED.into(), Some(lease.last_seen)),
        }
        if lease.is_successor() {
            lease.time_limit =
                job.and_then(|job| job.time_limit).map(Span::from).unwrap_or_default();
        }
        let lease = lease.clone();
        let outline = |it: &Lease| (it.state.clone(), it.reason.clone(), it.exceeds_user_limit);
        if job.is_some() && outline(&before) != outline(&lease) {
            let kind = if lease.blockage().is_some() {
                EventKind::LeaseFailed
            } else {
                EventKind::LeaseChanged
            };
            self.events.push((kind, lease.status(), Some(id)));
        }
        if let Some(granted) =
            job.and_then(|job| job.time_limit).filter(|_| before.state.is_empty())
        {
            self.learn_time_limit(now, &lease, granted.into());
        }
        let why = lease.reason.as_deref().unwrap_or_default();
        let is_too_large = lease.obstacle() == Some(Obstacle::Size) || lease.exceeds_user_limit;
        if is_too_large && lease.is_wanted() && self.learn_from_unusual(now, &lease, why) {
            self.leases.entry(id).and_modify(|lease| lease.stage = Stage::Unwanted);
        }
        let has_ended = job.is_none() || lease.phase() == Phase::Ended;
        if has_ended || lease.phase() == Phase::Completing {
            let state = &lease.state;
            let cause = match lease.started() {
                Some(_) if lease.is_successor() => format!("ended as {state}; its output says why"),
                Some(_) if !lease.has_attached => format!(
                    "ended on {} before its agent attached; see leases/{id}.out in the state folder, \
                     which the node must share",
                    lease.node_names.join(",")
                ),
                _ => format!("was ended by Slurm or by a user ({state})"),
            };
            self.lose(now, id, cause, lease.node_names.clone());
        }
        if has_ended {
            self.leases.entry(id).and_modify(|lease| lease.stage = Stage::Ended { at: now });
        }
        has_ended
    }

    /// Backfill shortens a job only as it starts it, and never below its minimum.
    fn learn_time_limit(&mut self, now: Instant, lease: &Lease, granted: Span) {
        let least = if lease.phase() == Phase::Pending { lease.time_limit } else { lease.time_min };
        if let Some(pool) = self.pool_mut(&lease.pool).filter(|_| granted < least) {
            let note = format!("Slurm grants a time limit of {granted}, not {}", lease.time_limit);
            pool.learn(now, Some(note)).time_limit = Some(granted);
            self.leases.entry(lease.id).and_modify(|it| it.time_min = it.time_min.min(granted));
        }
    }

    pub(super) fn revise_dues(&mut self, now: Instant, is_meant: impl Fn(&Lease) -> bool) {
        let held = self.leases.values().filter(|lease| lease.stage == Stage::Held);
        let next_end = held.filter_map(|lease| lease.end).min();
        let awaited = self.leases.values().filter(|it| it.stage == Stage::Awaited && is_meant(it));
        let dues = awaited.filter_map(|lease| {
            let wait = self.wait(&self.pool(&lease.pool)?.config);
            let due = lease.estimate_due(now, wait, next_end);
            // Each change makes a new plan.
            let (early, late) = (due.min(lease.due) - now, due.max(lease.due) - now);
            (early < late * 0.9).then_some((lease.id, due))
        });
        for (id, due) in dues.collect_vec() {
            self.leases.entry(id).and_modify(|lease| lease.due = due);
        }
    }
}
