//! The gRPC code of each error.

use ebbtide_scheduler::cluster::Refusal;
use tonic::{Code, Status};

use crate::engine::Error;
use crate::store::StoreError;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Refused(Refusal::NotLive(_) | Refusal::UnknownNode(_))
            | Error::NoSuchFile(_)
            | Error::NothingHeldBack(_)
            | Error::NoSuchRestriction(_) => Code::NotFound,
            Error::Refused(
                Refusal::DeadlinePassed(_) | Refusal::RigidRange(_) | Refusal::InPlacePerNode,
            )
            | Error::SignalRefused(_)
            | Error::RestrictionIsOver(_) => Code::InvalidArgument,
            Error::Refused(Refusal::Superseded(_)) => Code::Aborted,
            Error::Refused(Refusal::Closing) | Error::AgentConnected(_) | Error::Stopped => {
                Code::Unavailable
            }
            Error::Refused(_) | Error::RestrictionFromFile { .. } => Code::FailedPrecondition,
            Error::QueueFull { .. } | Error::TooManyRestrictions | Error::NotStored(_) => {
                Code::ResourceExhausted
            }
            Error::Failed(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        Self::internal(error.to_string())
    }
}
