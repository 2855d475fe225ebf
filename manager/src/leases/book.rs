//! What is known of this instance's jobs in Slurm's queue. It makes no call and reads no clock.

use std::collections::BTreeMap;

use ebbtide_scheduler::cluster::Node;
use ebbtide_scheduler::{Instant, JobId, Span};
use ebbtide_slurm::{Obstacle, Phase, QueuedJob, Resources, Site, SlurmError, UNLISTED};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::lease::{Lease, Stage, host_of};
use super::pool::{BackOff, PoolState};
use super::{Pool, ROUND};
use crate::clock;
use crate::journal::Kind;

const REMEMBERED_WAITS: usize = 5;
/// For how long a lease that has ended is still shown.
const AFTERLIFE: Span = Span::from_hours(1);

/// An agent tries Slurm for 40 s, and then waits 30 s for NVML.
const ATTACH_TIMEOUT: Span = Span::from_mins(2);

/// The last few queue waits of each pool, latest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits(BTreeMap<String, Vec<Span>>);

#[derive(Default)]
pub struct Book {
    /// What the names of this instance's jobs begin with.
    pub prefix: String,
    pub waits: Waits,
    pub leases: BTreeMap<u32, Lease>,
    /// In the order of the config.
    pub(super) pools: Vec<PoolState>,
    pub(super) site: Option<Site>,
    pub(super) successor: BackOff,
    pub(super) own: Own,
    /// Why the last query failed. Nothing is submitted until one has worked.
    pub(super) outage: Option<String>,
    /// The calls of `sbatch` that made no known job, and the job that each was for.
    pub(super) refusals: Vec<(Instant, Option<JobId>)>,
    pub news: Vec<(Kind, String, Option<u32>)>,
}

/// The Slurm job that the manager runs in.
#[derive(Default)]
pub(super) struct Own {
    pub id: Option<u32>,
    pub start: Option<Instant>,
    pub end: Option<Instant>,
    pub signal_lead: Span,
}

impl Book {
    pub fn new(prefix: String, own: Option<u32>, waits: Waits, leases: Vec<Lease>) -> Self {
        let leases = leases.into_iter().filter(|lease| Some(lease.id) != own);
        let leases = leases.map(|lease| (lease.id, lease)).collect();
        Self { prefix, waits, leases, own: Own { id: own, ..Own::default() }, ..Self::default() }
    }

    /// A pool that has changed starts afresh, and so do its leases that Slurm would not start.
    pub fn configure(&mut self, pools: &[Pool]) {
        let mut before = std::mem::take(&mut self.pools);
        for config in pools {
            let unchanged = before.extract_if(.., |pool| pool.config == *config).next();
            if unchanged.is_none() {
                self.site = None;
            }
            self.pools.push(unchanged.unwrap_or_else(|| PoolState::new(config.clone())));
        }
        for lease in self.leases.values_mut().filter(|it| it.is_wanted() && !it.is_successor()) {
            let has_changed = before.iter().any(|pool| pool.config.name == lease.pool);
            let fits = |pool: &Pool| pool.name == lease.pool && pool.gpu_type == lease.gpu_type;
            if !pools.iter().any(fits) || has_changed && lease.blockage().is_some() {
                lease.stage = Stage::Unwanted;
            }
        }
    }

    pub fn needs_survey(&self) -> bool {
        self.site.is_none() && (!self.pools.is_empty() || self.own.id.is_some())
    }

    pub fn take_survey(&mut self, site: Site) {
        self.pools.iter_mut().for_each(|pool| pool.take_survey(&site));
        self.site = Some(site);
    }

    pub fn lease_of(&self, allocation: &str) -> Option<&Lease> {
        self.leases.get(&allocation.parse().ok()?).filter(|lease| !lease.is_successor())
    }

    pub fn successor(&self) -> Option<&Lease> {
        self.leases.values().find(|lease| lease.is_successor() && lease.is_wanted())
    }

    pub(super) fn pool(&self, name: &str) -> Option<&PoolState> {
        self.pools.iter().find(|pool| pool.config.name == name)
    }

    fn pool_mut(&mut self, name: &str) -> Option<&mut PoolState> {
        self.pools.iter_mut().find(|pool| pool.config.name == name)
    }

    /// The longest of the last few, and the time until the round that asks.
    pub(super) fn wait(&self, pool: &Pool) -> Span {
        let seen = self.waits.0.get(&pool.name).and_then(|waits| waits.iter().max().copied());
        seen.unwrap_or(pool.queue_wait) + ROUND
    }

    pub fn submitted(&mut self, mut lease: Lease) {
        let wait = self.pool(&lease.pool).map_or(Span::ZERO, |pool| self.wait(&pool.config));
        lease.due = lease.asked_at + wait;
        match self.pool_mut(&lease.pool) {
            Some(pool) if pool.is_in_doubt => {}
            Some(pool) => pool.back_off.cause = None,
            None => self.successor.cause = None,
        }
        let asked = match lease.job {
            Some(job) => format!("{} {} for job {job}", lease.total_gpus(), lease.gpu_type),
            None => "the successor".into(),
        };
        let message = format!("Slurm job {} was submitted, as {asked}", lease.id);
        self.news.push((Kind::LeaseChanged, message, Some(lease.id)));
        self.leases.insert(lease.id, lease);
    }

    pub fn refused(&mut self, now: Instant, asked: &Lease, error: &SlurmError) {
        self.refusals.push((now, asked.job));
        let cause = error.to_string();
        let pool = self.pool_mut(&asked.pool).filter(|pool| !pool.limits.refuses_time_min);
        if let Some(pool) = pool.filter(|_| cause.contains("time-min")) {
            // A site that cuts the time limit below it. The next lease shows to what.
            pool.learn(now, None).refuses_time_min = true;
        } else if !(error.is_about_size() && self.learn_from_unusual(now, asked, &cause)) {
            self.fail(now, asked, format!("{cause}; `ebbtide doctor` tests the config"));
        }
    }

    /// If Slurm has turned down more than the pool's usual node, the pool asks for that no more.
    fn learn_from_unusual(&mut self, now: Instant, lease: &Lease, why: &str) -> bool {
        let Some(pool) = self.pool_mut(&lease.pool) else { return false };
        let usual = pool.usual();
        if lease.resources != usual {
            let note = format!("Slurm refuses more CPUs or RAM than the GPUs' share ({why})");
            pool.learn(now, Some(note)).resources = usual;
        } else if lease.nodes > 1 && lease.exceeds_user_limit {
            let note = format!("Slurm allows you fewer than {} nodes at once ({why})", lease.nodes);
            pool.learn(now, Some(note)).most_nodes = Some(lease.nodes - 1);
        } else if lease.nodes > 1 {
            let note = format!("Slurm refuses several nodes in one lease ({why})");
            pool.learn(now, Some(note)).refuses_gangs = true;
        }
        lease.resources != usual || lease.nodes > 1
    }

    fn fail(&mut self, now: Instant, lease: &Lease, cause: String) {
        let whose = if lease.is_successor() { "" } else { "pool " };
        let name = if lease.is_successor() { "the successor" } else { &lease.pool };
        let cause = format!("{whose}{name}: {cause}");
        self.news.push((Kind::LeaseFailed, cause.clone(), Some(lease.id)));
        match self.pool_mut(&lease.pool) {
            Some(pool) => pool.back_off.fail(now, cause),
            None if lease.is_successor() => self.successor.fail(now, cause),
            None => {}
        }
    }

    /// A lease that was still wanted is ending. If it never worked, `culprits` are avoided.
    pub fn lose(&mut self, now: Instant, id: u32, cause: String, culprits: Vec<String>) {
        let Some(lease) = self.leases.get_mut(&id).filter(|it| it.is_wanted()) else { return };
        let (has_worked, cause) = (lease.stage == Stage::Held, format!("Slurm job {id} {cause}"));
        (lease.stage, lease.fault) = (Stage::Unwanted, Some(cause.clone()));
        let lease = lease.clone();
        match self.pool_mut(&lease.pool) {
            Some(pool) if has_worked => {
                pool.back_off.lose(now);
                return self.news.push((Kind::LeaseFailed, cause, Some(id)));
            }
            Some(pool) => {
                pool.is_in_doubt |= !culprits.is_empty();
                pool.avoid(now, culprits);
            }
            None => {}
        }
        self.fail(now, &lease, cause);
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
                (lease.gpu_type, lease.gpus) = (pool.config.gpu_type.clone(), pool.config.gpus);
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
            let kind =
                if lease.blockage().is_some() { Kind::LeaseFailed } else { Kind::LeaseChanged };
            self.news.push((kind, lease.status(), Some(id)));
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
                _ if lease.is_successor() => format!("ended as {state}; its output says why"),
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

    fn revise_dues(&mut self, now: Instant, is_meant: impl Fn(&Lease) -> bool) {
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
        self.refusals.retain(|&(at, _)| now < at + AFTERLIFE);
        self.leases
            .retain(|_, it| !matches!(it.stage, Stage::Ended { at } if at + AFTERLIFE <= now));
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

    /// Whether a lease has come, gone or moved on. Lesser changes can wait for the next write.
    pub fn differs_from(&self, stored: &BTreeMap<u32, Lease>) -> bool {
        let outline = |lease: &Lease| (lease.id, lease.stage, lease.time_min);
        !self.leases.values().map(outline).eq(stored.values().map(outline))
    }

    /// Adds GPU seconds that have been booked, by allocation.
    pub fn credit(&mut self, metered: BTreeMap<String, f64>) {
        for (allocation, gpu_seconds) in metered {
            if let Some(lease) = allocation.parse().ok().and_then(|id| self.leases.get_mut(&id)) {
                lease.metered += gpu_seconds;
            }
        }
    }

    /// What an admin should know.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.outage.iter().chain(&self.successor.cause).cloned().collect_vec();
        warnings.extend(
            self.successor().and_then(Lease::blockage).map(|why| format!("the successor: {why}")),
        );
        for pool in &self.pools {
            let notes = pool.limits.notes.iter();
            warnings.extend(self.fault_of(pool));
            warnings.extend(notes.map(|note| format!("pool {}: {note}", pool.config.name)));
        }
        warnings
    }

    pub(super) fn blockage_of(&self, pool: &PoolState) -> Option<String> {
        let name = &pool.config.name;
        let why = self.leases.values().filter(|it| it.pool == *name).find_map(Lease::blockage)?;
        Some(format!("pool {name}: {why}"))
    }

    pub(super) fn fault_of(&self, pool: &PoolState) -> Option<String> {
        self.blockage_of(pool).or_else(|| pool.back_off.cause.clone())
    }
}
