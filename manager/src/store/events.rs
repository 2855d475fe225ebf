//! The lasting record of events. Of a lease it keeps what the message says.

use ebbtide_scheduler::{Instant, JobId};
use sqlx::{FromRow, SqliteConnection, query, query_as};

use super::{Store, StoreError, sql_id, state_name, state_named};
use crate::model::{Event, Subject};

/// Where the next page of events begins.
#[derive(Clone, Copy)]
pub struct Cursor {
    at: i64,
    id: i64,
}

impl From<Instant> for Cursor {
    fn from(from: Instant) -> Self {
        Self { at: from.millis(), id: 0 }
    }
}

#[derive(FromRow)]
struct EventRow {
    id: i64,
    at: i64,
    sequence: u64,
    kind: String,
    message: String,
    job: Option<u64>,
    job_name: Option<String>,
    job_state: Option<String>,
}

impl Store {
    /// The next few, oldest first. Empty once there are no more.
    pub async fn events(&self, cursor: &mut Cursor) -> Result<Vec<Event>, StoreError> {
        let page =
            query_as("SELECT * FROM events WHERE (at, id) > (?, ?) ORDER BY at, id LIMIT 1000");
        let rows: Vec<EventRow> = self.fetch(page.bind(cursor.at).bind(cursor.id)).await?;
        *cursor = rows.last().map_or(*cursor, |&EventRow { at, id, .. }| Cursor { at, id });
        let event = |row: EventRow| {
            let state = row.job_state.as_deref().and_then(state_named);
            let subject = match (row.job, row.job_name, state) {
                (Some(id), Some(name), Some(state)) => Subject::Job { id: JobId(id), name, state },
                _ => Subject::Instance,
            };
            let (at, kind) =
                (Instant::from_millis(row.at), serde_json::from_value(row.kind.into())?);
            Ok(Event { sequence: row.sequence, at, kind, message: row.message, subject })
        };
        rows.into_iter().map(event).collect()
    }
}

pub(super) async fn add_event(event: Event, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let (job, name, state) = match event.subject {
        Subject::Job { id, name, state } => (Some(sql_id(id)), Some(name), state_name(state)),
        _ => (None, None, None),
    };
    query("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")
        .bind(event.at.millis())
        .bind(event.sequence.cast_signed())
        .bind(event.kind.name())
        .bind(event.message)
        .bind(job)
        .bind(name)
        .bind(state)
        .execute(db)
        .await?;
    Ok(())
}
