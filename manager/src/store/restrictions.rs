//! Every restriction that has been in force.

use std::ops::Range;

use ebbtide_scheduler::Instant;
use ebbtide_scheduler::energy::Restriction;
use sqlx::{FromRow, SqliteConnection, query, query_as};

use super::{Store, StoreError};
use crate::records::{from_json, to_json};

#[derive(Clone)]
pub struct RestrictionEntry {
    pub id: u64,
    pub restriction: Restriction,
    /// Its name in the watched folder.
    pub file: Option<String>,
}

#[derive(FromRow)]
struct RestrictionRow {
    id: u64,
    restriction: String,
    file: Option<String>,
    added_at: Option<i64>,
    removed_at: Option<i64>,
}

impl RestrictionRow {
    fn entry(self) -> Result<RestrictionEntry, StoreError> {
        Ok(RestrictionEntry {
            id: self.id,
            restriction: from_json(&self.restriction)?,
            file: self.file,
        })
    }
}

impl Store {
    pub async fn current_restrictions(&self) -> Result<Vec<RestrictionEntry>, StoreError> {
        let rows = query_as("SELECT * FROM restrictions WHERE removed_at IS NULL ORDER BY id");
        self.fetch(rows).await?.into_iter().map(RestrictionRow::entry).collect()
    }

    /// Each that was known within `from..until`, with the part of that time in which it was.
    pub async fn restrictions(
        &self,
        from: Instant,
        until: Instant,
    ) -> Result<Vec<(RestrictionEntry, Range<Instant>)>, StoreError> {
        let page = |last: Option<&RestrictionRow>| {
            query_as(
                "SELECT * FROM restrictions
                 WHERE id > ? AND coalesce(removed_at > ?, 1) AND coalesce(added_at < ?, 1)
                 ORDER BY id LIMIT 1000",
            )
            .bind(last.map_or(0, |last| last.id.cast_signed()))
            .bind(from.millis())
            .bind(until.millis())
        };
        let known = |row: RestrictionRow| {
            let start = row.added_at.map_or(from, Instant::from_millis).max(from);
            let end = row.removed_at.map_or(until, Instant::from_millis).min(until);
            Ok((row.entry()?, start..end))
        };
        self.fetch_pages(page).await?.into_iter().map(known).collect()
    }

    pub async fn last_restriction_id(&self) -> Result<u64, StoreError> {
        let row = query_as("SELECT seq FROM sqlite_sequence WHERE name = 'restrictions'");
        Ok(self.fetch(row).await?.pop().map_or(0, |(id,)| id))
    }
}

pub(super) async fn add_restriction(
    entry: RestrictionEntry,
    at: Instant,
    db: &mut SqliteConnection,
) -> Result<(), StoreError> {
    query("INSERT INTO restrictions (id, restriction, file, added_at) VALUES (?, ?, ?, ?)")
        .bind(entry.id as i64)
        .bind(to_json(&entry.restriction)?)
        .bind(entry.file)
        .bind(at.millis())
        .execute(db)
        .await?;
    Ok(())
}
