//! Why a request to the event loop came to nothing.

use ebbtide_scheduler::cluster::Refusal;
use ebbtide_scheduler::{Instant, NodeName};

use super::MAX_RESTRICTIONS;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "{live} jobs are waiting or running, and {more} more would pass the limit of {limit}; wait \
         for some to end, or raise `jobs.queue_limit`"
    )]
    QueueFull { live: usize, more: usize, limit: usize },
    #[error("another agent is still connected for node {0}")]
    AgentConnected(NodeName),
    #[error("the restriction ends at {0}, which has passed")]
    RestrictionIsOver(Instant),
    #[error("there are {MAX_RESTRICTIONS} restrictions; lift some first")]
    TooManyRestrictions,
    #[error("there is no restriction {0}; list them to see their ids")]
    NoSuchRestriction(u64),
    #[error("restriction {id} comes from {file} in the watched folder; edit or remove that file")]
    RestrictionFromFile { id: u64, file: String },
    #[error("{0}")]
    SignalRefused(String),
    #[error("no values come from a file named {0}; `ebbtide signal list` shows those that do")]
    NoSuchFile(String),
    #[error("no values of a file named {0} are held back; `ebbtide signal list` shows which are")]
    NothingHeldBack(String),
    #[error("{0}; nothing was changed. Is the state folder's disk full?")]
    NotStored(String),
    #[error("the manager has stopped; start it again with `ebbtide up`")]
    Stopped,
    #[error("{0}")]
    Failed(String),
}
