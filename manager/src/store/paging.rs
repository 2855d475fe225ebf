//! Reads share one connection with commits, so each takes it only briefly.

use sqlx::query::QueryAs;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{FromRow, Sqlite};

use super::{Store, StoreError};

pub type Query<'q, R> = QueryAs<'q, Sqlite, R, SqliteArguments>;

pub trait Row: for<'r> FromRow<'r, SqliteRow> + Send + Unpin {}

impl<R: for<'r> FromRow<'r, SqliteRow> + Send + Unpin> Row for R {}

impl Store {
    /// For a query whose rows are few, however long the history.
    pub(super) async fn fetch<R: Row>(&self, query: Query<'_, R>) -> Result<Vec<R>, StoreError> {
        let _turn = self.reading.lock().await;
        let rows = query.fetch_all(&self.pool).await;
        rows.map_err(|error| StoreError::from(error).in_folder(&self.folder))
    }

    /// `page` makes a query with a `LIMIT`, for the rows after the given one.
    pub(super) async fn fetch_pages<R: Row>(
        &self,
        page: impl Fn(Option<&R>) -> Query<'static, R>,
    ) -> Result<Vec<R>, StoreError> {
        let mut rows = Vec::new();
        loop {
            let query = page(rows.last());
            let next = self.fetch(query).await?;
            if next.is_empty() {
                return Ok(rows);
            }
            rows.extend(next);
        }
    }
}
