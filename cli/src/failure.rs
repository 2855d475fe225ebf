//! How a command that failed tells why.

use std::error::Error;
use std::process::ExitCode;

use itertools::Itertools;

use crate::output;

/// A mistake in the command line that parsing alone cannot see. It exits with 2, as those do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongCall(pub String);

/// For a request that is made of options alone, some of which only the manager can judge.
pub fn blame_the_call(status: tonic::Status) -> anyhow::Error {
    match status.code() {
        tonic::Code::InvalidArgument => WrongCall(status.message().into()).into(),
        _ => status.into(),
    }
}

/// Prints `error` and returns its exit code.
pub fn report(error: &anyhow::Error) -> ExitCode {
    output::note(format_args!("error: {}", describe(error)));
    ExitCode::from(if error.is::<WrongCall>() { 2 } else { 1 })
}

/// The chain of causes, with a gRPC status as its plain message.
pub fn describe(error: &anyhow::Error) -> String {
    error
        .chain()
        .take_while_inclusive(|cause| !cause.is::<tonic::Status>())
        .map(|cause| match cause.downcast_ref::<tonic::Status>() {
            // Only a status that the transport made up has a source.
            Some(status) if status.source().is_some() => format!(
                "the connection to the manager broke ({}); see with `ebbtide status` whether it is \
                 back",
                status.message()
            ),
            Some(status) if status.message().is_empty() => status.code().description().into(),
            Some(status) => status.message().into(),
            None => cause.to_string(),
        })
        .join(": ")
}
