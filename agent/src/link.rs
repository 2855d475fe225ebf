//! The stream to the manager, dialled again whenever it breaks.

use std::time::Duration;

use ebbtide_proto::v1::agents_client::AgentsClient;
use ebbtide_proto::v1::{NodeReport, Orders};
use ebbtide_proto::{ConnectError, StateDir, Token, connect};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::WatchStream;
use tonic::Code;
use tracing::{Instrument, info, warn};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Why there is no stream.
#[derive(Clone, PartialEq)]
pub enum Outage {
    None,
    NoManager,
    Handover { seen_at: Instant },
    Unreachable(String),
}

pub struct Link {
    outage: watch::Receiver<Outage>,
    reports: watch::Sender<NodeReport>,
    orders: mpsc::UnboundedReceiver<Orders>,
    dialler: JoinSet<()>,
}

impl Link {
    pub fn open(dir: StateDir, first: NodeReport) -> Self {
        let (reports, outbox) = watch::channel(first);
        let (inbox, orders) = mpsc::unbounded_channel();
        let mut dialler = JoinSet::new();
        let (outages, outage) = watch::channel(Outage::None);
        let dialling =
            Dialler { dir, outbox, inbox, outages, retry: FIRST_RETRY, last_error: None }.run();
        dialler.spawn(dialling.in_current_span());
        Self { outage, reports, orders, dialler }
    }

    pub fn outage(&self) -> Outage {
        self.outage.borrow().clone()
    }

    /// Replaces any report that has not left yet.
    pub fn send(&self, report: NodeReport) {
        self.reports.send_replace(report);
    }

    /// `None` once a newer agent has taken this one's place.
    pub async fn orders(&mut self) -> Option<Orders> {
        self.orders.recv().await
    }

    /// Gives the last report a moment to arrive.
    pub async fn close(mut self) {
        drop(self.reports);
        timeout(FLUSH_TIMEOUT, self.dialler.join_next()).await.ok();
    }
}

#[derive(Debug, thiserror::Error)]
enum LinkError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("the manager accepts no connection")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("{}", .0.message())]
    Stream(#[from] tonic::Status),
}

struct Dialler {
    dir: StateDir,
    outbox: watch::Receiver<NodeReport>,
    inbox: mpsc::UnboundedSender<Orders>,
    outages: watch::Sender<Outage>,
    retry: Duration,
    /// The last failure that was logged, so that a long wait logs one line.
    last_error: Option<String>,
}

impl Dialler {
    async fn run(mut self) {
        loop {
            let outcome = self.attach().await;
            if self.outbox.has_changed().is_err() {
                return;
            }
            match outcome {
                Ok(()) => {}
                Err(LinkError::Stream(status)) if status.code() == Code::Aborted => {
                    return warn!("{}", status.message());
                }
                Err(cause) => {
                    self.log_once(&cause);
                    self.outages.send_replace(self.outage(cause).await);
                }
            }
            sleep(self.retry).await;
            self.retry = SLOWEST_RETRY.min(self.retry * 2);
        }
    }

    async fn attach(&mut self) -> Result<(), LinkError> {
        let token = Token::File(self.dir.agent_token());
        let connection = timeout(DIAL_TIMEOUT, connect(&self.dir, &token)).await??;
        let reports = WatchStream::new(self.outbox.clone());
        let mut stream = AgentsClient::new(connection)
            // Orders carry an environment for each new worker.
            .max_decoding_message_size(ebbtide_proto::LARGEST_MESSAGE_BYTES)
            .attach(reports)
            .await?
            .into_inner();
        let mut attached = false;
        while let Some(orders) = stream.message().await? {
            if !attached {
                info!("attached to the manager");
                self.outages.send_replace(Outage::None);
                (attached, self.retry, self.last_error) = (true, FIRST_RETRY, None);
            }
            self.inbox.send(orders).ok();
        }
        Ok(())
    }

    async fn outage(&self, cause: LinkError) -> Outage {
        let seen_at = Instant::now();
        // NFS answers an `open` from the server, never from a cache, so a node that is cut off
        // cannot mistake an old handover for one that goes on.
        if tokio::fs::File::open(self.dir.handover()).await.is_ok() {
            return Outage::Handover { seen_at };
        }
        match cause {
            LinkError::Connect(ConnectError::NotRunning(_) | ConnectError::HandingOver) => {
                Outage::NoManager
            }
            LinkError::Connect(ConnectError::Unreachable { address, cause }) => {
                Outage::Unreachable(format!(
                    "it cannot reach the manager at {address} ({cause}); in the config's [network] \
                     table, choose an interface and ports that the nodes can reach"
                ))
            }
            other => Outage::Unreachable(other.to_string()),
        }
    }

    fn log_once(&mut self, cause: &LinkError) {
        let last_error = Some(cause.to_string());
        if last_error != self.last_error {
            match cause {
                LinkError::Connect(ConnectError::NotRunning(_) | ConnectError::HandingOver) => {
                    info!("waiting for a manager")
                }
                LinkError::Connect(ConnectError::Unreachable { address, cause }) => {
                    warn!("waiting for the manager at {address}: {cause}");
                }
                _ => warn!("waiting for the manager: {cause}"),
            }
            self.last_error = last_error;
        }
    }
}
