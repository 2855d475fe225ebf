//! Questions that are asked again and again, and so must not read a whole table.

use ebbtide_scheduler::energy::PERIOD;
use ebbtide_scheduler::{Instant, JobId, Span};
use serde::Serialize;
use serde_json::from_str;
use sqlx::query_as;

use super::{Store, StoreError, StoredJob, sql_id};

/// The sum of some rows of usage.
#[derive(Serialize)]
pub struct Spending {
    kwh: f64,
    estimated_kwh: f64,
    priced_kwh: f64,
    cost: f64,
}

type SpendingRow = (f64, f64, f64, f64);

macro_rules! select_spending {
    () => {
        "SELECT total(measured_kwh), total(estimated_kwh), total(kwh_without_price), total(cost) "
    };
}

impl From<SpendingRow> for Spending {
    fn from((measured_kwh, estimated_kwh, unpriced_kwh, cost): SpendingRow) -> Self {
        let kwh = measured_kwh + estimated_kwh;
        Self { kwh, estimated_kwh, priced_kwh: kwh - unpriced_kwh, cost }
    }
}

impl Store {
    pub async fn newest_retired_jobs(&self, most: u32) -> Result<Vec<StoredJob>, StoreError> {
        let rows =
            query_as("SELECT record, program FROM jobs WHERE retired ORDER BY id DESC LIMIT ?");
        let stored = |(record, program): (String, String)| {
            Ok(StoredJob { job: from_str(&record)?, program: from_str(&program)? })
        };
        rows.bind(most).fetch_all(&self.pool).await?.into_iter().map(stored).collect()
    }

    /// Of all devices, idle ones too.
    pub async fn spending_since(&self, from: Instant) -> Result<Spending, StoreError> {
        let sums = query_as(concat!(select_spending!(), "FROM usage WHERE period >= ?"));
        let row: SpendingRow = sums.bind(from.floor(PERIOD).millis()).fetch_one(&self.pool).await?;
        Ok(row.into())
    }

    pub async fn spending_of(
        &self,
        job: JobId,
        submitted: Instant,
        ended: Instant,
    ) -> Result<Spending, StoreError> {
        // The key begins with the period, so hopping from one to the next skips other jobs' rows.
        let sums = query_as(concat!(
            "WITH RECURSIVE periods(start) AS (
                 SELECT min(period) FROM usage WHERE period >= ?1
                 UNION ALL
                 SELECT (SELECT min(period) FROM usage WHERE period > start)
                 FROM periods WHERE start <= ?2
             ) ",
            select_spending!(),
            "FROM periods CROSS JOIN usage ON period = start AND job = ?3"
        ));
        // Old usage is kept by the day.
        let from = submitted.floor(Span::from_hours(24));
        let sums = sums.bind(from.millis()).bind(ended.millis()).bind(sql_id(job));
        let row: SpendingRow = sums.fetch_one(&self.pool).await?;
        Ok(row.into())
    }
}
