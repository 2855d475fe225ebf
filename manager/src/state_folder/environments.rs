//! The environments of live jobs. They may hold secrets, so they are kept out of the store and its
//! backups, in files that are deleted with their last job.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use super::{FileError, PRIVATE, StateFolder, at, replace, sync_folder};

pub type Environment = BTreeMap<String, String>;

impl StateFolder {
    fn environments(&self) -> PathBuf {
        self.path().join("environments")
    }

    /// Each is a file's name and an environment as JSON.
    pub fn save_environments(&self, files: &[(String, String)]) -> Result<(), FileError> {
        let folder = self.environments();
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        files.iter().try_for_each(|(name, json)| replace(&folder.join(name), json, PRIVATE))?;
        sync_folder(&folder)
    }

    pub fn environment_files(&self) -> Result<Vec<String>, FileError> {
        let folder = self.environments();
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
        fs::read_dir(&folder).and_then(|entries| entries.map(name).collect()).map_err(at(&folder))
    }

    /// `None` if it has been deleted.
    pub fn environment(&self, name: &str) -> Result<Option<Environment>, FileError> {
        let path = self.environments().join(name);
        match fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && self.environments().is_dir() =>
            {
                Ok(None)
            }
            read => read.map(Some).map_err(at(&path)),
        }
    }

    pub fn delete_environment(&self, name: &str) -> Result<(), FileError> {
        let path = self.environments().join(name);
        fs::remove_file(&path).map_err(at(&path))
    }
}
