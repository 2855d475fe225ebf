//! Copying a job's Python files, as they are at submission.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use ebbtide_proto::v1;
use itertools::Itertools;

use crate::words::{assignment, is_in_name, line, program_name, without_assignments};

const MAX_BYTES: u64 = 32 << 20;
const MAX_FOLDERS: usize = 3000;
/// A folder without Python is taken for data if it has more entries than this, or more subfolders,
/// or lies below as many others without Python.
const DATA_ENTRIES: usize = 2000;
const DATA_SUBFOLDERS: usize = 32;
const DATA_DEPTH: usize = 2;
/// A folder that holds one of these is an environment, a state folder or a cache.
const NOT_CODE: [&str; 4] = ["pyvenv.cfg", "conda-meta", "state.db", "CACHEDIR.TAG"];

#[derive(Default)]
pub struct Snapshot {
    /// Each under its real folder and its own name, as `python/_ebbtide_snapshot.py` looks it up.
    pub files: BTreeMap<String, Vec<u8>>,
    bytes: u64,
    /// The first file or folder that a limit kept out.
    left_out: Option<PathBuf>,
}

impl Snapshot {
    /// Takes the scripts that `commands` name. Then, breadth first, it takes what lies below their
    /// folders, below `folders`, and below each folder in which the commands may run.
    pub fn take(command: &v1::Command, commands: &[Vec<String>], folders: Vec<PathBuf>) -> Self {
        let NamedPaths { scripts, written, working } = named_paths(command, commands);
        let mut snapshot = Self::default();
        let mut roots = Vec::new();
        for script in scripts {
            // Python looks for modules beside the target of a link.
            let Ok(real) = script.canonicalize() else { continue };
            in_real_folder(&script).inspect(|script| snapshot.add(script));
            roots.extend(real.parent().map(Path::to_owned));
        }
        roots.extend(folders.into_iter().chain(working));
        roots.retain(|root| !root.iter().any(|part| is_installed(&part.to_string_lossy())));

        let mut queue: VecDeque<_> = roots.into_iter().map(|root| (root, None)).collect();
        let mut seen = BTreeSet::new();
        while let Some((folder, depth)) = queue.pop_front() {
            let Ok(folder) = folder.canonicalize() else { continue };
            if seen.len() == MAX_FOLDERS {
                snapshot.left_out.get_or_insert(folder);
                break;
            }
            if !seen.insert(folder.clone()) {
                continue;
            }
            let (modules, subfolders) = list(&folder, depth.is_none());
            let below = depth.filter(|_| modules.is_empty()).map_or(0, |depth: usize| depth + 1);
            if below == 0 || below <= DATA_DEPTH && subfolders.len() <= DATA_SUBFOLDERS {
                queue.extend(subfolders.into_iter().map(|folder| (folder, Some(below))));
            }
            modules.iter().for_each(|module| snapshot.add(module));
        }
        for path in written.iter().filter_map(|path| in_real_folder(path)) {
            snapshot.files.remove(&*path.to_string_lossy());
        }
        snapshot
    }

    fn add(&mut self, path: &Path) {
        let Some(name) = path.to_str().filter(|&it| !self.files.contains_key(it)) else { return };
        let Some(file) = fs::metadata(path).ok().filter(fs::Metadata::is_file) else { return };
        if self.bytes + file.len() > MAX_BYTES {
            self.left_out.get_or_insert(path.into());
        } else if let Ok(text) = fs::read(path) {
            self.bytes += file.len();
            self.files.insert(name.into(), text);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn shortfall(&self) -> Option<String> {
        Some(format!(
            "the job's folder has over {} MiB of Python or {MAX_FOLDERS} folders, so not all its \
             code was copied; {} and more will be read as they are at each start",
            MAX_BYTES >> 20,
            self.left_out.as_ref()?.display()
        ))
    }
}

/// The first command that may change any of the code. A copy would undo that change.
pub fn checkout(commands: &[Vec<String>]) -> Option<String> {
    const OF_GIT: [&str; 9] =
        ["am", "apply", "checkout", "merge", "pull", "reset", "restore", "stash", "switch"];
    let changes_code = |words: &&[String]| match words.first().map(|word| program_name(word)) {
        Some("git") => words.iter().any(|word| OF_GIT.contains(&word.as_str())),
        name => name == Some("patch"),
    };
    commands.iter().map(|words| without_assignments(words)).find(changes_code).map(line)
}

fn in_real_folder(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// Whether the command writes the file that `words[index]` names.
fn is_written(words: &[String], index: usize) -> bool {
    let edits_in_place = |word: &String| word.starts_with("-i") || word.starts_with("--in-place");
    words[index].starts_with('>')
        || words[..index].last().is_some_and(|word| word.ends_with('>'))
        || match program_name(&words[0]) {
            "cp" | "ln" | "mv" => index == words.len() - 1,
            "perl" => words.iter().any(|word| edits_in_place(word) || word.starts_with("-pi")),
            "sed" => words.iter().any(edits_in_place),
            name => name == "tee",
        }
}

struct NamedPaths {
    /// The Python files that the commands may run, and those that they write.
    scripts: Vec<PathBuf>,
    written: Vec<PathBuf>,
    /// The folders in which they may run.
    working: Vec<PathBuf>,
}

fn named_paths(command: &v1::Command, commands: &[Vec<String>]) -> NamedPaths {
    let mut variables = command.environment.clone();
    variables.insert("SLURM_SUBMIT_DIR".into(), command.directory.clone());
    let (mut scripts, mut folders) = (Vec::new(), vec![PathBuf::from(&command.directory)]);
    let mut written = Vec::new();
    for words in commands {
        let current = folders[folders.len() - 1].clone();
        for (index, word) in words.iter().enumerate() {
            let text = expand(word, &variables);
            if let Some((name, value)) = assignment(&text) {
                variables.insert(name.into(), value.into());
            } else if text.ends_with(".py") && is_written(words, index) {
                written.push(current.join(text.trim_start_matches('>')));
            } else if text.ends_with(".py") {
                scripts.push(current.join(text));
            } else if index > 0 && words[0] == "cd" && current.join(&text).is_dir() {
                folders.push(current.join(text));
            }
        }
    }
    folders.reverse();
    NamedPaths { scripts, written, working: folders }
}

/// Fills in `~` and the variables that are known. What only a shell could tell stays as it is.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> String {
    /// Longer than any path. Without a limit, `a=$a$a` would double at each line.
    const MAX_LENGTH: usize = 4096;
    let word = word.strip_prefix('~').map_or(word.into(), |rest| format!("$HOME{rest}"));
    let mut parts = word.split('$');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
        let bare = part.split_at(part.find(|it| !is_in_name(it)).unwrap_or(part.len()));
        let (name, rest) = braced.unwrap_or(bare);
        match variables.get(name).filter(|_| text.len() < MAX_LENGTH) {
            Some(value) => text.extend([value, rest]),
            None => text.extend(["$", part]),
        }
    }
    if text.len() < MAX_LENGTH { text } else { word }
}

fn is_installed(folder: &str) -> bool {
    ["site-packages", "dist-packages", "node_modules"].contains(&folder)
}

/// A folder's modules and subfolders.
fn list(folder: &Path, is_root: bool) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (mut modules, mut subfolders) = (Vec::new(), Vec::new());
    for (count, entry) in fs::read_dir(folder).into_iter().flatten().flatten().enumerate() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        let is_data = count > DATA_ENTRIES && modules.is_empty();
        if !is_root && (is_data || NOT_CODE.contains(&name.as_str())) {
            return Default::default();
        }
        // A dataset may be a folder of links, too many to follow.
        let is_folder = |kind: fs::FileType| {
            kind.is_dir() || kind.is_symlink() && !name.contains('.') && entry.path().is_dir()
        };
        if name.ends_with(".py") {
            modules.push(entry.path());
        } else if !name.starts_with('.') && name != "__pycache__" && !is_installed(&name) {
            subfolders.extend(entry.file_type().is_ok_and(is_folder).then(|| entry.path()));
        }
    }
    (modules.into_iter().sorted().collect(), subfolders.into_iter().sorted().collect())
}
