//! Changes to the store, made together or not at all.

use std::sync::Arc;

use ebbtide_scheduler::cluster::{Job, SizeChange};
use ebbtide_scheduler::energy::{Account, UsageRow};
use ebbtide_scheduler::profile::Profile;
use ebbtide_scheduler::{Instant, Span};
use serde::Serialize;
use serde_json::to_string as json;
use sqlx::{SqliteConnection, query};

use super::{Document, IDLE, Store, StoreError, sql_id};
use crate::model::{IssuedToken, Program};

pub enum Write {
    NewJob(Box<Job>, Arc<Program>),
    Job(Box<Job>),
    Retire(Box<Job>),
    SizeChange(SizeChange),
    Usage(UsageRow),
    /// Adds up the quarter-hours of each UTC day that has ended by then.
    ThinUsage {
        before: Instant,
    },
    Profile {
        name: String,
        profile: Profile,
    },
    IssueToken(IssuedToken),
    RevokeToken {
        name: String,
    },
    Document(Document, serde_json::Result<String>),
}

impl Write {
    pub fn document(document: Document, content: &impl Serialize) -> Self {
        Self::Document(document, json(content))
    }
}

impl Store {
    pub async fn commit(&self, writes: Vec<Write>) -> Result<(), StoreError> {
        let mut transaction = self.pool.begin().await?;
        for write in writes {
            apply(write, &mut transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

async fn apply(write: Write, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let statement = match write {
        Write::NewJob(job, program) => query(
            "INSERT INTO jobs (id, idempotency_key, submitted_at, program, environment, record)
             VALUES (?, ?, ?, ?, ?, ?)",
        )
        .bind(sql_id(job.id))
        .bind(program.idempotency_key.clone())
        .bind(job.submitted.millis())
        .bind(json(&program)?)
        .bind(json(&program.environment)?)
        .bind(json(&job)?),
        Write::Job(job) => query("UPDATE jobs SET record = ?, ended_at = ? WHERE id = ?")
            .bind(json(&job)?)
            .bind(ended_at(&job))
            .bind(sql_id(job.id)),
        Write::Retire(job) => query(
            "UPDATE jobs SET record = ?, ended_at = ?, retired = 1, environment = NULL WHERE id = ?",
        )
        .bind(json(&job)?)
        .bind(ended_at(&job))
        .bind(sql_id(job.id)),
        Write::SizeChange(change) => return change_size(change, db).await,
        Write::Usage(row) => return add_usage(row, db).await,
        Write::ThinUsage { before } => return thin_usage(before, db).await,
        Write::Profile { name, profile } => {
            query("REPLACE INTO profiles VALUES (?, ?)").bind(name).bind(json(&profile)?)
        }
        Write::IssueToken(token) => query("INSERT INTO tokens VALUES (?, ?, ?, ?)")
            .bind(token.name)
            .bind(json(&token.role)?)
            .bind(token.digest)
            .bind(token.issued_at.millis()),
        Write::RevokeToken { name } => query("DELETE FROM tokens WHERE name = ?").bind(name),
        Write::Document(document, content) => {
            query("REPLACE INTO documents VALUES (?, ?)").bind(document.name()).bind(content?)
        }
    };
    statement.execute(db).await?;
    Ok(())
}

fn ended_at(job: &Job) -> Option<i64> {
    job.ended.as_ref().map(|(at, _)| at.millis())
}

async fn change_size(change: SizeChange, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let (job, at) = (sql_id(change.job), change.at.millis());
    let close = query("UPDATE stretches SET end_at = ? WHERE job = ? AND end_at IS NULL");
    close.bind(at).bind(job).execute(&mut *db).await?;
    if let Some(working) = change.working {
        let open = query("INSERT INTO stretches VALUES (?, ?, NULL, ?, ?, ?)").bind(job).bind(at);
        let open = open.bind(working.gpu_type.as_str()).bind(working.size);
        open.bind(change.gpus.as_f64()).execute(db).await?;
    }
    Ok(())
}

macro_rules! add_to_usage {
    ($rows:literal) => {
        query(concat!(
            "INSERT INTO usage ",
            $rows,
            " ON CONFLICT DO UPDATE SET
                measured_kwh = measured_kwh + excluded.measured_kwh,
                estimated_kwh = estimated_kwh + excluded.estimated_kwh,
                gpu_seconds = gpu_seconds + excluded.gpu_seconds,
                cost = cost + excluded.cost,
                co2_kg = co2_kg + excluded.co2_kg,
                kwh_without_price = kwh_without_price + excluded.kwh_without_price,
                kwh_without_carbon = kwh_without_carbon + excluded.kwh_without_carbon"
        ))
    };
}

async fn add_usage(row: UsageRow, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let UsageRow { period, account, usage } = row;
    add_to_usage!("VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")
        .bind(period.millis())
        .bind(if let Account::Job(job) = account { sql_id(job) } else { IDLE })
        .bind(usage.measured_kwh)
        .bind(usage.estimated_kwh)
        .bind(usage.gpu_seconds)
        .bind(usage.cost)
        .bind(usage.co2_kg)
        .bind(usage.kwh_without_price)
        .bind(usage.kwh_without_carbon)
        .execute(db)
        .await?;
    Ok(())
}

async fn thin_usage(before: Instant, db: &mut SqliteConnection) -> Result<(), StoreError> {
    let day = Span::from_hours(24);
    let merge = add_to_usage!(
        "SELECT period - period % ?2, job, sum(measured_kwh), sum(estimated_kwh), sum(gpu_seconds),
                sum(cost), sum(co2_kg), sum(kwh_without_price), sum(kwh_without_carbon)
         FROM usage WHERE period < ?1 AND period % ?2 != 0 GROUP BY 1, 2"
    );
    for statement in [merge, query("DELETE FROM usage WHERE period < ?1 AND period % ?2 != 0")] {
        statement.bind(before.floor(day).millis()).bind(day.millis()).execute(&mut *db).await?;
    }
    Ok(())
}
