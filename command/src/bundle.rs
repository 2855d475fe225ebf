//! The folder of files that a job's workers need, named by its content so that jobs can share it.
//!
//! The Python files are one archive, since a shared file system is slow to make many small files
//! and often limits their number.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use ring::digest;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::snapshot::Snapshot;

/// Agents put this on the PYTHONPATH.
const ARCHIVE: &str = ebbtide_proto::BUNDLE_ARCHIVE;
pub const SCRIPT: &str = "script";
/// Holds the stand-ins for Slurm's commands.
pub const PROGRAMS: &str = "bin";
const RUNTIME: [(&str, &str); 3] = [
    ("sitecustomize.py", include_str!("../python/sitecustomize.py")),
    ("_ebbtide_launchers.py", include_str!("../python/_ebbtide_launchers.py")),
    ("_ebbtide_snapshot.py", include_str!("../python/_ebbtide_snapshot.py")),
];
/// A bundle outlasts its last use by this, so that a job that has failed can be run again.
const MIN_AGE: Duration = Duration::from_hours(30 * 24);

type Files = Vec<(String, Vec<u8>)>;

pub struct Bundle {
    archived: Files,
    plain: Files,
    name: String,
}

impl Bundle {
    pub(crate) fn new(snapshot: Snapshot, script: Option<Vec<u8>>, is_batch_file: bool) -> Self {
        let mut archived: Files = RUNTIME.map(|(name, text)| (name.into(), text.into())).into();
        archived.push(("index".into(), snapshot.files.keys().join("\0").into()));
        let sources = snapshot.files.into_iter();
        archived.extend(sources.map(|(path, text)| (format!("as-submitted{path}"), text)));
        let mut plain: Files = script.map(|text| (SCRIPT.into(), text)).into_iter().collect();
        for name in ebbtide_slurm::STAND_IN_NAMES.iter().filter(|_| is_batch_file) {
            plain.push((format!("{PROGRAMS}/{name}"), ebbtide_slurm::STAND_IN.into()));
        }
        let mut hash = digest::Context::new(&digest::SHA256);
        for part in archived.iter().chain(&plain).flat_map(|(name, text)| [name.as_bytes(), text]) {
            hash.update(&part.len().to_le_bytes());
            hash.update(part);
        }
        Self { archived, plain, name: hex::encode(&hash.finish().as_ref()[..12]) }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its folder in `parent` appears whole or not at all.
    pub fn save(&self, parent: &Path) -> io::Result<()> {
        let folder = parent.join(&self.name);
        if mark_used(&folder).is_ok() {
            return Ok(());
        }
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        let create = |name: &str| {
            let path = draft.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(parent))?;
            File::options().write(true).create_new(true).mode(0o700).open(path)
        };
        let mut archive = ZipWriter::new(io::BufWriter::new(create(ARCHIVE)?));
        // Python need not have zlib.
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        for (name, text) in &self.archived {
            archive.start_file(name.as_str(), stored)?;
            archive.write_all(text)?;
        }
        archive.finish()?.into_inner()?.sync_all()?;
        for (name, text) in &self.plain {
            let mut file = create(name)?;
            file.write_all(text)?;
            file.sync_all()?;
        }
        // Another submission may have saved the same in the meantime.
        fs::rename(&draft, &folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })
    }
}

/// Fails if the bundle is gone.
fn mark_used(folder: &Path) -> io::Result<()> {
    File::open(folder)?.set_modified(SystemTime::now())
}

/// Removes the bundles in `parent` that have not been submitted or `in_use` for 30 days.
pub fn remove_unused(parent: &Path, in_use: &BTreeSet<String>) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        if in_use.contains(&*entry.file_name().to_string_lossy()) {
            mark_used(&entry.path()).ok();
        } else if age > Some(MIN_AGE) {
            // What cannot be removed now is tried again the next time.
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}
