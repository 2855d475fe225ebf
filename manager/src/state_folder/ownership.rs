//! Making sure that one manager alone owns a state folder.
//!
//! File locks cannot be relied on across nodes, so each manager also creates a numbered claim,
//! which is atomic on NFS and Lustre, and keeps rewriting it. Another may make the next claim once
//! this one has stood still. The old owner writes and then looks for a successor; the new one
//! claims and then looks for a write. So at least one of them sees the other.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{FileError, at};

const RELEASED: &str = "released";

#[derive(Debug, thiserror::Error)]
pub enum OwnershipError {
    #[error(
        "another manager{} owns {}; stop it with `ebbtide down`, or choose another folder with --dir",
        host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default(),
        folder.display()
    )]
    Taken { folder: PathBuf, host: Option<String> },
    #[error(transparent)]
    File(#[from] FileError),
}

pub struct Ownership {
    folder: PathBuf,
    host: String,
    epoch: u64,
    /// How long a claim must stand still before it may be taken over.
    timeout: Duration,
    /// The last owner did not give it up, and may only be frozen.
    pub was_seized: bool,
    /// The number of the last write, and when it was known to have been in time.
    beat: Mutex<(u64, Instant)>,
    _lock: Option<File>,
}

impl Ownership {
    pub const TIMEOUT: Duration = Duration::from_secs(15);

    /// Blocks for `timeout` if the last owner was on another host and did not say goodbye.
    pub fn claim(folder: &Path, host: &str, timeout: Duration) -> Result<Self, OwnershipError> {
        let claims = folder.join("owner");
        fs::create_dir_all(&claims).map_err(at(&claims))?;
        let path = claims.join("lock");
        let lock = File::create(&path).map_err(at(&path))?;
        match lock.try_lock() {
            Ok(()) => Self::claim_with(folder, host, timeout, Some(lock)),
            Err(TryLockError::WouldBlock) if last_host(folder).is_none_or(|last| last == host) => {
                Err(taken(folder))
            }
            // NFSv3 keeps the lock of a host that has died, so the claim decides.
            Err(TryLockError::WouldBlock) => {
                let claimed = Self::claim_with(folder, host, timeout, None)?;
                let lock = fs::remove_file(&path).and_then(|()| File::create(&path));
                let lock = lock.map_err(at(&path))?;
                Ok(Self { _lock: lock.try_lock().is_ok().then_some(lock), ..claimed })
            }
            Err(TryLockError::Error(_)) => Self::claim_with(folder, host, timeout, None),
        }
    }

    fn claim_with(
        folder: &Path,
        host: &str,
        timeout: Duration,
        lock: Option<File>,
    ) -> Result<Self, OwnershipError> {
        let last = last_epoch(folder)?;
        let read = || fs::read_to_string(claim_file(folder, last)).unwrap_or_default();
        let seen = read();
        // Locks do work within one host.
        let is_dead = lock.is_some() && seen.split_whitespace().next() == Some(host);
        let was_seized = last > 0 && !is_dead && !seen.contains(RELEASED);
        if was_seized {
            tracing::info!("waiting up to {timeout:?} to see whether the last manager still runs");
            let started = Instant::now();
            while started.elapsed() < timeout {
                std::thread::sleep(timeout / 30);
                if read() != seen {
                    return Err(taken(folder));
                }
            }
        }
        let path = claim_file(folder, last + 1);
        let mut file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(taken(folder));
            }
            created => created.map_err(at(&path))?,
        };
        write_line(&mut file, host, "0").map_err(at(&path))?;
        if read() != seen || last_epoch(folder)? != last + 1 {
            fs::remove_file(&path).map_err(at(&path))?;
            return Err(taken(folder));
        }
        fs::remove_file(claim_file(folder, last.saturating_sub(1))).ok();
        let (folder, host, beat) = (folder.into(), host.into(), Mutex::new((0, Instant::now())));
        Ok(Self { folder, host, epoch: last + 1, timeout, was_seized, beat, _lock: lock })
    }

    /// Rises with each owner.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Call it several times within the timeout, and before each commit. It seldom does any I/O.
    pub fn confirm(&self) -> Result<(), OwnershipError> {
        let mut beat = self.beat.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        if started - beat.1 < self.timeout / 8 {
            return Ok(());
        }
        let written = self.write(&(beat.0 + 1).to_string());
        if last_epoch(&self.folder)? > self.epoch {
            return Err(taken(&self.folder));
        }
        written?;
        *beat = (beat.0 + 1, started);
        Ok(())
    }

    /// Lets the next manager start at once.
    pub fn release(&self) -> Result<(), FileError> {
        self.write(RELEASED)
    }

    /// Overwrites in place, which works on a full disk too.
    fn write(&self, word: &str) -> Result<(), FileError> {
        let path = claim_file(&self.folder, self.epoch);
        let file = OpenOptions::new().write(true).open(&path);
        file.and_then(|mut file| write_line(&mut file, &self.host, word)).map_err(at(&path))
    }
}

fn write_line(file: &mut File, host: &str, word: &str) -> io::Result<()> {
    file.write_all(format!("{host} {word:<20}\n").as_bytes())?;
    file.sync_data()
}

fn claim_file(folder: &Path, epoch: u64) -> PathBuf {
    folder.join(format!("owner/{epoch}"))
}

fn last_epoch(folder: &Path) -> Result<u64, FileError> {
    let claims = folder.join("owner");
    let entries = fs::read_dir(&claims).map_err(at(&claims))?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).max().unwrap_or(0))
}

fn last_host(folder: &Path) -> Option<String> {
    let claim = fs::read_to_string(claim_file(folder, last_epoch(folder).ok()?)).ok()?;
    claim.split_whitespace().next().map(String::from)
}

fn taken(folder: &Path) -> OwnershipError {
    OwnershipError::Taken { folder: folder.into(), host: last_host(folder) }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    /// As on a file system whose locks do not reach across nodes.
    fn claim_unlocked(dir: &Path, host: &str, wait: Duration) -> Result<Ownership, OwnershipError> {
        fs::create_dir_all(dir.join("owner")).unwrap();
        Ownership::claim_with(dir, host, wait, None)
    }

    #[test]
    fn on_one_host_a_second_manager_is_refused_and_a_dead_one_is_replaced_at_once() {
        let dir = tempfile::tempdir().unwrap();
        let first = Ownership::claim(dir.path(), "n1", LONG).unwrap();
        let refusal = Ownership::claim(dir.path(), "n1", LONG).err().unwrap();
        assert!(refusal.to_string().contains("another manager on n1"));
        drop(first);
        assert_eq!(Ownership::claim(dir.path(), "n1", LONG).unwrap().epoch(), 2);
    }

    #[test]
    fn without_locks_a_living_owner_keeps_the_folder() {
        let dir = tempfile::tempdir().unwrap();
        let owner = claim_unlocked(dir.path(), "n1", Duration::ZERO).unwrap();
        thread::scope(|scope| {
            let rival = scope.spawn(|| claim_unlocked(dir.path(), "n2", Duration::from_secs(30)));
            while !rival.is_finished() {
                owner.confirm().unwrap();
            }
            assert!(matches!(rival.join().unwrap(), Err(OwnershipError::Taken { .. })));
        });
    }

    #[test]
    fn an_owner_that_stood_still_learns_that_it_was_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let frozen = claim_unlocked(dir.path(), "n1", Duration::ZERO).unwrap();
        let successor = claim_unlocked(dir.path(), "n2", Duration::ZERO).unwrap();
        assert!(matches!(frozen.confirm(), Err(OwnershipError::Taken { .. })));
        successor.confirm().unwrap();
    }

    #[test]
    fn a_lock_that_a_dead_host_has_left_stops_nobody() {
        let dir = tempfile::tempdir().unwrap();
        let _still_locked = Ownership::claim(dir.path(), "n1", LONG).unwrap();
        assert!(Ownership::claim(dir.path(), "n2", Duration::ZERO).unwrap().was_seized);
        assert!(!Ownership::claim(dir.path(), "n2", LONG).unwrap().was_seized);
    }

    #[test]
    fn a_released_folder_is_taken_over_without_waiting() {
        let dir = tempfile::tempdir().unwrap();
        claim_unlocked(dir.path(), "n1", LONG).unwrap().release().unwrap();
        assert_eq!(claim_unlocked(dir.path(), "n2", LONG).unwrap().epoch(), 2);
    }
}
