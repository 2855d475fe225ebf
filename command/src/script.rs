//! The shell script or batch file that a command runs.

use std::fs;
use std::path::{Path, PathBuf};

use ebbtide_proto::v1;
use ebbtide_slurm::JobOptions;

use crate::launchers::is_launcher;
use crate::words::{is_in_name, is_python, is_shell, program_name, without_assignments};

/// The most that sbatch takes by default.
const MAX_BYTES: u64 = 4 << 20;

pub struct Script {
    pub text: String,
    /// The program that reads it, with its options.
    pub interpreter: Vec<String>,
    /// `None` for the text of a `sh -c`.
    pub file: Option<ScriptFile>,
}

pub struct ScriptFile {
    pub path: PathBuf,
    /// Its place in the command.
    pub position: usize,
    /// Whether workers run a copy of it.
    pub is_copied: bool,
    bytes: Vec<u8>,
}

impl Script {
    pub fn of(command: &v1::Command, live_code: bool) -> Option<Self> {
        let argv = &command.argv;
        let start = match argv.split_first()? {
            (first, rest) if program_name(first) == "env" => {
                argv.len() - without_assignments(rest).len()
            }
            _ => 0,
        };
        let position =
            start + if is_shell(argv.get(start)?) { after_options(&argv[start..]) } else { 0 };
        let (given, word) = (&argv[..position], argv.get(position)?);
        if given.iter().any(|word| is_short_option(word) && word.contains('c')) {
            return Some(Self { text: word.clone(), interpreter: given.into(), file: None });
        }
        // These are often shell scripts that only start the real program.
        if is_launcher(word) || is_python(word) {
            return None;
        }
        let path = Path::new(&command.directory).join(word);
        let bytes = read_text(&path)?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let is_batch_file = has_options(&text);
        let mut interpreter = match text.lines().next()?.strip_prefix("#!") {
            _ if position > start => given[start..].to_vec(),
            // A bare name means a program on the PATH, except to sbatch.
            _ if !word.contains('/') && !is_batch_file => return None,
            Some(line) => line.split_whitespace().map(String::from).collect(),
            None if is_batch_file => vec!["bash".into()],
            None => return None,
        };
        interpreter.retain(|word| word != "-" && word != "--");
        interpreter.splice(..0, argv[..start].iter().cloned());
        let is_for_shell = interpreter.iter().any(|word| is_shell(word));
        let is_copied = is_for_shell && (is_batch_file || !live_code);
        let file = Some(ScriptFile { path, position, is_copied, bytes });
        (is_for_shell || is_batch_file).then_some(Self { text, interpreter, file })
    }

    pub fn is_shell(&self) -> bool {
        self.interpreter.iter().any(|word| is_shell(word))
    }

    /// The text for workers. They `eval` it under the script's name, which sets `$0` but leaves
    /// bash's other name for the same path empty.
    pub fn copy(&self) -> Option<Vec<u8>> {
        let bytes = &self.file.as_ref().filter(|file| file.is_copied)?.bytes;
        // One character for each byte, since a comment may be in any encoding.
        let mut text: String = bytes.iter().copied().map(char::from).collect();
        text = text.replace("${BASH_SOURCE[0]", "${0");
        for (name, zero) in [("${BASH_SOURCE", "${0"), ("$BASH_SOURCE", "${0}")] {
            let starts: Vec<_> = text.rmatch_indices(name).map(|(start, _)| start).collect();
            for start in starts {
                let end = start + name.len();
                if !text[end..].starts_with(|next| is_in_name(next) || next == '[') {
                    text.replace_range(start..end, zero);
                }
            }
        }
        Some(text.chars().map(|byte| byte as u8).collect())
    }
}

/// Such a file need not be executable, as for sbatch.
pub fn is_batch_file(path: &Path) -> bool {
    read_text(path).is_some_and(|bytes| has_options(&String::from_utf8_lossy(&bytes)))
}

/// Also where an editor's marks hide them, so that such a file is refused and not misread.
pub fn has_options(text: &str) -> bool {
    JobOptions::is_in(&text.trim_start_matches('\u{feff}').replace('\r', "\n"))
}

pub fn read_text(path: &Path) -> Option<Vec<u8>> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= MAX_BYTES)?;
    fs::read(path).ok().filter(|bytes| !bytes.contains(&0))
}

fn is_short_option(word: &str) -> bool {
    word.starts_with(['-', '+']) && !word.starts_with("--")
}

/// The position of the first word after a shell's own options.
fn after_options(argv: &[String]) -> usize {
    let mut position = 1;
    while let Some(word) = argv.get(position).filter(|word| word.starts_with(['-', '+'])) {
        position += 1 + usize::from(is_short_option(word) && word.ends_with(['o', 'O']));
    }
    position.min(argv.len())
}
