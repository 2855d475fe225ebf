//! The one task that owns the state: event, decide, commit, act.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_scheduler::Instant;
use ebbtide_scheduler::cluster::{Effects, Event};
use ebbtide_scheduler::planning::Snapshot;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{Error, State};
use crate::model::clock;
use crate::state_folder::{Ownership, OwnershipError};
use crate::store::{Store, StoreError};

/// Requests that arrive together share one commit.
const LARGEST_BATCH: usize = 256;
const QUEUE_LENGTH: usize = 4096;
const PAUSE_AFTER_FAILED_COMMIT: Duration = Duration::from_secs(1);

/// Runs once the batch is committed, or has failed to be.
type Answer = Box<dyn FnOnce(&State, Result<(), Error>) + Send>;
type Request = Box<dyn FnOnce(&mut State) -> Answer + Send>;

#[derive(Clone)]
pub struct Handle {
    requests: mpsc::Sender<Request>,
    commits: watch::Receiver<()>,
}

impl Handle {
    /// Runs `decide`, then plans and commits, then runs `answer` on what has become of the state.
    pub async fn change_then<D: Send + 'static, A: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut State) -> Result<D, Error> + Send + 'static,
        answer: impl FnOnce(&State, D) -> A + Send + 'static,
    ) -> Result<A, Error> {
        self.request(move |state| {
            let decided = decide(state);
            move |state: &State, committed: Result<(), Error>| {
                committed.and(decided).map(|done| answer(state, done))
            }
        })
        .await
    }

    /// Returns once what `decide` did is committed.
    pub async fn change<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut State) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.change_then(decide, |_, done| done).await
    }

    /// [`Self::change`] for what cannot be refused.
    pub async fn apply<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.change(|state| Ok(change(state))).await
    }

    /// Looks at committed state only, and works while the store does not.
    pub async fn ask<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.request(|_| |state: &State, _| Ok(look(state))).await
    }

    /// Changes with each commit.
    pub fn commits(&self) -> watch::Receiver<()> {
        let mut commits = self.commits.clone();
        commits.mark_unchanged();
        commits
    }

    pub async fn wait_until(
        &self,
        holds: impl Fn(&State) -> bool + Clone + Send + 'static,
    ) -> Result<(), Error> {
        let mut commits = self.commits();
        loop {
            let holds = holds.clone();
            if self.ask(move |state| holds(state)).await? {
                return Ok(());
            }
            commits.changed().await.map_err(|_| Error::Stopped)?;
        }
    }

    async fn request<T, A>(
        &self,
        decide: impl FnOnce(&mut State) -> A + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        A: FnOnce(&State, Result<(), Error>) -> Result<T, Error> + Send + 'static,
    {
        let (reply, answered) = oneshot::channel();
        let request: Request = Box::new(move |state| {
            let answer = decide(state);
            Box::new(move |state, committed| drop(reply.send(answer(state, committed))))
        });
        self.requests.send(request).await.map_err(|_| Error::Stopped)?;
        answered.await.map_err(|_| Error::Stopped)?
    }
}

/// For work that blocks: reading a slow file system, or parsing years of prices.
pub async fn off_the_loop<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Failed(error.to_string()))
}

/// Tells agents and workers what has been committed.
pub trait Outlet: Send {
    /// Called after each turn. `effects` is empty if its commit failed.
    fn publish(&mut self, state: &State, effects: &Effects);

    /// When it wants a turn, even if nothing else does.
    fn wake_at(&self) -> Instant;
}

/// What ends the event loop.
#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error(transparent)]
    Ownership(#[from] OwnershipError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub struct EventLoop {
    state: State,
    store: Store,
    ownership: Arc<Ownership>,
    outlet: Box<dyn Outlet>,
    requests: mpsc::Receiver<Request>,
    commits: watch::Sender<()>,
    handle: Handle,
}

impl EventLoop {
    pub fn new(
        state: State,
        store: Store,
        ownership: Arc<Ownership>,
        outlet: Box<dyn Outlet>,
    ) -> (Self, Handle) {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let (commits, receiver) = watch::channel(());
        let handle = Handle { requests: sender, commits: receiver };
        (
            Self { state, store, ownership, outlet, requests, commits, handle: handle.clone() },
            handle,
        )
    }

    /// Takes a thread of its own, since a long turn on the runtime's would hold up all calls.
    /// It ends when told to, or with an error if the state folder is lost.
    pub fn run(self, halt: &CancellationToken) -> Option<Fatal> {
        tokio::runtime::Handle::current().block_on(halt.run_until_cancelled(self.take_turns()))
    }

    async fn take_turns(mut self) -> Fatal {
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = self.requests.recv_many(&mut batch, LARGEST_BATCH) => {}
                () = clock::sleep_until(self.state.wake_at().min(self.outlet.wake_at())) => {}
            }
            if let Err(error) = self.turn(std::mem::take(&mut batch)).await {
                return error;
            }
        }
    }

    async fn turn(&mut self, batch: Vec<Request>) -> Result<(), Fatal> {
        self.state.core.now = clock::now();
        let answers: Vec<_> = batch.into_iter().map(|request| request(&mut self.state)).collect();
        let writes = self.state.decide();
        let has_writes = !writes.is_empty();
        self.ownership.confirm()?;
        let committed = if has_writes { self.store.commit(writes).await } else { Ok(()) };
        let committed = match committed {
            // It would hold its allocation and never work.
            Err(damage @ StoreError::Unusable { .. }) => return Err(damage.into()),
            other => other.map_err(|error| Error::NotStored(error.to_string())),
        };
        let mut effects = Effects::default();
        if let Err(failure) = &committed {
            tracing::error!("{failure}");
            // What was decided cannot be taken back piece by piece.
            self.state.roll_back(&self.store, failure).await?;
        } else {
            effects = self.state.settle();
            if has_writes {
                self.state.core.set_trouble("store", None);
            }
        }
        self.outlet.publish(&self.state, &effects);
        if let Some(snapshot) = effects.search {
            self.search(snapshot);
        }
        for answer in answers {
            answer(&self.state, committed.clone());
        }
        if committed.is_err() {
            tokio::time::sleep(PAUSE_AFTER_FAILED_COMMIT).await;
        } else if has_writes {
            self.commits.send_replace(());
        }
        Ok(())
    }

    fn search(&self, snapshot: Snapshot) {
        let (policy, handle) = (self.state.core.policy.clone(), self.handle.clone());
        tokio::spawn(async move {
            let (in_force, began) = (snapshot.plan.clone(), clock::now());
            let found = tokio::task::spawn_blocking(move || policy.search(&snapshot)).await;
            let plan = found.unwrap_or_else(|error| {
                tracing::error!("the search failed, so the plan in force stays: {error}");
                Arc::unwrap_or_clone(in_force)
            });
            handle.change(|state| state.core.handle(Event::Planned(plan))).await.ok();
            tracing::debug!(millis = (clock::now() - began).millis(), "searched for a plan");
        });
    }
}
