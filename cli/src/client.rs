//! Calling the manager.

use std::time::Duration;

use anyhow::Context;
use ebbtide_proto::v1::control_client::ControlClient;
use ebbtide_proto::{ConnectError, Connection, LARGEST_MESSAGE_BYTES, StateDir, Token};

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
        .max_decoding_message_size(LARGEST_MESSAGE_BYTES)
        .max_encoding_message_size(LARGEST_MESSAGE_BYTES))
}
