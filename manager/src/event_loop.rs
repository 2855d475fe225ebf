//! The one task that owns the state: event, decide, commit, act.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_scheduler::cluster::Event;
use ebbtide_scheduler::planning::Snapshot;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::ownership::Ownership;
use crate::state::State;
use crate::store::Store;
use crate::{ServeError, clock};

/// Requests that arrive together share one commit.
const LARGEST_BATCH: usize = 256;
const QUEUE_LENGTH: usize = 4096;
const PAUSE_AFTER_FAILED_COMMIT: Duration = Duration::from_secs(1);

/// Runs once the batch is committed, or has failed to be.
type Answer = Box<dyn FnOnce(&mut State, Result<(), &Status>) + Send>;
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
        decide: impl FnOnce(&mut State) -> Result<D, Status> + Send + 'static,
        answer: impl FnOnce(&mut State, D) -> Result<A, Status> + Send + 'static,
    ) -> Result<A, Status> {
        self.request(move |state| {
            let decided = decide(state);
            move |state: &mut State, committed: Result<(), &Status>| {
                committed.map_err(Status::clone).and(decided).and_then(|done| answer(state, done))
            }
        })
        .await
    }

    /// Returns once what `decide` did is committed.
    pub async fn change<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut State) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.change_then(decide, |_, done| Ok(done)).await
    }

    /// [`Self::change`] for what cannot be refused.
    pub async fn apply(
        &self,
        change: impl FnOnce(&mut State) + Send + 'static,
    ) -> Result<(), Status> {
        self.change(|state| {
            change(state);
            Ok(())
        })
        .await
    }

    /// Looks at committed state only, and works while the store does not.
    pub async fn ask<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut State) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.request(|_| |state: &mut State, _: Result<(), &Status>| look(state)).await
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
    ) -> Result<(), Status> {
        let mut commits = self.commits();
        loop {
            let holds = holds.clone();
            if self.ask(move |state| Ok(holds(state))).await? {
                return Ok(());
            }
            commits.changed().await.map_err(|_| stopped())?;
        }
    }

    async fn request<T, A>(
        &self,
        decide: impl FnOnce(&mut State) -> A + Send + 'static,
    ) -> Result<T, Status>
    where
        T: Send + 'static,
        A: FnOnce(&mut State, Result<(), &Status>) -> Result<T, Status> + Send + 'static,
    {
        let (reply, answered) = oneshot::channel();
        let request: Request = Box::new(move |state| {
            let answer = decide(state);
            Box::new(move |state, committed| drop(reply.send(answer(state, committed))))
        });
        self.requests.send(request).await.map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }
}

/// For work that blocks: reading a slow file system, or parsing years of prices.
pub async fn off_the_loop<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))
}

pub fn stopped() -> Status {
    Status::unavailable("the manager has stopped; start it again with `ebbtide up`")
}

pub struct EventLoop {
    state: State,
    store: Store,
    ownership: Arc<Ownership>,
    requests: mpsc::Receiver<Request>,
    commits: watch::Sender<()>,
    handle: Handle,
}

impl EventLoop {
    pub fn new(state: State, store: Store, ownership: Arc<Ownership>) -> (Self, Handle) {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let (commits, receiver) = watch::channel(());
        let handle = Handle { requests: sender, commits: receiver };
        (Self { state, store, ownership, requests, commits, handle: handle.clone() }, handle)
    }

    /// Takes a thread of its own, since a long turn on the runtime's would hold up all calls.
    /// It ends when told to, or with an error if the state folder is lost.
    pub fn run(self, halt: &CancellationToken) -> Option<ServeError> {
        tokio::runtime::Handle::current().block_on(halt.run_until_cancelled(self.take_turns()))
    }

    async fn take_turns(mut self) -> ServeError {
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = self.requests.recv_many(&mut batch, LARGEST_BATCH) => {}
                () = clock::sleep_until(self.state.wake_at()) => {}
            }
            if let Err(error) = self.turn(std::mem::take(&mut batch)).await {
                return error;
            }
        }
    }

    async fn turn(&mut self, batch: Vec<Request>) -> Result<(), ServeError> {
        self.state.now = clock::now();
        let answers: Vec<_> = batch.into_iter().map(|request| request(&mut self.state)).collect();
        self.state.tick();
        let writes = self.state.take_writes();
        let has_writes = !writes.is_empty();
        self.ownership.confirm()?;
        let committed = if has_writes { self.store.commit(writes).await } else { Ok(()) };
        let failure = committed.err().map(|error| {
            let message = format!("{error}; nothing was changed. Is the state folder's disk full?");
            tracing::error!("{message}");
            Status::resource_exhausted(message)
        });
        if let Some(failure) = &failure {
            // What was decided cannot be taken back piece by piece.
            self.state.reload(&self.store, failure.message()).await?;
        } else if let Some(snapshot) = self.state.act(has_writes) {
            self.search(snapshot);
        }
        self.state.post_status();
        for answer in answers {
            answer(&mut self.state, failure.as_ref().map_or(Ok(()), Err));
        }
        if failure.is_some() {
            tokio::time::sleep(PAUSE_AFTER_FAILED_COMMIT).await;
        } else if has_writes {
            self.commits.send_replace(());
        }
        Ok(())
    }

    fn search(&self, snapshot: Snapshot) {
        let (policy, handle) = (self.state.policy(), self.handle.clone());
        tokio::spawn(async move {
            let (in_force, began) = (snapshot.plan.clone(), clock::now());
            let found = tokio::task::spawn_blocking(move || policy.search(&snapshot)).await;
            let plan = found.unwrap_or_else(|error| {
                tracing::error!("the search failed, so the plan in force stays: {error}");
                Arc::unwrap_or_clone(in_force)
            });
            handle.change(|state| state.handle(Event::Planned(plan))).await.ok();
            tracing::debug!(millis = (clock::now() - began).millis(), "searched for a plan");
        });
    }
}
