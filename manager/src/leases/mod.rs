//! Leasing nodes from Slurm as the plan needs them, and queueing the next allocation.
//!
//! Slurm's queue is the only record: each job's name says whose it is and of which pool. So a crash
//! between submitting a job and noting it leaves nothing behind.

mod book;
mod settings;

use std::collections::HashMap;
use std::time::Duration;

use ebbtide_scheduler::cluster::{Event, LeaseMove, Supply, Terms};
use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::JobId;
use itertools::Itertools;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use settings::{Pool, Successor};

use crate::clock;
use crate::event_loop::Handle;
use crate::state::{State, Surroundings};
use crate::store::{Document, Store, Write};
use book::{Book, Channel, SUCCESSOR, Waits};

const ROUND: Span = Span::from_secs(2);
/// Agents tell of a lease's start, and mostly of its end, so the queue is only a cross-check.
const LISTING_INTERVAL: Span = Span::from_secs(30);
/// Sites limit a user to about two requests a second.
const MOST_SUBMISSIONS_A_ROUND: usize = 3;

pub struct Leases {
    around: Surroundings,
    handle: Handle,
    book: Book,
    /// `None` while the queue may hold jobs that the book lacks.
    listed_at: Option<Instant>,
    /// Whether any config has ever asked something of the queue. Until then Slurm is not called.
    is_in_use: bool,
}

impl Leases {
    pub async fn load(
        around: &Surroundings,
        store: &Store,
        handle: Handle,
    ) -> Result<Self, Status> {
        let waits = store.document::<Option<Waits>>(Document::QueueWaits).await?;
        let (prefix, is_in_use) =
            (format!("ebbtide-{}-", around.gate.instance_id()), waits.is_some());
        let book = Book::new(prefix, waits.unwrap_or_default());
        let leases = Self { around: around.clone(), handle, book, listed_at: None, is_in_use };
        leases.tell_the_cluster().await?;
        Ok(leases)
    }

    pub async fn keep_up(&mut self, stop: &CancellationToken) {
        let rounds = async {
            loop {
                if let Err(error) = self.round().await {
                    tracing::warn!("cannot attend to leases: {}", error.message());
                }
                tokio::time::sleep(Duration::from(ROUND)).await;
            }
        };
        stop.run_until_cancelled(rounds).await;
    }

    /// Cancels every lease, and the successor too if the instance is not to go on.
    pub async fn release_all(mut self, is_for_good: bool) {
        if self.is_in_use
            && let Ok(queue) = ebbtide_slurm::queue().await
        {
            self.book.reconcile(clock::now(), &queue, JobId::current());
        }
        let jobs =
            self.book.leases().chain(self.book.successor.filter(|_| is_for_good)).collect_vec();
        if !jobs.is_empty()
            && let Err(error) = ebbtide_slurm::cancel(&jobs).await
        {
            tracing::warn!("{error}; cancel the jobs named {}* yourself", self.book.prefix);
        }
    }

    async fn round(&mut self) -> Result<(), Status> {
        let config = self.around.config();
        if !self.is_in_use {
            if config.pools.is_empty() && config.successor.is_none() {
                return Ok(());
            }
            std::fs::create_dir_all(self.around.home.lease_logs())?;
            self.save_waits().await?;
            self.is_in_use = true;
        }
        self.list_if_due().await;
        self.observe_agents().await?;
        self.tell_the_cluster().await?;
        if self.listed_at.is_none() || self.book.is_paused(clock::now(), &Channel::Controller) {
            return Ok(());
        }
        let useless = self.book.useless().collect_vec();
        let (moves, has_work) = self.handle.change(move |state| decide(state, &useless)).await?;
        self.cancel_unwanted(&moves, has_work && config.successor.is_some()).await;
        let pools = moves.iter().filter_map(|lease_move| match *lease_move {
            LeaseMove::Acquire { pool } => config.pools.get(pool),
            _ => None,
        });
        for pool in pools.take(MOST_SUBMISSIONS_A_ROUND) {
            self.acquire(pool).await;
        }
        if has_work {
            self.queue_successor().await;
        }
        if self.book.successor.is_some() || config.successor.is_none() {
            self.book.recover(&Channel::Submitting(SUCCESSOR.into()));
        }
        self.tell_the_cluster().await
    }

    async fn list_if_due(&mut self) {
        let now = clock::now();
        let has_jobs = self.book.leases().chain(self.book.successor).next().is_some();
        let is_due = self.listed_at.is_none_or(|at| has_jobs && at + LISTING_INTERVAL <= now);
        if !is_due || self.book.is_paused(now, &Channel::Controller) {
            return;
        }
        match ebbtide_slurm::queue().await {
            Ok(queue) => {
                self.book.recover(&Channel::Controller);
                self.listed_at = Some(now);
                self.book.reconcile(now, &queue, JobId::current());
            }
            Err(error) => self.book.fail(now, Channel::Controller, error.to_string()),
        }
    }

    async fn observe_agents(&mut self) -> Result<(), Status> {
        let ended = self.book.ended().map(|id| Some(id.to_string())).collect_vec();
        let attached = self.handle.change(move |state| {
            // A node with workers is left to fall silent: one that is unplugged runs on.
            state.forget_empty_nodes(|node, is_connected| {
                !is_connected && ended.contains(&node.inventory.allocation)
            });
            let nodes = state.cluster.nodes().iter().map(|node| &node.inventory);
            let types = nodes.filter_map(|node| {
                Some((node.allocation.clone()?, node.devices.first()?.gpu_type.clone()))
            });
            Ok(types.collect::<HashMap<_, _>>())
        });
        let (attached, waits) = (attached.await?, self.book.waits.clone());
        self.book.observe(clock::now(), &attached, &self.around.config().pools);
        if self.book.waits == waits { Ok(()) } else { self.save_waits().await }
    }

    async fn cancel_unwanted(&mut self, moves: &[LeaseMove], wants_successor: bool) {
        let is_released =
            |id: &JobId| moves.contains(&LeaseMove::Release { allocation: id.to_string() });
        let leases = self.book.leases().filter(is_released);
        let jobs = leases.chain(self.book.successor.filter(|_| !wants_successor)).collect_vec();
        if jobs.is_empty() {
            return;
        }
        match ebbtide_slurm::cancel(&jobs).await {
            Ok(()) => {
                tracing::info!(slurm_jobs = jobs.iter().join(","), "given back");
                self.book.cancelled(&jobs);
            }
            Err(error) => self.book.fail(clock::now(), Channel::Controller, error.to_string()),
        }
    }

    async fn acquire(&mut self, pool: &Pool) {
        let (home, asked_at) = (&self.around.home, clock::now());
        let program = std::env::current_exe().unwrap_or_else(|_| "ebbtide".into());
        let mut agent = vec![program.display().to_string(), "agent".into(), "--leased".into()];
        agent.push(format!("--dir={}", home.path().display()));
        agent.extend(
            self.around.config().agent.set_power_limits.then(|| "--set-power-limits".into()),
        );
        let arguments = pool.request(&agent, &home.lease_logs()).arguments();
        if let Some(id) = self.submit(&pool.name, &arguments).await {
            self.book.submitted(id, pool, asked_at);
        }
    }

    async fn queue_successor(&mut self) {
        let (config, own) = (self.around.config(), JobId::current());
        if let (Some(successor), Some(own), None) = (&config.successor, own, self.book.successor) {
            let arguments = ebbtide_slurm::following(own, &successor.sbatch_args);
            self.book.successor = self.submit(SUCCESSOR, &arguments).await;
        }
    }

    async fn submit(&mut self, pool: &str, arguments: &[String]) -> Option<JobId> {
        let channel = Channel::Submitting(pool.into());
        if self.book.is_paused(clock::now(), &channel) {
            return None;
        }
        let name = format!("{}{pool}", self.book.prefix);
        let submitted = ebbtide_slurm::submit(&name, arguments).await;
        match &submitted {
            Ok(id) => tracing::info!(slurm_job = id.0, pool, "submitted"),
            Err(error) => {
                self.book.fail(clock::now(), channel, error.to_string());
                self.listed_at = None;
            }
        }
        submitted.ok()
    }

    async fn tell_the_cluster(&self) -> Result<(), Status> {
        let (config, book) = (&self.around.config(), &self.book);
        let can_follow =
            JobId::current().is_some() && !book.has_failed(&Channel::Submitting(SUCCESSOR.into()));
        let terms = |next: &Successor| Terms { wait: next.queue_wait, time_limit: book.time_limit };
        let supply = Supply {
            pools: config.pools.iter().map(|pool| book.lease_pool(pool)).collect(),
            own_allocation: JobId::current().map(|id| id.to_string()),
            successor: config.successor.as_ref().filter(|_| can_follow).map(terms),
        };
        let trouble = book.trouble();
        let tell = |state: &mut State| {
            state.set_trouble("slurm", trouble);
            state.handle(Event::Supply(supply))
        };
        self.handle.change(tell).await
    }

    async fn save_waits(&self) -> Result<(), Status> {
        let write = Write::document(Document::QueueWaits, &self.book.waits);
        self.handle.apply(|state| state.write(write)).await
    }
}

/// Drains what is to be drained. Returns the moves, and whether any job has work left.
fn decide(state: &mut State, useless: &[JobId]) -> Result<(Vec<LeaseMove>, bool), Status> {
    let mut moves = state.cluster.lease_moves(state.now, ROUND * 2.0);
    moves.extend(useless.iter().filter_map(|id| state.cluster.give_back(&id.to_string())));
    for lease_move in &moves {
        if let LeaseMove::Drain(node) = lease_move {
            state.handle(Event::Drain { node: node.clone(), drained: true })?;
        }
    }
    Ok((moves, state.cluster.jobs().any(|job| job.ended.is_none())))
}
