//! Every restriction that has been in force.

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
}

impl Store {
    pub async fn current_restrictions(&self) -> Result<Vec<RestrictionEntry>, StoreError> {
        let rows = query_as(
            "SELECT id, restriction, file FROM restrictions WHERE removed_at IS NULL ORDER BY id",
        );
        let entry = |RestrictionRow { id, restriction, file }| {
            Ok(RestrictionEntry { id, restriction: from_json(&restriction)?, file })
        };
        self.fetch(rows).await?.into_iter().map(entry).collect()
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
