//! A worker's output, kept within its limit.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::fstatvfs;

/// Output leaves this much of the disk to the store, so that its job can still be cancelled.
const RESERVE_BYTES: u64 = 16 << 20;
/// On a network file system each check of the free space is a call to the server.
const BYTES_BETWEEN_CHECKS: usize = 64 << 10;

pub struct Log {
    path: PathBuf,
    limit: u64,
    file: Option<File>,
    size: u64,
    /// What may be written before the next check of the free space.
    allowance: usize,
}

impl Log {
    /// A limit of 0 is none.
    pub fn new(path: &Path, limit: u64) -> Self {
        Self {
            path: path.into(),
            limit: if limit == 0 { u64::MAX } else { limit },
            file: None,
            size: 0,
            allowance: 0,
        }
    }

    /// Reads to the end. What cannot be written is dropped: a full disk must not stall training.
    pub fn copy_from(mut self, mut output: impl Read) {
        let mut buffer = vec![0; 64 << 10];
        let mut warned = false;
        loop {
            let written = match output.read(&mut buffer) {
                Ok(0) => return,
                Ok(count) => self.append(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
                Err(_) => return,
            };
            if let (Err(error), false) = (written, warned) {
                writeln!(io::stderr(), "output is lost: {}: {error}", self.path.display()).ok();
                warned = true;
            }
        }
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut file = self.file.take().map_or_else(|| self.open(), Ok)?;
            let room = usize::try_from(self.limit.saturating_sub(self.size)).unwrap_or(usize::MAX);
            let (now, later) = bytes.split_at(self.portion(bytes, room));
            if self.allowance < now.len() {
                let disk = fstatvfs(&file).ok().filter(|disk| disk.blocks() > 0);
                let free = disk.map(|it| it.blocks_available().saturating_mul(it.fragment_size()));
                if free.is_some_and(|free| free < RESERVE_BYTES) {
                    return Err(io::ErrorKind::StorageFull.into());
                }
                self.allowance = BYTES_BETWEEN_CHECKS;
            }
            self.allowance = self.allowance.saturating_sub(now.len());
            file.write_all(now)?;
            self.size += now.len() as u64;
            if later.is_empty() {
                self.file = Some(file);
            } else {
                fs::rename(&self.path, self.path.with_added_extension("old"))?;
            }
            bytes = later;
        }
        Ok(())
    }

    /// How much of `bytes` goes into this file: whole lines, unless one line fills a file.
    fn portion(&self, bytes: &[u8], room: usize) -> usize {
        if bytes.len() <= room {
            return bytes.len();
        }
        match bytes[..room].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => newline + 1,
            None if self.size > self.limit / 2 => 0,
            None => room,
        }
    }

    fn open(&mut self) -> io::Result<File> {
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let file = File::options().append(true).create(true).mode(0o600).open(&self.path)?;
        self.size = file.metadata()?.len();
        Ok(file)
    }
}
