//! What has happened lately, for the log, `ebbtide events` and the hook.

use std::collections::VecDeque;

use ebbtide_scheduler::cluster::JobState;
use ebbtide_scheduler::{Instant, JobId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Lease;

/// A reader that falls further behind misses the oldest.
const KEPT: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    JobSubmitted,
    JobResized,
    JobEnded,
    PromiseAtRisk,
    PromiseRestored,
    SignalStale,
    SignalRestored,
    FileRead,
    FileRefused,
    FileWithdrawn,
    ValuesHeldBack,
    ValuesConfirmed,
    RestrictionAdded,
    RestrictionLifted,
    NodeAttached,
    NodeSilent,
    LeaseChanged,
    LeaseFailed,
    ConfigReloaded,
}

impl EventKind {
    /// As the config and the API spell it.
    pub fn name(self) -> String {
        serde_json::to_string(&self).unwrap_or_default().replace('"', "")
    }

    /// Whether it tells of a change that a failed commit takes back.
    pub fn needs_commit(self) -> bool {
        use EventKind::*;
        matches!(
            self,
            JobSubmitted
                | JobResized
                | JobEnded
                | FileRead
                | FileRefused
                | FileWithdrawn
                | ValuesHeldBack
                | ValuesConfirmed
                | RestrictionAdded
                | RestrictionLifted
        )
    }

    fn is_trouble(self) -> bool {
        matches!(
            self,
            Self::PromiseAtRisk
                | Self::SignalStale
                | Self::FileRefused
                | Self::ValuesHeldBack
                | Self::NodeSilent
                | Self::LeaseFailed
        )
    }
}

#[derive(Clone)]
pub struct Event {
    /// Rises by one with each event, from 1 at the manager's start.
    pub sequence: u64,
    pub at: Instant,
    pub kind: EventKind,
    pub message: String,
    pub subject: Subject,
}

/// What an event is about, as it was then.
#[derive(Clone)]
pub enum Subject {
    Instance,
    Job { id: JobId, name: String, state: JobState },
    Lease(Box<Lease>),
}

#[derive(Clone, Default)]
pub struct Journal(watch::Sender<VecDeque<Event>>);

impl Journal {
    pub fn next_sequence(&self) -> u64 {
        self.0.borrow().back().map_or(0, |last| last.sequence) + 1
    }

    /// Gives the event its sequence.
    pub fn record(&self, event: Event) {
        let job = if let Subject::Job { id, .. } = event.subject { Some(id.0) } else { None };
        if event.kind.is_trouble() {
            tracing::warn!(event = event.kind.name(), job, "{}", event.message);
        } else {
            tracing::info!(event = event.kind.name(), job, "{}", event.message);
        }
        let sequence = self.next_sequence();
        self.0.send_modify(|events| {
            events.drain(..events.len().saturating_sub(KEPT - 1));
            events.push_back(Event { sequence, ..event });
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
