//! Reading the output that agents write into the state folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use itertools::Itertools;

const CHUNK_BYTES: usize = 256 << 10;

/// Follows one job's logs: `SERIAL.log` for each worker, and `SERIAL.log.old` before it.
pub struct Tail {
    folder: PathBuf,
    /// By worker and inode, so that a log is followed through its renaming.
    offsets: HashMap<(u64, u64), u64>,
}

impl Tail {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, offsets: HashMap::new() }
    }

    /// Hands over what each worker has added, for as long as `send` accepts it. An unfinished line
    /// is held back until `is_last`.
    pub fn read(
        &mut self,
        is_last: bool,
        mut send: impl FnMut(u64, Vec<u8>) -> bool,
    ) -> io::Result<()> {
        let mut offsets = HashMap::new();
        for (worker, is_current, path) in self.files()? {
            // It may have been renamed since it was listed.
            let Ok(mut file) = File::open(path) else { continue };
            let metadata = file.metadata()?;
            let key = (worker, metadata.ino());
            let known = offsets.get(&key).or(self.offsets.get(&key)).copied();
            let mut offset = known.filter(|&offset| offset <= metadata.len()).unwrap_or(0);
            while let Some(text) = next_chunk(&mut file, offset, is_last || !is_current)? {
                offset += text.len() as u64;
                if !send(worker, text) {
                    return Ok(());
                }
            }
            offsets.insert(key, offset);
        }
        self.offsets = offsets;
        Ok(())
    }

    fn files(&self) -> io::Result<Vec<(u64, bool, PathBuf)>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let files = entries.flatten().filter_map(|entry| {
            let name = entry.file_name();
            let (serial, ending) = name.to_str()?.split_once('.')?;
            Some((serial.parse().ok()?, ending == "log", entry.path()))
        });
        Ok(files.sorted().collect())
    }
}

fn next_chunk(file: &mut File, offset: u64, is_complete: bool) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(CHUNK_BYTES as u64).read_to_end(&mut text)?;
    // Progress bars end their lines with a carriage return.
    match text.iter().rposition(|byte| b"\n\r".contains(byte)) {
        Some(last) => text.truncate(last + 1),
        None if is_complete || text.len() == CHUNK_BYTES => {}
        None => text.clear(),
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn added(tail: &mut Tail, is_last: bool) -> String {
        let mut text = Vec::new();
        let keep = |_, chunk: Vec<u8>| text.write_all(&chunk).is_ok();
        tail.read(is_last, keep).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn each_line_is_read_once_and_whole_across_a_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let (path, mut tail) = (dir.path().join("1.log"), Tail::new(dir.path().into()));
        let mut log = File::create(&path).unwrap();
        write!(log, "one\ntw").unwrap();
        assert_eq!(added(&mut tail, false), "one\n");
        writeln!(log, "o").unwrap();
        fs::rename(&path, dir.path().join("1.log.old")).unwrap();
        fs::write(&path, "three\nfour").unwrap();
        assert_eq!(added(&mut tail, false), "two\nthree\n");
        assert_eq!(added(&mut tail, true), "four");
    }
}
