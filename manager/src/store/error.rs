//! What can go wrong with the store, and the remedy for damage.

use std::path::PathBuf;

use sqlx::migrate::MigrateError;

use super::backups;
use crate::state_folder::{FileError, StateFolder};

const SQLITE_CORRUPT: i32 = 11;
const SQLITE_NOTADB: i32 = 26;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Sql(sqlx::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the store holds a record that cannot be read: {0}")]
    Record(String),
    #[error("{0}")]
    Inconsistent(String),
    #[error("{} was written by a newer Ebbtide; use that release, or another folder", .0.display())]
    Newer(PathBuf),
    #[error("{} {fault}. {remedy}", path.display())]
    Unusable { path: PathBuf, fault: String, remedy: String },
    #[error("the store cannot be brought up to date: {0}")]
    Migration(MigrateError),
    #[error("a manager changed the store while it was read; try again")]
    Changed,
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::ColumnDecode { source, .. } => Self::Record(source.to_string()),
            other => Self::Sql(other),
        }
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Record(error.to_string())
    }
}

impl StoreError {
    pub(super) fn lost(folder: &StateFolder) -> Self {
        Self::unusable(folder, "is missing or empty".into())
    }

    fn unusable(folder: &StateFolder, fault: String) -> Self {
        let remedy = match backups(folder).first() {
            Some(backup) => format!(
                "With no manager running, `ebbtide restore` brings back the backup of {}",
                backup.made_at
            ),
            None => "The folder has no backup: give a copy of your own to `ebbtide restore`, or \
                     move the whole folder away to begin again"
                .into(),
        };
        Self::Unusable { path: folder.database(), fault, remedy }
    }

    /// Whether trying again cannot help.
    pub(super) fn is_damage(&self) -> bool {
        match self {
            Self::Sql(error)
            | Self::Migration(
                MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _),
            ) => {
                let code = error.as_database_error().and_then(|it| it.code()?.parse::<i32>().ok());
                code.is_some_and(|code| [SQLITE_CORRUPT, SQLITE_NOTADB].contains(&(code & 0xff)))
                    || error.to_string().contains("malformed JSON")
            }
            other => {
                matches!(other, Self::Record(_) | Self::Inconsistent(_) | Self::Unusable { .. })
            }
        }
    }

    /// For damage, names the file and the remedy.
    pub fn in_folder(self, folder: &StateFolder) -> Self {
        match self {
            Self::Unusable { .. } => self,
            _ if self.is_damage() => Self::unusable(folder, format!("is damaged ({self})")),
            _ => self,
        }
    }
}
