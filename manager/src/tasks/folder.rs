//! Watches the folder of signals and restrictions by polling, since network file systems send no
//! events.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ebbtide_scheduler::Instant;
use ebbtide_signals::MAX_BYTES;

/// How many polls a file must sit still for if it ends in mid-line, as a stalled copy does.
const POLLS_IF_UNFINISHED: u32 = 3;

/// What editors, browsers and copy tools call a file that is not the real thing.
const TEMPORARY_PREFIXES: [&str; 3] = [".", "~", "#"];
const TEMPORARY_SUFFIXES: [&str; 12] = [
    "~",
    ".bak",
    ".crdownload",
    ".download",
    ".filepart",
    ".part",
    ".partial",
    ".swp",
    ".temp",
    ".tmp",
    "desktop.ini",
    "thumbs.db",
];

pub struct Folder {
    path: PathBuf,
    files: BTreeMap<OsString, Watched>,
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Files that are new or changed and have stopped changing, oldest first.
    pub settled: Vec<File>,
    pub vanished: Vec<String>,
    /// Of the folder. Unlike its device's number, it is the same on each node that mounts it.
    pub inode: u64,
}

#[derive(Debug)]
pub struct File {
    pub name: String,
    pub modified: Instant,
    pub bytes: Result<Vec<u8>, FileError>,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it is larger than the limit of {} MiB; split it by year or zone", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

struct Watched {
    stamp: Stamp,
    quiet_polls: u32,
    reported: Reported,
}

#[derive(Clone, Copy, PartialEq)]
enum Reported {
    Nothing,
    /// Tried again at each poll, since the fault may be the file server's.
    Unreadable,
    Contents,
}

/// Differs whenever the contents may: `cp -p` keeps the modification time, but not the change time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stamp {
    modified: (i64, i64),
    changed: (i64, i64),
    inode: u64,
    length: u64,
    is_private: bool,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            inode: metadata.ino(),
            length: metadata.len(),
            is_private: metadata.mode() & 0o044 == 0,
        }
    }
}

impl Folder {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), files: BTreeMap::new() }
    }

    /// Whether each file that the last poll found has been reported.
    pub fn is_settled(&self) -> bool {
        self.files.values().all(|watched| watched.reported != Reported::Nothing)
    }

    /// Whether the last poll found that file, and it has yet to be reported.
    pub fn awaits(&self, name: &str) -> bool {
        self.files.get(OsStr::new(name)).is_some_and(|it| it.reported == Reported::Nothing)
    }

    /// The files that only their owner could read at the last poll.
    pub fn private(&self) -> impl Iterator<Item = impl Display> {
        self.files.iter().filter(|(_, it)| it.stamp.is_private).map(|(name, _)| name.display())
    }

    /// A file has settled once two polls in a row find it the same, so the first poll finds none.
    ///
    /// Fails if the folder cannot be listed. Nothing counts as vanished then.
    pub fn poll(&mut self) -> io::Result<Changes> {
        let listing = list(&self.path)?;
        let mut changes = Changes { inode: fs::metadata(&self.path)?.ino(), ..Changes::default() };
        let mut before = mem::take(&mut self.files);
        let mut bytes_read = 0;
        for (stamp, name) in listing {
            let mut watched = match before.remove(&name) {
                Some(same) if same.stamp == stamp => {
                    Watched { quiet_polls: same.quiet_polls.saturating_add(1), ..same }
                }
                _ => Watched { stamp, quiet_polls: 0, reported: Reported::Nothing },
            };
            // The rest of a very full folder waits for the next poll, which bounds memory.
            if bytes_read <= MAX_BYTES
                && let Some(bytes) = watched.take(&self.path.join(&name))
            {
                bytes_read += bytes.as_ref().map_or(0, Vec::len);
                let (seconds, nanos) = stamp.modified;
                let millis = seconds.saturating_mul(1000).saturating_add(nanos / 1_000_000);
                let modified = Instant::from_millis(millis);
                changes.settled.push(File { name: name.display().to_string(), modified, bytes });
            }
            self.files.insert(name, watched);
        }
        changes.vanished = before.into_keys().map(|name| name.display().to_string()).collect();
        Ok(changes)
    }
}

impl Watched {
    /// The contents, if they have settled and were not reported before.
    fn take(&mut self, path: &Path) -> Option<Result<Vec<u8>, FileError>> {
        if self.quiet_polls == 0 || self.reported == Reported::Contents {
            return None;
        }
        let bytes = match read(path, self.stamp) {
            Ok(bytes) => Ok(bytes?),
            Err(error) => Err(error),
        };
        let reported = match &bytes {
            Ok(bytes) if !looks_finished(bytes) && self.quiet_polls < POLLS_IF_UNFINISHED => {
                return None;
            }
            Err(FileError::Unreadable(_)) => Reported::Unreadable,
            _ => Reported::Contents,
        };
        (mem::replace(&mut self.reported, reported) != reported).then_some(bytes)
    }
}

/// The regular files, also behind links, oldest first.
fn list(folder: &Path) -> io::Result<Vec<(Stamp, OsString)>> {
    let mut listing = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !is_temporary(&entry.file_name())
            && let Ok(metadata) = fs::metadata(entry.path())
            && metadata.is_file()
        {
            listing.push((metadata.into(), entry.file_name()));
        }
    }
    listing.sort();
    Ok(listing)
}

fn is_temporary(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    TEMPORARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || TEMPORARY_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// `None` if the file no longer has `stamp` after reading.
fn read(path: &Path, stamp: Stamp) -> Result<Option<Vec<u8>>, FileError> {
    if stamp.length > MAX_BYTES as u64 {
        return Err(FileError::TooLarge);
    }
    let file = fs::File::open(path)?;
    let mut bytes = Vec::new();
    (&file).take(stamp.length).read_to_end(&mut bytes)?;
    Ok((Stamp::from(file.metadata()?) == stamp).then_some(bytes))
}

fn looks_finished(bytes: &[u8]) -> bool {
    bytes.last().is_some_and(|last| b"\n\r\0}]>".contains(last))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::{Duration, SystemTime};

    use tempfile::TempDir;

    use super::*;

    fn folder(files: &[(&str, &str)]) -> (TempDir, Folder) {
        let dir = TempDir::new().unwrap();
        for (name, contents) in files {
            fs::write(dir.path().join(name), contents).unwrap();
        }
        let mut folder = Folder::new(dir.path());
        assert!(settled(&mut folder).is_empty());
        (dir, folder)
    }

    fn settled(folder: &mut Folder) -> Vec<String> {
        let describe = |file: File| match file.bytes {
            Ok(bytes) => format!("{}: {}", file.name, String::from_utf8(bytes).unwrap().trim()),
            Err(error) => format!("{}: {error}", file.name),
        };
        folder.poll().unwrap().settled.into_iter().map(describe).collect()
    }

    #[test]
    fn a_file_is_reported_once_it_stops_growing_and_then_not_again() {
        let (dir, mut folder) = folder(&[("a.csv", "1\n")]);
        fs::write(dir.path().join("a.csv"), "1,2\n").unwrap();
        assert!(settled(&mut folder).is_empty());
        assert_eq!(settled(&mut folder), ["a.csv: 1,2"]);
        assert!(settled(&mut folder).is_empty());
    }

    #[test]
    fn a_file_that_ends_in_mid_line_is_given_longer() {
        let (_dir, mut folder) = folder(&[("a.csv", "1,2")]);
        for _ in 1..POLLS_IF_UNFINISHED {
            assert!(settled(&mut folder).is_empty());
        }
        assert_eq!(settled(&mut folder), ["a.csv: 1,2"]);
    }

    #[test]
    fn a_replaced_file_is_reported_again_and_a_deleted_one_by_name() {
        let (dir, mut folder) = folder(&[("a.csv", "1\n"), (".next", "2\n")]);
        assert_eq!(settled(&mut folder), ["a.csv: 1"]);
        fs::rename(dir.path().join(".next"), dir.path().join("a.csv")).unwrap();
        assert!(settled(&mut folder).is_empty());
        assert_eq!(settled(&mut folder), ["a.csv: 2"]);
        fs::remove_file(dir.path().join("a.csv")).unwrap();
        assert_eq!(folder.poll().unwrap().vanished, ["a.csv"]);
        assert!(folder.poll().unwrap().vanished.is_empty());
    }

    #[test]
    fn older_files_come_first() {
        let (dir, mut folder) = folder(&[]);
        for (name, seconds) in [("a.csv", 2000), ("b.csv", 1000)] {
            let path = dir.path().join(name);
            fs::write(&path, "1\n").unwrap();
            let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            fs::File::open(path).unwrap().set_modified(modified).unwrap();
        }
        folder.poll().unwrap();
        let times: Vec<_> = folder.poll().unwrap().settled.iter().map(|f| f.modified).collect();
        assert_eq!(times, [1000, 2000].map(Instant::from_secs));
    }

    #[test]
    fn temporary_files_and_things_that_are_not_files_are_ignored() {
        let names = [".a.csv.swp", "a.csv~", "~$a.xlsx", "#a.csv#", "a.csv.PART", "a.tmp"];
        let (dir, mut folder) = folder(&names.map(|name| (name, "1\n")));
        fs::create_dir(dir.path().join("archive")).unwrap();
        nix::unistd::mkfifo(&dir.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        for _ in 0..=POLLS_IF_UNFINISHED {
            assert!(settled(&mut folder).is_empty());
        }
    }

    #[test]
    fn a_file_is_private_while_only_its_owner_can_read_it() {
        let (dir, mut folder) = folder(&[("a.csv", "1\n"), ("a.csv~", "1\n")]);
        for (mode, expected) in [(0o600, &["a.csv"][..]), (0o640, &[]), (0o604, &[])] {
            for name in ["a.csv", "a.csv~"] {
                fs::set_permissions(dir.path().join(name), fs::Permissions::from_mode(mode))
                    .unwrap();
            }
            folder.poll().unwrap();
            assert_eq!(folder.private().map(|it| it.to_string()).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_file_over_the_limit_is_refused() {
        let (dir, mut folder) = folder(&[]);
        fs::File::create(dir.path().join("huge")).unwrap().set_len(MAX_BYTES as u64 + 1).unwrap();
        folder.poll().unwrap();
        assert!(settled(&mut folder)[0].starts_with("huge: it is larger than the limit"));
    }

    #[test]
    fn an_outage_of_the_folder_loses_no_file() {
        let (dir, mut folder) = folder(&[("a.csv", "1\n")]);
        assert_eq!(settled(&mut folder).len(), 1);
        let away = TempDir::new().unwrap();
        fs::rename(dir.path(), away.path()).unwrap();
        assert!(folder.poll().is_err());
        fs::rename(away.path(), dir.path()).unwrap();
        let changes = folder.poll().unwrap();
        assert!(changes.settled.is_empty() && changes.vanished.is_empty());
    }
}
