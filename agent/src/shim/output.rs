//! Copying a worker's output to its log, and to the file that its submitter named.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ebbtide_proto::v1::Launch;

use super::LaunchError;
use super::log::Log;

const BUFFER_BYTES: usize = 64 << 10;
/// After this many tries a lock is taken to belong to a stalled worker, which must not stall others.
const LOCK_TRIES: u32 = 100;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

pub struct Output {
    log: Log,
    shared: Option<SharedFile>,
}

impl Output {
    pub(super) fn open(launch: &Launch, directory: &Path) -> Result<Self, LaunchError> {
        let path = Some(&launch.output_file).filter(|it| !it.is_empty());
        let shared = path.map(|path| directory.join(path)).map(|path| {
            SharedFile::open(&path).map_err(|cause| LaunchError::OutputFile { path, cause })
        });
        let log = Log::new(Path::new(&launch.log_file), launch.log_limit_bytes);
        Ok(Self { log, shared: shared.transpose()? })
    }

    /// Reads to the end. What cannot be written is dropped: a full disk must not stall training.
    pub fn copy_from(mut self, mut pipe: impl Read) {
        let mut buffer = vec![0; BUFFER_BYTES];
        let (mut log_failed, mut file_failed) = (false, false);
        loop {
            let bytes = match pipe.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => &buffer[..read.unwrap_or(0)],
            };
            if let (Err(error), false) = (self.log.append(bytes), log_failed) {
                writeln!(io::stderr(), "a worker's output is lost: {error}").ok();
                log_failed = true;
            }
            if let Some(file) = &mut self.shared
                && let (Err(error), false) = (file.append(bytes), file_failed)
            {
                let note = format!("\nebbtide: {} lacks output: {error}\n", file.path.display());
                self.log.append(note.as_bytes()).ok();
                file_failed = true;
            }
            if bytes.is_empty() {
                return self.log.close();
            }
        }
    }
}

/// All of a job's workers append to it, each in whole lines.
struct SharedFile {
    path: PathBuf,
    file: File,
    unwritten: Vec<u8>,
}

impl SharedFile {
    fn open(path: &Path) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let file = File::options().append(true).create(true).open(path)?;
        Ok(Self { path: path.into(), file, unwritten: Vec::new() })
    }

    /// No bytes mean the end of the output.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.unwritten.extend(bytes);
        // Progress bars end their lines with a carriage return.
        let count = match self.unwritten.iter().rposition(|byte| b"\n\r".contains(byte)) {
            Some(last) => last + 1,
            None if bytes.is_empty() || self.unwritten.len() >= BUFFER_BYTES => {
                self.unwritten.len()
            }
            None => 0,
        };
        if count == 0 {
            return Ok(());
        }
        // NFS does not append atomically: without a lock, two nodes overwrite each other's lines.
        for _ in 0..LOCK_TRIES {
            match self.file.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_RETRY_DELAY),
                _ => break,
            }
        }
        let written = self.file.write_all(self.unwritten.drain(..count).as_slice());
        self.file.unlock().ok();
        written
    }
}
