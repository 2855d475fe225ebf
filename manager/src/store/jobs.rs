//! Questions about jobs, and the sizes that they have had.

use ebbtide_scheduler::cluster::Job;
use ebbtide_scheduler::planning::Arrival;
use ebbtide_scheduler::{Instant, JobId};
use serde_json::from_str;
use sqlx::{FromRow, query_as};

use super::{Store, StoreError, sql_id};
use crate::model::Program;
use crate::records::from_json;

const JOBS_A_PAGE: u32 = 200;

pub struct StoredJob {
    pub job: Job,
    /// Without its environment.
    pub program: Program,
    pub environment_file: Option<String>,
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

#[derive(FromRow)]
struct JobRow {
    id: i64,
    submitted_at: i64,
    record: String,
    program: String,
    environment_file: Option<String>,
}

#[derive(FromRow)]
struct SegmentRow {
    rowid: i64,
    job: u64,
    start_at: i64,
    end_at: Option<i64>,
    gpu_type: String,
    size: u32,
    gpus: f64,
}

macro_rules! jobs_where {
    ($rest:literal) => {
        query_as::<_, JobRow>(concat!(
            "SELECT id, submitted_at, record, program, environment_file FROM jobs WHERE ",
            $rest
        ))
    };
}

impl Store {
    pub async fn live_jobs(&self) -> Result<Vec<StoredJob>, StoreError> {
        stored_jobs(self.fetch(jobs_where!("NOT retired ORDER BY id")).await?)
    }

    /// Each retired job that lived at some time in `from..until`, as `convert` makes it.
    pub async fn past_jobs<T>(
        &self,
        from: Instant,
        until: Instant,
        convert: impl Fn(StoredJob) -> T,
    ) -> Result<Vec<T>, StoreError> {
        let longest = query_as("SELECT max(ended_at - submitted_at) FROM jobs WHERE retired");
        let longest = self.fetch::<(Option<i64>,)>(longest).await?.pop().and_then(|it| it.0);
        let mut after = (from.millis().saturating_sub(longest.unwrap_or(0)), 0);
        let mut jobs = Vec::new();
        loop {
            let page = jobs_where!(
                "retired AND (submitted_at, id) > (?, ?) AND submitted_at < ? AND ended_at >= ?
                 ORDER BY submitted_at, id LIMIT ?"
            );
            let page = page.bind(after.0).bind(after.1).bind(until.millis()).bind(from.millis());
            let rows = self.fetch(page.bind(JOBS_A_PAGE)).await?;
            let Some(last) = rows.last() else { return Ok(jobs) };
            after = (last.submitted_at, last.id);
            jobs.extend(stored_jobs(rows)?.into_iter().map(&convert));
        }
    }

    /// The `most` retired jobs with the highest ids, as `convert` makes them. With `folded`, an
    /// array's first member stands for all.
    pub async fn newest_past_jobs<T>(
        &self,
        name: Option<&str>,
        folded: bool,
        most: usize,
        convert: impl Fn(StoredJob) -> T,
    ) -> Result<Vec<T>, StoreError> {
        let (mut jobs, mut before) = (Vec::new(), i64::MAX);
        loop {
            let page = match name {
                None => jobs_where!(
                    "retired AND id < ? AND (NOT ? OR array_id IS NULL OR id = array_id + 1)
                     ORDER BY id DESC LIMIT ?"
                ),
                Some(name) => jobs_where!(
                    "retired AND program ->> 'name' = ? AND id < ?
                         AND (NOT ? OR array_id IS NULL OR id = array_id + 1)
                     ORDER BY id DESC LIMIT ?"
                )
                .bind(name),
            };
            let limit = (most - jobs.len()).min(JOBS_A_PAGE as usize) as u32;
            let rows = self.fetch(page.bind(before).bind(folded).bind(limit)).await?;
            let Some(last) = rows.last() else { return Ok(jobs) };
            before = last.id;
            jobs.extend(stored_jobs(rows)?.into_iter().map(&convert));
        }
    }

    /// All the members of an array, in order, as `convert` makes them.
    pub async fn members<T>(
        &self,
        array: JobId,
        convert: impl Fn(StoredJob) -> T,
    ) -> Result<Vec<T>, StoreError> {
        let (mut members, mut after) = (Vec::new(), sql_id(array));
        loop {
            // The `+` has SQLite go by the ids, which follow the array's.
            let page = jobs_where!("id > ?1 AND id <= ?1 + ?2 AND +array_id = ?3 ORDER BY id");
            let rows = self.fetch(page.bind(after).bind(JOBS_A_PAGE).bind(sql_id(array))).await?;
            let Some(last) = rows.last() else { return Ok(members) };
            after = last.id;
            members.extend(stored_jobs(rows)?.into_iter().map(&convert));
        }
    }

    pub async fn job(&self, id: JobId) -> Result<Option<StoredJob>, StoreError> {
        Ok(stored_jobs(self.fetch(jobs_where!("id = ?").bind(sql_id(id))).await?)?.pop())
    }

    /// In no order. For a few at a time.
    pub async fn jobs(&self, ids: &[JobId]) -> Result<Vec<StoredJob>, StoreError> {
        let jobs = jobs_where!("id IN (SELECT value FROM json_each(?))");
        stored_jobs(self.fetch(jobs.bind(serde_json::to_string(ids)?)).await?)
    }

    pub async fn job_with_key(&self, key: &str) -> Result<Option<JobId>, StoreError> {
        let id =
            query_as("SELECT coalesce(array_id, id) FROM jobs WHERE idempotency_key = ?").bind(key);
        Ok(self.fetch(id).await?.pop().map(|(id,)| JobId(id)))
    }

    /// The highest in the store. The state folder may know of higher ones.
    pub async fn last_job_id(&self) -> Result<JobId, StoreError> {
        let id = self.fetch(query_as("SELECT id FROM jobs ORDER BY id DESC LIMIT 1")).await?.pop();
        Ok(JobId(id.map_or(0, |(id,)| id)))
    }

    /// Oldest first.
    pub async fn recent_arrivals(&self) -> Result<Vec<Arrival>, StoreError> {
        let rows = query_as("SELECT record -> 'arrival' FROM jobs ORDER BY id DESC LIMIT 2000");
        let rows: Vec<(String,)> = self.fetch(rows).await?;
        let arrivals = rows.iter().rev().filter_map(|(row,)| from_json(row).transpose());
        Ok(arrivals.collect::<Result<_, _>>()?)
    }

    /// Those of `jobs` that overlap `from..until`. Each job's are in order.
    pub async fn segments(
        &self,
        jobs: &[u64],
        from: Instant,
        until: Instant,
    ) -> Result<Vec<Segment>, StoreError> {
        let mut rows = Vec::new();
        for jobs in jobs.chunks(JOBS_A_PAGE as usize) {
            let jobs = serde_json::to_string(jobs)?;
            let page = |last: Option<&SegmentRow>| {
                // The `+` keeps SQLite from scanning the table by its rowid.
                query_as(
                    "SELECT rowid, job, start_at, end_at, gpu_type, size, gpus FROM segments
                     WHERE job IN (SELECT value FROM json_each(?)) AND +rowid > ?
                         AND coalesce(end_at > ?, TRUE) AND start_at < ?
                     ORDER BY +rowid LIMIT 2000",
                )
                .bind(jobs.clone())
                .bind(last.map_or(0, |last| last.rowid))
                .bind(from.millis())
                .bind(until.millis())
            };
            rows.extend(self.fetch_pages(page).await?);
        }
        let segment = |SegmentRow { job, start_at, end_at, gpu_type, size, gpus, .. }| {
            let (start, end) = (Instant::from_millis(start_at), end_at.map(Instant::from_millis));
            Segment { job: JobId(job), start, end, gpu_type, size, gpus }
        };
        Ok(rows.into_iter().map(segment).collect())
    }
}

fn stored_jobs(rows: Vec<JobRow>) -> Result<Vec<StoredJob>, StoreError> {
    let stored = |JobRow { record, program, environment_file, .. }| {
        Ok(StoredJob { job: from_json(&record)?, program: from_str(&program)?, environment_file })
    };
    rows.into_iter().map(stored).collect()
}
