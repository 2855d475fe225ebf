//! Questions about the members of an array.

use ebbtide_scheduler::cluster::JobState;
use ebbtide_scheduler::{Instant, JobId};
use sqlx::query_as;

use super::{Store, StoreError, sql_id, state_named};

/// The members that are in one state.
pub struct Tally {
    pub state: JobState,
    pub count: u32,
    pub first: JobId,
    pub last_end: Option<Instant>,
}

impl Store {
    /// Empty if there is no such array.
    pub async fn tallies(&self, array: JobId) -> Result<Vec<Tally>, StoreError> {
        let rows = query_as(
            "SELECT member_state, count(*), min(id), max(ended_at) FROM jobs WHERE array_id = ?
             GROUP BY member_state",
        );
        let rows: Vec<(String, u32, u64, Option<i64>)> =
            self.fetch(rows.bind(sql_id(array))).await?;
        let tallies = rows.into_iter().filter_map(|(state, count, first, last_end)| {
            let (first, last_end) = (JobId(first), last_end.map(Instant::from_millis));
            Some(Tally { state: state_named(&state)?, count, first, last_end })
        });
        Ok(tallies.collect())
    }

    /// When the first of its `members` began to work.
    pub async fn first_start(
        &self,
        array: JobId,
        members: u32,
    ) -> Result<Option<Instant>, StoreError> {
        let start =
            query_as("SELECT min(start_at) FROM segments WHERE job > ?1 AND job <= ?1 + ?2");
        let start: Vec<(Option<i64>,)> =
            self.fetch(start.bind(sql_id(array)).bind(members)).await?;
        Ok(start.first().and_then(|start| start.0).map(Instant::from_millis))
    }
}
