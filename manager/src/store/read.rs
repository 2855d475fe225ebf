//! Questions to the store.

use ebbtide_scheduler::cluster::Job;
use ebbtide_scheduler::energy::{Account, Usage, UsageRow};
use ebbtide_scheduler::planning::Arrival;
use ebbtide_scheduler::profile::Profile;
use ebbtide_scheduler::{Instant, JobId};
use serde::de::DeserializeOwned;
use serde_json::from_str;
use sqlx::{query_as, query_scalar};

use super::{Document, IDLE, Store, StoreError, sql_id};
use crate::model::{Digest, IssuedToken, Program};

pub struct StoredJob {
    pub job: Job,
    pub program: Program,
}

/// A time in which a job kept one size.
pub struct Segment {
    pub job: JobId,
    pub start: Instant,
    /// `None` while it lasts.
    pub end: Option<Instant>,
    pub gpu_type: String,
    pub size: u32,
    pub gpus: f64,
}

type JobRow = (String, String, Option<String>);
type UsageColumns = (i64, i64, f64, f64, f64, f64, f64, f64, f64);
type StretchRow = (i64, i64, Option<i64>, String, u32, f64);

macro_rules! jobs_where {
    ($condition:literal) => {
        query_as::<_, JobRow>(concat!(
            "SELECT record, program, environment FROM jobs WHERE ",
            $condition,
            " ORDER BY id"
        ))
    };
}

impl Store {
    pub async fn live_jobs(&self) -> Result<Vec<StoredJob>, StoreError> {
        stored_jobs(jobs_where!("NOT retired").fetch_all(&self.pool).await?)
    }

    /// The retired jobs that lived at some time in `from..until`.
    pub async fn past_jobs(
        &self,
        from: Instant,
        until: Instant,
    ) -> Result<Vec<StoredJob>, StoreError> {
        let rows = jobs_where!("retired AND ended_at >= ? AND submitted_at < ?");
        stored_jobs(rows.bind(from.millis()).bind(until.millis()).fetch_all(&self.pool).await?)
    }

    pub async fn job(&self, id: JobId) -> Result<Option<StoredJob>, StoreError> {
        Ok(stored_jobs(jobs_where!("id = ?").bind(sql_id(id)).fetch_all(&self.pool).await?)?.pop())
    }

    pub async fn job_with_key(&self, key: &str) -> Result<Option<JobId>, StoreError> {
        let id = query_scalar("SELECT id FROM jobs WHERE idempotency_key = ?").bind(key);
        Ok(id.fetch_optional(&self.pool).await?.map(JobId))
    }

    pub async fn last_job_id(&self) -> Result<JobId, StoreError> {
        Ok(JobId(
            query_scalar("SELECT coalesce(max(id), 0) FROM jobs").fetch_one(&self.pool).await?,
        ))
    }

    /// Oldest first.
    pub async fn recent_arrivals(&self) -> Result<Vec<Arrival>, StoreError> {
        let arrivals = "SELECT record -> 'arrival' FROM jobs ORDER BY id DESC LIMIT 2000";
        let rows: Vec<String> = query_scalar(arrivals).fetch_all(&self.pool).await?;
        Ok(rows
            .iter()
            .rev()
            .filter_map(|row| from_str(row).transpose())
            .collect::<Result<_, _>>()?)
    }

    /// Those that end after `from`.
    pub async fn segments_of(&self, job: JobId, from: Instant) -> Result<Vec<Segment>, StoreError> {
        let rows = query_as(
            "SELECT * FROM stretches WHERE job = ? AND (end_at IS NULL OR end_at > ?) ORDER BY rowid",
        );
        let rows = rows.bind(sql_id(job)).bind(from.millis());
        Ok(rows.fetch_all(&self.pool).await?.into_iter().map(segment).collect())
    }

    pub async fn segments(
        &self,
        from: Instant,
        until: Instant,
    ) -> Result<Vec<Segment>, StoreError> {
        let rows = query_as(
            "SELECT * FROM stretches WHERE (end_at IS NULL OR end_at > ?) AND start_at < ?
             ORDER BY rowid",
        );
        let rows = rows.bind(from.millis()).bind(until.millis()).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(segment).collect())
    }

    /// The rows whose period starts in `from..until`.
    pub async fn usage(&self, from: Instant, until: Instant) -> Result<Vec<UsageRow>, StoreError> {
        let rows = query_as("SELECT * FROM usage WHERE period >= ? AND period < ? ORDER BY 1, 2");
        let rows: Vec<UsageColumns> =
            rows.bind(from.millis()).bind(until.millis()).fetch_all(&self.pool).await?;
        let usage = rows.into_iter().map(|row| UsageRow {
            period: Instant::from_millis(row.0),
            account: if row.1 == IDLE { Account::Idle } else { Account::Job(JobId(row.1 as u64)) },
            usage: Usage {
                measured_kwh: row.2,
                estimated_kwh: row.3,
                gpu_seconds: row.4,
                cost: row.5,
                co2_kg: row.6,
                kwh_without_price: row.7,
                kwh_without_carbon: row.8,
            },
        });
        Ok(usage.collect())
    }

    pub async fn profile(&self, name: &str) -> Result<Option<Profile>, StoreError> {
        let row = query_scalar("SELECT profile FROM profiles WHERE name = ?").bind(name);
        let row: Option<String> = row.fetch_optional(&self.pool).await?;
        Ok(row.map(|profile| from_str(&profile)).transpose()?)
    }

    pub async fn tokens(&self) -> Result<Vec<IssuedToken>, StoreError> {
        let rows: Vec<(String, String, Digest, i64)> =
            query_as("SELECT * FROM tokens ORDER BY name").fetch_all(&self.pool).await?;
        let token = |(name, role, digest, at): (String, String, Digest, i64)| {
            let issued_at = Instant::from_millis(at);
            Ok(IssuedToken { name, role: from_str(&role)?, digest, issued_at })
        };
        rows.into_iter().map(token).collect()
    }

    pub async fn document<T: DeserializeOwned + Default>(
        &self,
        document: Document,
    ) -> Result<T, StoreError> {
        let row =
            query_scalar("SELECT content FROM documents WHERE name = ?").bind(document.name());
        let row: Option<String> = row.fetch_optional(&self.pool).await?;
        Ok(row.map(|content| from_str(&content)).transpose()?.unwrap_or_default())
    }
}

fn stored_jobs(rows: Vec<JobRow>) -> Result<Vec<StoredJob>, StoreError> {
    let stored = |(record, program, environment): JobRow| {
        let environment = environment.map(|text| from_str(&text)).transpose()?.unwrap_or_default();
        let program = Program { environment, ..from_str(&program)? };
        Ok(StoredJob { job: from_str(&record)?, program })
    };
    rows.into_iter().map(stored).collect()
}

fn segment((job, start, end, gpu_type, size, gpus): StretchRow) -> Segment {
    let (start, end) = (Instant::from_millis(start), end.map(Instant::from_millis));
    Segment { job: JobId(job as u64), start, end, gpu_type, size, gpus }
}
