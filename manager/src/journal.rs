//! What has happened lately, for the log, `ebbtide events` and the hook.

use std::collections::VecDeque;

use ebbtide_proto::v1::Event;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A reader that falls further behind misses the oldest.
const KEPT: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    JobSubmitted,
    JobResized,
    JobEnded,
    PromiseAtRisk,
    PromiseRestored,
    SignalStale,
    SignalRestored,
    FileRead,
    FileRefused,
    RestrictionAdded,
    RestrictionLifted,
    NodeAttached,
    NodeSilent,
    LeaseChanged,
    LeaseFailed,
    ConfigReloaded,
}

impl Kind {
    /// As the config and the API spell it.
    pub fn name(self) -> String {
        serde_json::to_string(&self).unwrap_or_default().replace('"', "")
    }

    fn is_trouble(self) -> bool {
        matches!(
            self,
            Self::PromiseAtRisk
                | Self::SignalStale
                | Self::FileRefused
                | Self::NodeSilent
                | Self::LeaseFailed
        )
    }
}

#[derive(Clone, Default)]
pub struct Journal(watch::Sender<VecDeque<Event>>);

impl Journal {
    /// Gives the event its kind and its sequence.
    pub fn record(&self, kind: Kind, event: Event) {
        let (name, job) = (kind.name(), event.job);
        if kind.is_trouble() {
            tracing::warn!(event = name, job, "{}", event.message);
        } else {
            tracing::info!(event = name, job, "{}", event.message);
        }
        self.0.send_modify(|events| {
            let sequence = events.back().map_or(0, |last| last.sequence) + 1;
            events.drain(..events.len().saturating_sub(KEPT - 1));
            events.push_back(Event { sequence, kind: name, ..event });
        });
    }

    /// It begins with the oldest event that is kept.
    pub fn reader(&self) -> Reader {
        Reader { events: self.0.subscribe(), seen: 0 }
    }
}

pub struct Reader {
    events: watch::Receiver<VecDeque<Event>>,
    seen: u64,
}

impl Reader {
    pub fn unread(&mut self) -> Vec<Event> {
        let events = self.events.borrow_and_update();
        let unread = events.range(events.partition_point(|event| event.sequence <= self.seen)..);
        self.seen = events.back().map_or(0, |last| last.sequence);
        unread.cloned().collect()
    }

    /// Returns false once the journal is gone.
    pub async fn wait(&mut self) -> bool {
        self.events.changed().await.is_ok()
    }
}
