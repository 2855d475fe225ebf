//! The restrictions in a site's folder, as the service and each instance read them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use ebbtide_scheduler::Instant;
use ebbtide_site::Rule;

use crate::tasks::folder::{File, Folder};
use crate::tasks::intake::{self, CUT_SHORT, Content, POLLS_UNTIL_GONE};

const REPLACED: &str = "another folder has taken the place of its own, so its restrictions stay; \
                        lift them with a file of that name that says `restrictions = []`";

pub struct RestrictionFiles {
    path: PathBuf,
    folder: Folder,
    rules: Vec<Rule>,
    refused: BTreeMap<String, String>,
    absent_for: BTreeMap<String, u32>,
    /// The inode of the folder in which each file with restrictions was read.
    found_in: BTreeMap<String, u64>,
}

impl RestrictionFiles {
    /// The `known` rules stay until their files say otherwise.
    pub fn new(path: PathBuf, known: Vec<Rule>) -> Self {
        let (refused, absent_for, found_in) = Default::default();
        Self { folder: Folder::new(&path), path, rules: known, refused, absent_for, found_in }
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Why each file was refused. Its earlier restrictions stay.
    pub fn refused(&self) -> &BTreeMap<String, String> {
        &self.refused
    }

    /// The files that only their owner can read.
    pub fn private(&self) -> impl Iterator<Item = impl Display> {
        self.folder.private()
    }

    /// Whether each file that the last poll found has been read.
    pub fn is_settled(&self) -> bool {
        self.folder.is_settled()
    }

    /// Whether the file is there, and what it says is unknown.
    pub fn lacks(&self, name: &str) -> bool {
        self.refused.contains_key(name)
            || self.folder.awaits(name) && self.rules.iter().all(|rule| rule.file != name)
    }

    /// Call it every second. Nothing is lifted while the folder cannot be listed.
    pub fn poll(&mut self, now: Instant) -> io::Result<()> {
        let changes = self.folder.poll()?;
        for file in changes.settled {
            let name = file.name.clone();
            self.found_in.insert(name.clone(), changes.inode);
            self.refused.remove(&name);
            match self.read(now, file) {
                Ok(rules) => {
                    self.rules.retain(|rule| rule.file != name);
                    self.rules.extend(rules);
                    self.rules.sort_by(|a, b| a.file.cmp(&b.file));
                }
                Err(cause) => drop(self.refused.insert(name, cause)),
            }
        }
        let known: BTreeSet<_> =
            self.rules.iter().map(|it| &it.file).chain(self.refused.keys()).collect();
        let absent =
            known.into_iter().filter(|it| matches!(self.path.join(it).try_exists(), Ok(false)));
        let polls = |name: &String| (name.clone(), self.absent_for.get(name).unwrap_or(&0) + 1);
        self.absent_for = absent.map(polls).collect();
        self.found_in.retain(|name, _| self.rules.iter().any(|rule| rule.file == *name));
        for (name, _) in self.found_in.iter().filter(|(_, inode)| **inode != changes.inode) {
            if self.absent_for.remove(name).is_some() {
                self.refused.insert(name.clone(), REPLACED.into());
            }
        }
        let stays =
            |name: &String| self.absent_for.get(name).is_none_or(|&it| it < POLLS_UNTIL_GONE);
        self.rules.retain(|rule| stays(&rule.file));
        self.refused.retain(|name, _| stays(name));
        Ok(())
    }

    fn read(&self, now: Instant, File { name, bytes, .. }: File) -> Result<Vec<Rule>, String> {
        let bytes = bytes.map_err(|error| error.to_string())?;
        let is_meant = intake::is_toml(&name) || intake::mentions_restrictions(&bytes);
        let Some(Content::Restrictions { restrictions, ends_in_mid_line, ends_in_a_comment }) =
            is_meant.then(|| intake::read_restrictions(&bytes)).transpose()?
        else {
            return Ok(Vec::new());
        };
        let rules: Vec<_> = restrictions.into_iter().map(|it| Rule::new(&name, it)).collect();
        let is_current = |rule: &&Rule| rule.file == name && rule.until.is_none_or(|end| end > now);
        let had = || self.rules.iter().filter(is_current);
        let loses_some = rules.iter().filter(is_current).count() < had().count()
            || ends_in_a_comment && had().any(|rule| !rules.contains(rule));
        if ends_in_mid_line && loses_some { Err(CUT_SHORT.into()) } else { Ok(rules) }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_restriction_goes_with_its_file_but_not_with_its_folder() {
        let dir = tempfile::tempdir().unwrap();
        let (path, away) = (dir.path().join("signals"), dir.path().join("away"));
        fs::create_dir(&path).unwrap();
        fs::write(path.join("a.toml"), "[[restrictions]]\ngpus = 4\n").unwrap();
        let mut files = RestrictionFiles::new(path.clone(), Vec::new());
        files.poll(Instant::EPOCH).unwrap();
        assert!(files.lacks("a.toml"));
        let mut settled = || {
            (0..=POLLS_UNTIL_GONE).for_each(|_| files.poll(Instant::EPOCH).unwrap());
            (files.rules().len(), files.refused().len())
        };
        assert_eq!(settled(), (1, 0));
        fs::rename(&path, &away).unwrap();
        fs::create_dir(&path).unwrap();
        assert_eq!(settled(), (1, 1));
        fs::rename(&away, &path).unwrap();
        assert_eq!(settled(), (1, 0));
        fs::remove_file(path.join("a.toml")).unwrap();
        assert_eq!(settled(), (0, 0));
    }
}
