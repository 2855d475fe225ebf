//! What is known of this instance's jobs in Slurm's queue. It makes no call and reads no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ebbtide_scheduler::cluster::{Lease, LeasePool, Terms};
use ebbtide_scheduler::{Cpus, GpuType, Instant, Mib, Span};
use ebbtide_slurm::{JobId, QueuedJob};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Pool, ROUND};

const SHORTEST_PAUSE: Span = Span::from_secs(15);
const LONGEST_PAUSE: Span = Span::from_mins(10);
const REMEMBERED_WAITS: usize = 5;
/// Stands where a pool's name does, in a job's name. No pool can be called so.
pub const SUCCESSOR: &str = "+next";

/// What can fail, and then be left alone for a while.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    /// Listing and cancelling.
    Controller,
    /// Submitting for a pool, or the successor.
    Submitting(String),
}

/// The last few queue waits of each pool, latest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits(BTreeMap<String, Vec<Span>>);

#[derive(Default)]
pub struct Book {
    /// What the names of this instance's jobs begin with.
    pub prefix: String,
    pub waits: Waits,
    pub successor: Option<JobId>,
    /// Of the manager's own job, or of the one that follows it.
    pub time_limit: Option<Span>,
    leases: BTreeMap<u32, Entry>,
    /// Leases that are over, for as long as the cluster may still know their nodes.
    ended: BTreeSet<u32>,
    pauses: BTreeMap<Channel, Pause>,
}

struct Entry {
    pool: String,
    /// `None` if it was found in the queue, after a restart.
    asked_at: Option<Instant>,
    due: Instant,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Awaited,
    Attached,
    /// Its agent is lost, or its GPUs are not what the pool says.
    Useless,
}

struct Pause {
    failures: i32,
    until: Instant,
    cause: String,
}

impl Book {
    pub fn new(prefix: String, waits: Waits) -> Self {
        Self { prefix, waits, ..Self::default() }
    }

    pub fn leases(&self) -> impl Iterator<Item = JobId> {
        self.leases.keys().map(|&id| JobId(id))
    }

    pub fn ended(&self) -> impl Iterator<Item = JobId> {
        self.ended.iter().map(|&id| JobId(id))
    }

    pub fn submitted(&mut self, id: JobId, pool: &Pool, asked_at: Instant) {
        let (due, pool) = (asked_at + self.wait(pool), pool.name.clone());
        self.leases
            .insert(id.0, Entry { pool, asked_at: Some(asked_at), due, stage: Stage::Awaited });
    }

    pub fn cancelled(&mut self, jobs: &[JobId]) {
        self.ended.extend(jobs.iter().filter_map(|id| self.leases.remove(&id.0).map(|_| id.0)));
        self.successor.take_if(|id| jobs.contains(id));
    }

    /// Takes the queue for the truth.
    pub fn reconcile(&mut self, now: Instant, queue: &[QueuedJob], own: Option<JobId>) {
        let mut before = std::mem::take(&mut self.leases);
        self.successor = None;
        for job in queue {
            let (pool, is_own) = (job.name.strip_prefix(&self.prefix), Some(job.id) == own);
            if is_own || pool == Some(SUCCESSOR) {
                self.time_limit = job.time_limit.map(Span::from);
                self.successor = self.successor.or((!is_own).then_some(job.id));
            } else if let Some(pool) = pool {
                let found =
                    Entry { pool: pool.into(), asked_at: None, due: now, stage: Stage::Awaited };
                self.leases.insert(job.id.0, before.remove(&job.id.0).unwrap_or(found));
            }
        }
        for (id, lease) in before.iter().filter(|(_, lease)| lease.stage == Stage::Awaited) {
            let cause = format!(
                "Slurm job {id} ended before its agent attached; see leases/{id}.out in the state folder"
            );
            self.fail(now, Channel::Submitting(lease.pool.clone()), cause);
        }
        self.ended.extend(before.into_keys());
    }

    /// `attached` has the type of GPU that each allocation's agent reports.
    pub fn observe(&mut self, now: Instant, attached: &HashMap<String, GpuType>, pools: &[Pool]) {
        self.ended.retain(|id| attached.contains_key(&id.to_string()));
        self.pauses.retain(|channel, _| match channel {
            Channel::Submitting(name) => name == SUCCESSOR || pools.iter().any(|p| p.name == *name),
            Channel::Controller => true,
        });
        let mut misfits = Vec::new();
        for (id, lease) in &mut self.leases {
            let expected = pools.iter().find(|pool| pool.name == lease.pool);
            match (lease.stage, expected, attached.get(&id.to_string())) {
                (Stage::Useless, ..) => {}
                (_, None, _) | (Stage::Attached, _, None) => lease.stage = Stage::Useless,
                (_, Some(pool), Some(found)) if found.as_str() != pool.gpu_type => {
                    lease.stage = Stage::Useless;
                    misfits.push((pool, found));
                }
                (Stage::Awaited, _, Some(_)) => {
                    lease.stage = Stage::Attached;
                    let waits = self.waits.0.entry(lease.pool.clone()).or_default();
                    waits.splice(..0, lease.asked_at.map(|asked_at| now - asked_at));
                    waits.truncate(REMEMBERED_WAITS);
                    self.pauses.remove(&Channel::Submitting(lease.pool.clone()));
                }
                // The longer it has waited, the longer it is likely to.
                (Stage::Awaited, Some(pool), None) if lease.due < now + ROUND * 1.5 => {
                    let waited = lease.asked_at.map_or(pool.queue_wait, |asked_at| now - asked_at);
                    lease.due = now + (waited * 0.5).max(ROUND * 3.0);
                }
                _ => {}
            }
        }
        for (Pool { name, .. }, found) in misfits {
            let cause = format!("pool {name} got GPUs of type {found}; set its `gpu_type` to that");
            self.fail(now, Channel::Submitting(name.clone()), cause);
        }
    }

    pub fn useless(&self) -> impl Iterator<Item = JobId> {
        self.leases
            .iter()
            .filter(|(_, lease)| lease.stage == Stage::Useless)
            .map(|(&id, _)| JobId(id))
    }

    pub fn lease_pool(&self, pool: &Pool) -> LeasePool {
        let leases = self.leases.iter().filter(|(_, lease)| lease.pool == pool.name);
        let lease =
            |(id, lease): (&u32, &Entry)| Lease { allocation: id.to_string(), due: lease.due };
        let channels = [Channel::Controller, Channel::Submitting(pool.name.clone())];
        let pauses = channels.iter().filter_map(|channel| self.pauses.get(channel));
        LeasePool {
            gpu_type: pool.gpu_type.as_str().into(),
            gpus: pool.gpus,
            gpu_memory: pool.gpu_memory_mib.map(Mib),
            cpus: pool.cpus.map(Cpus::whole),
            memory: pool.memory_mib.map(Mib),
            most_nodes: pool.most_nodes,
            terms: Terms { wait: self.wait(pool), time_limit: Some(pool.time_limit) },
            linger: pool.linger,
            paused_until: pauses.map(|pause| pause.until).max().unwrap_or_default(),
            leases: leases.map(lease).collect(),
        }
    }

    /// The longest of the last few, and the time until the round that asks.
    fn wait(&self, pool: &Pool) -> Span {
        let seen = self.waits.0.get(&pool.name).and_then(|waits| waits.iter().max().copied());
        seen.unwrap_or(pool.queue_wait) + ROUND
    }

    /// Each failure in a row doubles the pause.
    pub fn fail(&mut self, now: Instant, channel: Channel, cause: String) {
        let failures = self.pauses.get(&channel).map_or(0, |pause| pause.failures);
        let length = (SHORTEST_PAUSE * 2f64.powi(failures.min(16))).min(LONGEST_PAUSE);
        tracing::warn!("{cause}; trying again in {length}");
        self.pauses.insert(channel, Pause { failures: failures + 1, until: now + length, cause });
    }

    pub fn recover(&mut self, channel: &Channel) {
        self.pauses.remove(channel);
    }

    pub fn has_failed(&self, channel: &Channel) -> bool {
        self.pauses.contains_key(channel)
    }

    pub fn is_paused(&self, now: Instant, channel: &Channel) -> bool {
        self.pauses.get(channel).is_some_and(|pause| now < pause.until)
    }

    pub fn trouble(&self) -> Option<String> {
        (!self.pauses.is_empty()).then(|| self.pauses.values().map(|pause| &pause.cause).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const T0: Instant = Instant::from_secs(1000);

    fn pool() -> Pool {
        let text = "name = 'p'\ngpu_type = 'a100'\ngpus = 2\ntime_limit = '1h'\nmost_nodes = 2";
        toml::from_str(text).unwrap()
    }

    fn queued(id: u32, name: &str) -> QueuedJob {
        QueuedJob { id: JobId(id), name: name.into(), time_limit: None }
    }

    fn attached(gpu_type: &str) -> HashMap<String, GpuType> {
        [("7".into(), gpu_type.into())].into()
    }

    #[test]
    fn jobs_that_were_never_recorded_are_found_by_their_names() {
        let mut book = Book::new("us-".into(), Waits::default());
        let queue =
            [queued(5, "us-+next"), queued(6, "us-+next"), queued(7, "us-p"), queued(8, "them-p")];
        book.reconcile(T0, &queue, Some(JobId(5)));
        assert_eq!((book.leases().collect_vec(), book.successor), (vec![JobId(7)], Some(JobId(6))));
    }

    #[test]
    fn the_wait_that_was_seen_replaces_the_one_that_was_assumed() {
        let mut book = Book::default();
        book.submitted(JobId(7), &pool(), T0);
        book.observe(T0 + Span::from_secs(40), &attached("a100"), &[pool()]);
        assert_eq!(book.lease_pool(&pool()).terms.wait, Span::from_secs(40) + ROUND);
    }

    #[test]
    fn leases_that_die_unseen_are_asked_for_less_and_less_often() {
        let mut book = Book::default();
        let pauses = [7, 8, 9].map(|id| {
            book.submitted(JobId(id), &pool(), T0);
            book.reconcile(T0, &[], None);
            (book.lease_pool(&pool()).paused_until - T0).secs()
        });
        assert_eq!(pauses, [15.0, 30.0, 60.0]);
    }

    #[test]
    fn a_node_of_another_type_is_given_back_with_the_remedy() {
        let mut book = Book::default();
        book.submitted(JobId(7), &pool(), T0);
        book.observe(T0, &attached("nvidia_a100"), &[pool()]);
        assert_eq!(book.useless().collect_vec(), [JobId(7)]);
        assert!(book.trouble().unwrap().contains("type nvidia_a100"));
    }
}
