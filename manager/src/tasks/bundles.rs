//! Removing the copies of code that no job needs any longer.

use std::time::Duration;

use crate::engine::{Context, Handle, off_the_loop};
use crate::state_folder::StateFolder;

const INTERVAL: Duration = Duration::from_hours(1);

pub async fn sweep(context: Context, handle: Handle) {
    while let Ok(in_use) = handle.ask(|state| state.jobs.bundles()).await {
        let folder = context.folder.path().join(StateFolder::BUNDLES);
        off_the_loop(move || ebbtide_command::remove_unused(&folder, &in_use)).await.ok();
        tokio::time::sleep(INTERVAL).await;
    }
}
