//! A worker's output in the state folder, kept within its limit. `Launch.log_file` gives the layout.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::fstatvfs;

/// Output leaves this much of the disk to the store, so that its job can still be cancelled.
const RESERVE_BYTES: u64 = 16 << 20;
/// On a network file system each check of the free space is a call to the server.
const BYTES_BETWEEN_CHECKS: usize = 64 << 10;
/// Of the parts after the first. With only one, a new part would leave almost nothing of the end.
const LATER_PARTS: usize = 2;

pub struct Log {
    path: PathBuf,
    limit: u64,
    /// How many bytes it has been given, the dropped ones included.
    position: u64,
    /// `None` between two parts, and after a failure.
    part: Option<Part>,
    later_parts: VecDeque<PathBuf>,
    /// What may be written before the next check of the free space.
    allowance: usize,
}

struct Part {
    file: File,
    path: PathBuf,
    size: u64,
    limit: u64,
}

impl Log {
    /// A limit of 0 is none.
    pub fn new(path: &Path, limit: u64) -> Self {
        Self {
            path: path.into(),
            limit: if limit == 0 { u64::MAX } else { limit },
            position: 0,
            part: None,
            later_parts: VecDeque::new(),
            allowance: 0,
        }
    }

    /// What cannot be written is dropped, and the next part's name shows the gap.
    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let end = self.position + bytes.len() as u64;
        while !bytes.is_empty() {
            let count = self.write_some(bytes).inspect_err(|_| self.position = end)?;
            self.position += count as u64;
            bytes = &bytes[count..];
        }
        Ok(())
    }

    /// If the last bytes were dropped, an empty part shows that.
    pub fn close(self) {
        if self.part.is_none() && self.position > 0 {
            self.open().ok();
        }
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut part = self.part.take().map_or_else(|| self.open(), Ok)?;
        let (now, is_new) = (&bytes[..part.portion(bytes)], part.size == 0);
        let written = self.reserve(&part.file, now.len()).and_then(|()| part.file.write_all(now));
        if written.is_err() && is_new {
            fs::remove_file(&part.path).ok();
        }
        written?;
        part.size += now.len() as u64;
        if is_new && part.path != self.path {
            self.later_parts.push_back(part.path.clone());
            if self.later_parts.len() > LATER_PARTS {
                self.later_parts.pop_front().map(fs::remove_file);
            }
        }
        self.part = Some(part).filter(|_| now.len() == bytes.len());
        Ok(now.len())
    }

    fn reserve(&mut self, file: &File, count: usize) -> io::Result<()> {
        if self.allowance < count {
            let disk = fstatvfs(file).ok().filter(|disk| disk.blocks() > 0);
            let free = disk.map(|it| it.blocks_available().saturating_mul(it.fragment_size()));
            if free.is_some_and(|free| free < RESERVE_BYTES) {
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.allowance = BYTES_BETWEEN_CHECKS;
        }
        self.allowance = self.allowance.saturating_sub(count);
        Ok(())
    }

    fn open(&self) -> io::Result<Part> {
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let (path, limit) = match self.position {
            0 => (self.path.clone(), self.limit),
            position => (
                self.path.with_added_extension(position.to_string()),
                self.limit.div_ceil(LATER_PARTS as u64),
            ),
        };
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        Ok(Part { file, path, size: 0, limit })
    }
}

impl Part {
    /// How much of `bytes` goes into it: whole lines, unless one line fills a part.
    fn portion(&self, bytes: &[u8]) -> usize {
        let room = usize::try_from(self.limit - self.size).unwrap_or(usize::MAX);
        if bytes.len() <= room {
            return bytes.len();
        }
        match bytes[..room].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => newline + 1,
            None if self.size > self.limit / 2 => 0,
            None => room,
        }
    }
}
