//! Backing the store up.

use std::sync::Arc;

use ebbtide_scheduler::{Instant, Span};
use tokio::sync::Notify;

use crate::engine::{Context, Handle};
use crate::model::clock;
use crate::store::{self, Store};

const INTERVAL: Span = Span::from_hours(1);
/// A manager that has just started has better uses for the disk.
const AFTER_START: Span = Span::from_mins(1);

pub async fn keep_up(store: Store, context: Context, handle: Handle, wanted: Arc<Notify>) {
    let newest = store::backups(&context.folder).first().map(|backup| backup.made_at);
    let mut due =
        newest.map_or(Instant::DAWN, |at| (at + INTERVAL).max(context.started_at + AFTER_START));
    loop {
        tokio::select! {
            () = clock::sleep_until(due) => {}
            () = wanted.notified() => {}
        }
        let trouble =
            store.back_up().await.err().map(|error| format!("no backup was made: {error}"));
        trouble.iter().for_each(|trouble| tracing::warn!("{trouble}"));
        handle.apply(|state| state.core.set_trouble("backup", trouble)).await.ok();
        due = clock::now() + INTERVAL;
    }
}
