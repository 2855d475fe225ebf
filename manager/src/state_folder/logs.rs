//! Reading the output that agents write into the state folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use itertools::Itertools;

const CHUNK_BYTES: usize = 256 << 10;

/// Follows one job's logs. Each worker's begins in `SERIAL.log`, and goes on in `SERIAL.log.N` from
/// its Nth byte.
pub struct Tail {
    folder: PathBuf,
    /// How far each worker's output has been handed over.
    positions: BTreeMap<u64, u64>,
}

pub struct Chunk {
    pub worker: u64,
    pub text: Vec<u8>,
    /// The position in the worker's output that follows it.
    pub end: u64,
}

impl Tail {
    pub fn new(folder: PathBuf, positions: BTreeMap<u64, u64>) -> Self {
        Self { folder, positions }
    }

    /// Hands over what is new, for as long as `send` accepts it, with a line in place of what was
    /// dropped. An unfinished line is held back until `is_last`.
    pub fn read(&mut self, is_last: bool, mut send: impl FnMut(Chunk) -> bool) -> io::Result<()> {
        let mut parts = self.parts()?.into_iter().peekable();
        while let Some((worker, start, path)) = parts.next() {
            let is_complete = is_last || parts.peek().is_some_and(|next| next.0 == worker);
            // It may have been dropped since it was listed.
            let Ok(mut file) = File::open(path) else { continue };
            let position = self.positions.entry(worker).or_default();
            loop {
                let (text, end) = match position.checked_sub(start) {
                    None => (cut_mark(start - *position), start),
                    Some(offset) => {
                        let text = next_chunk(&mut file, offset, is_complete)?;
                        let end = *position + text.len() as u64;
                        (text, end)
                    }
                };
                if text.is_empty() {
                    break;
                }
                *position = end;
                if !send(Chunk { worker, text, end }) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Each with its worker and its start, in order.
    fn parts(&self) -> io::Result<Vec<(u64, u64, PathBuf)>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let parts = entries.flatten().filter_map(|entry| {
            let (name, path) = (entry.file_name(), entry.path());
            let (serial, ending) = name.to_str()?.split_once(".log")?;
            // Release 0.1.0 renamed a full log to end in `.old`.
            let start = match ending {
                ".old" => 0,
                "" => fs::metadata(path.with_added_extension("old")).map_or(0, |old| old.len()),
                _ => ending.strip_prefix('.')?.parse().ok()?,
            };
            Some((serial.parse().ok()?, start, path))
        });
        Ok(parts.sorted().collect())
    }
}

fn cut_mark(bytes: u64) -> Vec<u8> {
    format!("\nebbtide: {bytes} bytes were cut here; `submit --output FILE` keeps all\n").into()
}

fn next_chunk(file: &mut File, offset: u64, is_complete: bool) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    file.seek(SeekFrom::Start(offset.min(file.metadata()?.len())))?;
    file.take(CHUNK_BYTES as u64).read_to_end(&mut text)?;
    // Progress bars end their lines with a carriage return.
    match text.iter().rposition(|byte| b"\n\r".contains(byte)) {
        Some(last) => text.truncate(last + 1),
        None if is_complete || text.len() == CHUNK_BYTES => {}
        None => text.clear(),
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use super::*;

    fn read(tail: &mut Tail, is_last: bool) -> String {
        let mut text = Vec::new();
        tail.read(is_last, |chunk| text.write_all(&chunk.text).is_ok()).unwrap();
        String::from_utf8(text).unwrap()
    }

    fn read_from(folder: &Path, position: u64) -> String {
        read(&mut Tail::new(folder.into(), [(1, position)].into()), true)
    }

    #[test]
    fn each_line_is_read_once_and_whole_across_parts() {
        let dir = tempfile::tempdir().unwrap();
        let mut tail = Tail::new(dir.path().into(), BTreeMap::new());
        let mut log = File::create(dir.path().join("1.log")).unwrap();
        write!(log, "one\ntw").unwrap();
        assert_eq!(read(&mut tail, false), "one\n");
        writeln!(log, "o").unwrap();
        fs::write(dir.path().join("1.log.8"), "three\nfour").unwrap();
        assert_eq!(read(&mut tail, false), "two\nthree\n");
        assert_eq!(read(&mut tail, true), "four");
    }

    #[test]
    fn a_cut_is_marked_for_those_who_have_missed_it() {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in [("1.log", "a\n"), ("1.log.98", "y\n"), ("1.log.100", "z\n")] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let mark = |bytes| String::from_utf8(cut_mark(bytes)).unwrap();
        assert_eq!(read_from(dir.path(), 0), format!("a\n{}y\nz\n", mark(96)));
        assert_eq!(read_from(dir.path(), 90), format!("{}y\nz\n", mark(8)));
        assert_eq!(read_from(dir.path(), 98), "y\nz\n");
        assert_eq!(read_from(dir.path(), u64::MAX), "");
    }

    #[test]
    fn the_first_releases_logs_are_read_in_order() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("1.log.old"), "older\n").unwrap();
        fs::write(dir.path().join("1.log"), "new\n").unwrap();
        assert_eq!(read_from(dir.path(), 0), "older\nnew\n");
    }
}
