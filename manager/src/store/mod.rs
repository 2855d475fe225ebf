//! The SQLite store. `migrations/` has its tables.

mod read;
mod summaries;
mod write;

use std::path::{Path, PathBuf};
use std::time::Duration;

use sqlx::SqlitePool;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqliteLockingMode, SqlitePoolOptions,
    SqliteSynchronous,
};

pub use read::{Segment, StoredJob};
pub use summaries::Spending;
pub use write::Write;

/// The `job` of usage that belongs to none.
const IDLE: i64 = 0;
const SQLITE_CORRUPT: i32 = 11;
const SQLITE_NOTADB: i32 = 26;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Sql(#[from] sqlx::Error),
    #[error("the store holds a record that cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("{} was written by a newer Ebbtide; use that release, or another folder", .0.display())]
    Newer(PathBuf),
    #[error(
        "{} {fault}. Restore it, and any state.db-wal beside it, from a backup; or move the whole \
         folder away to begin again",
        path.display()
    )]
    Unusable { path: PathBuf, fault: String },
    #[error("the store cannot be brought up to date: {0}")]
    Migration(MigrateError),
}

impl StoreError {
    /// Names the file and the remedy if trying again cannot help.
    pub fn in_file(self, path: &Path) -> Self {
        let is_damaged = match &self {
            Self::Sql(error)
            | Self::Migration(
                MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _),
            ) => {
                let code = error.as_database_error().and_then(|it| it.code()?.parse::<i32>().ok());
                code.is_some_and(|code| [SQLITE_CORRUPT, SQLITE_NOTADB].contains(&(code & 0xff)))
            }
            other => matches!(other, Self::Record(_)),
        };
        if is_damaged {
            return Self::Unusable { path: path.into(), fault: format!("is damaged ({self})") };
        }
        self
    }
}

/// State that is read and written whole.
#[derive(Clone, Copy, Debug)]
pub enum Document {
    Nodes,
    Signals,
    SignalFiles,
    Restrictions,
    Replay,
    QueueWaits,
    Leases,
    Drained,
}

impl Document {
    fn name(self) -> &'static str {
        match self {
            Self::Nodes => "nodes",
            Self::Signals => "signals",
            Self::SignalFiles => "signal_files",
            Self::Restrictions => "restrictions",
            Self::Replay => "replay",
            Self::QueueWaits => "queue_waits",
            Self::Leases => "leases",
            Self::Drained => "drained",
        }
    }
}

#[derive(Clone)]
pub struct Store {
    pool: SqlitePool,
}

impl Store {
    pub async fn open(path: &Path) -> Result<Self, StoreError> {
        // Under an exclusive lock the log's index stays in this process's memory. Ordinarily it is
        // a shared mapping, which is what does not work on a network file system.
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .locking_mode(SqliteLockingMode::Exclusive)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("secure_delete", "ON");
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false)
            .acquire_timeout(Duration::from_secs(600))
            .connect_with(options)
            .await?;
        let store = Self { pool };
        let Err(error) = sqlx::migrate!("../migrations").run(&store.pool).await else {
            return Ok(store);
        };
        store.close().await;
        Err(match error {
            MigrateError::VersionMissing(_) => StoreError::Newer(path.into()),
            other => StoreError::Migration(other),
        })
    }

    /// What has been deleted stays in the write-ahead log until that is emptied.
    pub async fn scrub(&self) -> Result<(), StoreError> {
        sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.pool).await?;
        Ok(())
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }
}

/// SQLite's integers are signed. An id beyond them matches no row.
fn sql_id(id: ebbtide_scheduler::JobId) -> i64 {
    i64::try_from(id.0).unwrap_or(-1)
}

#[cfg(test)]
mod tests {
    use ebbtide_scheduler::energy::{Account, PERIOD, Usage, UsageRow};
    use ebbtide_scheduler::{Instant, JobId, Span};

    use super::*;

    #[tokio::test]
    async fn state_from_a_newer_release_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state.db");
        let store = Store::open(&path).await.unwrap();
        let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, \
                      execution_time) VALUES (9999, 'future', 1, x'00', 0)";
        sqlx::query(future).execute(&store.pool).await.unwrap();
        store.close().await;
        assert!(matches!(Store::open(&path).await, Err(StoreError::Newer(_))));
    }

    #[tokio::test]
    async fn thinning_old_usage_keeps_its_sums() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&dir.path().join("state.db")).await.unwrap();
        let row = |quarter: u32| UsageRow {
            period: Instant::EPOCH + PERIOD * f64::from(quarter),
            account: Account::Job(JobId(3)),
            usage: Usage { measured_kwh: 0.5, cost: 0.25, ..Usage::default() },
        };
        let two_days = || (0..192).map(row).map(Write::Usage);
        store.commit(two_days().chain(two_days()).collect()).await.unwrap();
        let before = Instant::EPOCH + Span::from_hours(30);
        for _ in 0..2 {
            store.commit(vec![Write::ThinUsage { before }]).await.unwrap();
        }
        let rows = store.usage(Instant::DAWN, Instant::NEVER).await.unwrap();
        assert_eq!(rows.len(), 1 + 96);
        assert_eq!(rows.iter().map(|row| row.usage.measured_kwh).sum::<f64>(), 192.0);
        assert_eq!(rows.iter().map(|row| row.usage.cost).sum::<f64>(), 96.0);
    }
}
