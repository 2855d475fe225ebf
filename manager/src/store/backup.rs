//! Copies of the store in `backups/`.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use ebbtide_scheduler::cluster::Node;
use ebbtide_scheduler::{Instant, Span};
use itertools::Itertools;
use jiff::Timestamp;
use sqlx::{query, query_as};

use super::snapshot::read_only;
use super::{Document, Store, StoreError};
use crate::model::{Lease, clock};
use crate::state_folder::{FileError, StateFolder, at, sync_folder};

const NAME: &str = "state-%Y%m%dT%H%M%S%.3f%z.db";
/// The newest few are kept, and the first of each of the last few days that have one.
const NEWEST_KEPT: usize = 2;
const DAYS_KEPT: usize = 2;
/// Synced in such pieces, a large copy keeps no commit waiting for the disk.
const PIECE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Backup {
    pub path: PathBuf,
    pub made_at: Instant,
}

/// Newest first.
pub fn backups(folder: &StateFolder) -> Vec<Backup> {
    let entries = fs::read_dir(folder.backups()).into_iter().flatten().flatten();
    let backups = entries.filter_map(|entry| {
        let made_at = Timestamp::strptime(NAME, entry.file_name().to_str()?).ok()?.into();
        Some(Backup { path: entry.path(), made_at })
    });
    backups.sorted_by_key(|backup| Reverse(backup.made_at)).collect()
}

impl Store {
    /// Commits go on meanwhile, and wait in the write-ahead log. A copy that shows damage is not
    /// kept, and displaces no older one.
    pub async fn back_up(&self) -> Result<(), StoreError> {
        let source = self.file.clone().lock_owned().await;
        let (folder, made_at) = (self.folder.backups(), clock::now());
        let unfinished = folder.join("unfinished");
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let size = source.metadata().map_err(at(&folder))?.len();
        if let Some(why) = self.folder.lack_of_space(size) {
            return Err(at(&unfinished)(io::Error::other(why)).into());
        }
        let copy = async {
            let freeze = query("PRAGMA wal_autocheckpoint = 0; PRAGMA wal_checkpoint(TRUNCATE)");
            freeze.execute(&self.pool).await?;
            let target = unfinished.clone();
            let copy = tokio::task::spawn_blocking(move || copy(&source, &target).map(|()| source));
            Ok::<_, StoreError>(copy.await.map_err(io::Error::from).map_err(at(&unfinished))??)
        };
        let copied = copy.await;
        query("PRAGMA wal_autocheckpoint = 1000").execute(&self.pool).await?;
        let keep = async {
            let _only_backup = copied?;
            let copy = Self::connect(&self.folder, read_only(&unfinished)).await?;
            let checked = copy.check().await;
            copy.close().await;
            checked?;
            let path = folder.join(stamp(made_at, NAME));
            fs::rename(&unfinished, &path).map_err(at(&path))?;
            Ok::<_, StoreError>(sync_folder(&folder)?)
        };
        if let Err(error) = keep.await {
            fs::remove_file(&unfinished).ok();
            return Err(error.in_folder(&self.folder));
        }
        Ok(outdated(&backups(&self.folder))
            .try_for_each(|it| fs::remove_file(it).map_err(at(it)))?)
    }

    /// Reads all of the store's pages, and each record that a manager needs to start.
    pub async fn check(&self) -> Result<(), StoreError> {
        let verdict = query_as(
            "SELECT quick_check FROM pragma_quick_check WHERE quick_check != 'ok'
             UNION ALL SELECT 'the ' || name || ' are no JSON' FROM documents WHERE NOT json_valid(content)",
        );
        if let Some((fault,)) = self.fetch::<(String,)>(verdict).await?.pop() {
            return Err(StoreError::Inconsistent(fault.replace('\n', " ")));
        }
        self.record::<Vec<Node>>(Document::Nodes).await?;
        self.document::<Vec<Lease>>(Document::Leases).await?;
        self.live_jobs().await?;
        self.recent_arrivals().await?;
        self.signal_files().await?;
        self.signal_values().await?;
        self.current_restrictions().await?;
        self.tokens().await.map(drop)
    }
}

fn outdated(backups: &[Backup]) -> impl Iterator<Item = &Path> {
    let day = |backup: &Backup| backup.made_at.floor(Span::from_hours(24));
    let firsts = backups.chunk_by(|a, b| day(a) == day(b)).filter_map(<[_]>::last);
    let kept = firsts.take(DAYS_KEPT).map(|it| it.made_at).collect_vec();
    let older = backups.iter().skip(NEWEST_KEPT);
    older.filter(move |it| !kept.contains(&it.made_at)).map(|it| it.path.as_path())
}

pub(super) fn stamp(at: Instant, format: &str) -> String {
    at.timestamp().strftime(format).to_string()
}

pub(super) fn copy(mut source: &File, path: &Path) -> Result<(), FileError> {
    let mut copy = || {
        let mut target = File::create(path)?;
        source.rewind()?;
        while io::copy(&mut source.take(PIECE_BYTES), &mut target)? > 0 {
            target.sync_data()?;
        }
        Ok(())
    };
    copy().map_err(at(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hourly_backups_leave_the_newest_two_and_the_first_of_today_and_of_yesterday() {
        let mut kept: Vec<Backup> = Vec::new();
        for hour in 0..60 {
            let made_at = Instant::EPOCH + Span::from_hours(hour);
            kept.insert(0, Backup { path: hour.to_string().into(), made_at });
            let gone = outdated(&kept).map(Path::to_owned).collect_vec();
            kept.retain(|backup| !gone.contains(&backup.path));
        }
        assert_eq!(kept.iter().map(|it| it.path.display()).join(" "), "59 58 48 24");
    }
}
