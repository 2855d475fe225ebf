//! The manager's life, from claiming the state folder to handing it back.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::StateDir;
use ebbtide_scheduler::cluster::{Closing, Event, Node, NodeState};
use ebbtide_slurm::Allocation;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};

use crate::access::{Gate, Role, digest};
use crate::event_loop::{EventLoop, Handle};
use crate::home::{self, FileError, Home};
use crate::journal::{Journal, Kind};
use crate::leases::{Driver, SUCCESSOR};
use crate::listener::{ListenError, listen};
use crate::ownership::{Ownership, OwnershipError};
use crate::rendezvous::Rendezvous;
use crate::services::Services;
use crate::state::{State, Surroundings};
use crate::store::{Store, StoreError};
use crate::{Config, clock, dashboard, hook, intake};

/// How long submissions wait for the allocation's agents.
const ASSEMBLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long dismissed agents, and then open calls, have to end.
const FAREWELL: Duration = Duration::from_secs(3);
const SCRUB_INTERVAL: Duration = Duration::from_secs(10);
const CLAIM_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Ownership(#[from] OwnershipError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("cannot serve: {0:?}; if the certificate is damaged, delete it and start again")]
    Transport(#[from] tonic::transport::Error),
    #[error(transparent)]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("{}", .0.message())]
    Refused(#[from] Status),
    #[error("the manager has failed: {0}")]
    Crashed(#[from] JoinError),
}

impl ServeError {
    /// Whether starting again could help.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Store(StoreError::Sql(_))
                | Self::Ownership(OwnershipError::File(_))
                | Self::Crashed(_)
        )
    }
}

/// Runs a manager until `stop` is cancelled or it is told to shut down. Either pauses every job.
pub async fn serve(
    dir: StateDir,
    config: Config,
    stop: CancellationToken,
) -> Result<(), ServeError> {
    let home = Home::open(&dir)?;
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let Some(ownership) = claim(&home, &host, &stop).await? else { return Ok(()) };
    let ownership = Arc::new(ownership);
    home.end_handover()?;
    let mut keeper = JoinSet::new();
    keeper.spawn(keep_claim(ownership.clone()));

    let path = home.database();
    if home.has_lost_its_store() {
        return Err(StoreError::Unusable { path, fault: "is missing or empty".into() }.into());
    }
    let store = Store::open(&path).await.map_err(|error| error.in_file(&path))?;
    home.keep_config(&config);
    let around = Surroundings {
        configs: watch::Sender::new(config.into()),
        posted_status: watch::Sender::default(),
        journal: Journal::default(),
        gate: gate(&home, &store).await?,
        home,
        rendezvous: Rendezvous::default(),
        epoch: ownership.epoch(),
        started_at: clock::now(),
    };
    let (event_loop, handle) = EventLoop::new(
        State::load(&store, around.clone()).await.map_err(|error| error.in_file(&path))?,
        store.clone(),
        ownership.clone(),
    );
    let halt = CancellationToken::new();
    let halt_guard = halt.clone().drop_guard();
    let mut turning = spawn_blocking(move || event_loop.run(&halt));
    let mut showing = JoinSet::new();
    let dashboard =
        dashboard::start(handle.clone(), store.clone(), around.clone(), &mut showing).await;
    let services = Services {
        dashboard,
        handle,
        store: store.clone(),
        first_config: around.config(),
        around,
        assembled: CancellationToken::new(),
        stop: stop.child_token(),
        token_changes: Arc::default(),
    };
    tokio::select! {
        served = answer_calls(services, &host, &stop) => served?,
        Some(failure) = keeper.join_next() => return Err(failure?),
        failure = &mut turning => return failure?.map_or(Ok(()), Err),
    }
    showing.shutdown().await;
    drop(halt_guard);
    turning.await?;
    keeper.shutdown().await;
    store.close().await;
    Ok(ownership.release()?)
}

/// Whether an earlier manager submitted the Slurm job that this runs in.
pub fn is_successor() -> bool {
    ebbtide_slurm::job_name().is_some_and(|name| name.ends_with(SUCCESSOR))
}

/// A successor may start early, and then waits for its predecessor to hand over, or for `stop`.
async fn claim(
    home: &Home,
    host: &str,
    stop: &CancellationToken,
) -> Result<Option<Ownership>, ServeError> {
    loop {
        let (folder, host) = (home.path().to_owned(), host.to_owned());
        match spawn_blocking(move || Ownership::claim(&folder, &host, Ownership::TIMEOUT)).await? {
            Err(OwnershipError::Taken { .. }) if is_successor() => {}
            claimed => return Ok(Some(claimed?)),
        }
        if stop.run_until_cancelled(tokio::time::sleep(CLAIM_INTERVAL)).await.is_none() {
            return Ok(None);
        }
    }
}

async fn gate(home: &Home, store: &Store) -> Result<Gate, ServeError> {
    let gate = Gate::new(&home.job_key()?);
    gate.admit(digest(&home.admin_token()?), Role::Admin);
    gate.admit(digest(&home.agent_token()?), Role::Agent);
    for token in store.tokens().await? {
        gate.admit(token.digest, token.role);
    }
    Ok(gate)
}

/// Apart from the event loop, so that a long commit is not taken for a death.
async fn keep_claim(ownership: Arc<Ownership>) -> ServeError {
    loop {
        tokio::time::sleep(Ownership::TIMEOUT / 6).await;
        let ownership = ownership.clone();
        match spawn_blocking(move || ownership.confirm()).await {
            Ok(Ok(())) => {}
            Ok(Err(lost)) => return lost.into(),
            Err(crash) => return crash.into(),
        }
    }
}

/// A `signal` ends this allocation, and lets a successor carry on. `ebbtide down` ends both.
async fn answer_calls(
    services: Services,
    host: &str,
    signal: &CancellationToken,
) -> Result<(), ServeError> {
    let Services { handle, around, stop, assembled, .. } = services.clone();
    let (home, config) = (&around.home, &around.config());
    let mut leases = Driver::new(&around, handle.clone());
    let (listener, address) = listen(config, host, home.last_port()).await?;
    let tls = ServerTlsConfig::new().identity(home.identity()?).timeout(HANDSHAKE_TIMEOUT);
    let closed = CancellationToken::new();
    let server = Server::builder()
        .tls_config(tls)?
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .add_routes(services.clone().routes().await?)
        .serve_with_incoming_shutdown(
            TcpIncoming::from(listener).with_nodelay(Some(true)),
            closed.clone().cancelled_owned(),
        );
    let (mut serving, mut helpers) = (JoinSet::new(), JoinSet::new());
    serving.spawn(server);

    let folder = around.signal_folder();
    let default_folder = home.default_signal_folder();
    std::fs::create_dir_all(&default_folder).map_err(home::at(&default_folder))?;
    tracing::info!(address, state = %home.path().display(), signals = %folder.display(), "the manager is up");
    helpers.spawn(intake::watch(around.clone(), handle.clone()));
    helpers.spawn(scrub_after_jobs(services.store.clone(), around.clone()));
    helpers.spawn(hook::follow(around.clone()));
    helpers.spawn(await_assembly(handle.clone(), config.is_on_a_login_node(), assembled));
    // Workers that outlived the last manager must find their generations when they call.
    handle.ask(|_| Ok(())).await?;
    home.announce(&address, config.network.publish.as_deref())?;

    let is_relieved = stop.run_until_cancelled(leases.keep_up()).await.is_some();
    let is_for_good = !is_relieved && !signal.is_cancelled();
    let closing = if is_for_good { Closing::Shutdown } else { leases.closing().await? };
    let closed_down = handle.change(move |state| state.handle(Event::Close(closing))).await;
    let releasing = async {
        match closing {
            Closing::Shutdown => Ok::<_, ServeError>(leases.release_all(is_for_good).await?),
            Closing::Handover if closed_down.is_ok() => Ok(home.begin_handover()?),
            Closing::Handover => Ok(()),
        }
    };
    let (released, paused) = tokio::join!(releasing, async {
        closed_down.clone()?;
        shut_down(&handle, closing).await
    });
    paused?;
    released?;
    home.withdraw(config.network.publish.as_deref());
    closed.cancel();
    timeout(FAREWELL, serving.join_next()).await.ok();
    Ok(())
}

/// A job's environment may hold secrets, and is deleted when the job has ended.
async fn scrub_after_jobs(store: Store, around: Surroundings) {
    let mut events = around.journal.reader();
    // The last manager may not have got to it.
    let mut is_due = true;
    loop {
        is_due |= events.unread().iter().any(|event| event.kind == Kind::JobEnded.name());
        is_due = is_due && store.scrub().await.is_err();
        tokio::time::sleep(SCRUB_INTERVAL).await;
    }
}

async fn await_assembly(handle: Handle, is_on_a_login_node: bool, assembled: CancellationToken) {
    let assembly = async {
        let nodes = match ebbtide_slurm::SlurmJobId::current() {
            Some(job) => {
                Allocation::query(job).await.map_or(1, |allocation| allocation.nodes.len())
            }
            None => usize::from(!is_on_a_login_node),
        };
        // The nodes of an allocation that crashed are still on record.
        let is_up = |node: &&Node| node.state == NodeState::Up && !node.is_leased;
        let has_come =
            move |state: &State| state.cluster.nodes().iter().filter(is_up).count() >= nodes;
        handle.wait_until(move |state| has_come(state) && state.leases.is_ready()).await
    };
    timeout(ASSEMBLY_TIMEOUT, assembly).await.ok();
    handle.apply(State::assembled).await.ok();
    assembled.cancel();
}

async fn shut_down(handle: &Handle, closing: Closing) -> Result<(), Status> {
    match closing {
        Closing::Shutdown => tracing::info!("pausing every job"),
        Closing::Handover => tracing::info!("handing over: only the jobs on leased nodes run on"),
    }
    handle.wait_until(State::is_quiet).await?;
    let links = handle.change(|state| Ok(state.dismiss_agents())).await?;
    let departures = async {
        for link in links {
            link.closed().await;
        }
    };
    timeout(FAREWELL, departures).await.ok();
    handle
        .apply(move |state| {
            state.forget_dismissed_nodes();
            if closing == Closing::Shutdown {
                state.end_replay();
            }
            state.save_usage();
        })
        .await
}
