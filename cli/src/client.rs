//! Calling the manager.

use std::error::Error;
use std::time::{Duration, Instant};

use anyhow::Context;
use ebbtide_proto::v1::control_client::ControlClient;
use ebbtide_proto::{ConnectError, Connection, LARGEST_MESSAGE_BYTES, StateDir, Token};
use tonic::Code;

use crate::output;

pub type Control = ControlClient<Connection>;

/// Runs a command's asynchronous part on this thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the asynchronous runtime")?;
    let result = runtime.block_on(work);
    // Dropping the runtime would wait for a name lookup that hangs.
    runtime.shutdown_timeout(Duration::from_millis(100));
    result
}

pub async fn connect(dir: &StateDir, token: &Token) -> Result<Control, ConnectError> {
    Ok(ControlClient::new(ebbtide_proto::connect(dir, token).await?)
        // An answer may hold years of history.
        .max_decoding_message_size(usize::MAX)
        .max_encoding_message_size(LARGEST_MESSAGE_BYTES))
}

/// Repeats `attempt` while the manager is away, for at most `timeout`. If there is no sign of a
/// manager to begin with, it gives up at once.
pub async fn outlast_absence<T>(
    timeout: Duration,
    mut attempt: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let began = Instant::now();
    let mut failures = 0;
    loop {
        let error = match attempt().await {
            Err(error) if is_absence(&error) && began.elapsed() < timeout => error,
            outcome => return outcome,
        };
        if failures == 0 {
            if let Some(ConnectError::NotRunning(_)) = error.downcast_ref() {
                return Err(error);
            }
            output::note("The manager does not answer. Trying again...");
        }
        failures += 1;
        tokio::time::sleep(Duration::from_millis(50) * failures.min(40)).await;
    }
}

/// Whether a call failed for want of a manager, as opposed to being refused by one.
pub fn is_absence(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<tonic::Status>() {
        Some(status) => {
            status.source().is_some()
                || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        }
        None => matches!(
            error.downcast_ref(),
            Some(
                ConnectError::NotRunning(_)
                    | ConnectError::HandingOver
                    | ConnectError::Unreachable { .. }
            )
        ),
    }
}
