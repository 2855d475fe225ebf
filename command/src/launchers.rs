//! Finding the launchers in a command or a script: programs that start ranks themselves.
//!
//! PyTorch's and accelerate's are redirected as they run, by `python/_ebbtide_launchers.py`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ebbtide_proto::v1::{self, JobSpec};
use ebbtide_slurm::option_value;
use itertools::Itertools;

use crate::Refusal;
use crate::script::read_text;
use crate::words::{
    self, assignment, is_python, is_shell, line, program_name, without_assignments,
};

const REDIRECTED: [&str; 5] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate-launch",
    "accelerate.commands.launch",
];
/// These reach other nodes by themselves, through Slurm or ssh.
const FOREIGN: [&str; 6] =
    ["srun", "mpirun", "mpiexec", "horovodrun", "deepspeed", "deepspeed.launcher.runner"];
const CONTAINERS: [&str; 4] = ["apptainer", "singularity", "podman", "docker"];
/// Programs that run the rest of their line.
const WRAPPERS: &str = "env exec time nohup nice timeout stdbuf numactl taskset srun";
/// These do so only after `run`.
const RUNNERS: &str = "conda mamba micromamba pdm pixi poetry uv";
/// A wrapper's options that name an environment or a package, which may be called `deepspeed`.
const NAMING_OPTIONS: [&str; 8] =
    ["-n", "--name", "-p", "--prefix", "-e", "--with", "--extra", "-J"];
/// Commands that do no harm when each node runs them.
const SETTING_UP: &str = ". : [ [[ cd date declare echo env exit export hostname local mkdir ml \
                          module nproc nvidia-smi printenv printf pwd readonly scontrol set shopt \
                          source spack test trap true ulimit umask unset wait which";
const LOOKING: &str = "cat df free grep head id ls lscpu sleep sort tail uname whoami";
const MAX_NESTING: usize = 4;
const MAX_FOLLOWED: usize = 16;

pub fn is_launcher(word: &str) -> bool {
    let name = program_name(word);
    name == "accelerate" || REDIRECTED.contains(&name) || FOREIGN.contains(&name)
}

fn is_among(word: &str, list: &str) -> bool {
    list.split_whitespace().contains(&program_name(word))
}

#[derive(Default)]
pub struct Survey {
    /// Also those inside a `sh -c`, a variable or a script that is called.
    pub commands: Vec<Vec<String>>,
    /// The first that can be redirected, from its name on.
    pub launcher: Option<Vec<String>>,
    pub has_several_launchers: bool,
    pub runs_python: bool,
    /// What keeps Python from importing Ebbtide's `sitecustomize`, with the remedy.
    pub hides_runtime: Option<String>,
    /// From their names on.
    foreign: Vec<Vec<String>>,
    /// The commands that do more than set up, and whether each is an srun or a launcher.
    work: Vec<(String, bool)>,
    directory: PathBuf,
    /// The scripts that have been read, or tried.
    followed: BTreeSet<String>,
}

impl Survey {
    pub fn of(commands: &[Vec<String>], directory: &Path) -> Self {
        let mut survey = Self { directory: directory.into(), ..Self::default() };
        for command in commands {
            let starts_ranks = survey.add(command, 0);
            if !only_sets_up(command) {
                survey.work.push((line(command), starts_ranks));
            }
        }
        survey
    }

    /// Returns whether it is an srun or a launcher.
    fn add(&mut self, command: &[String], nesting: usize) -> bool {
        self.commands.push(command.into());
        self.runs_python |= command.iter().any(|word| is_python(word) || word.ends_with(".py"));
        let (mut starts_ranks, mut nested) = (false, Vec::new());
        for words in programs(command) {
            let name = program_name(&words[0]);
            let launches = name == "accelerate" && words.get(1).is_some_and(|it| it == "launch");
            if launches || REDIRECTED.contains(&name) {
                self.has_several_launchers |= self.launcher.as_ref().is_some_and(|it| it != words);
                self.launcher.get_or_insert_with(|| words.into());
                (starts_ranks, self.runs_python) = (true, true);
            } else if FOREIGN.contains(&name) {
                self.foreign.push(words.into());
                starts_ranks |= name == "srun";
            } else if name.ends_with(".sh") {
                nested.extend(self.follow(&words[0]));
            } else if is_shell(name) {
                let file = words[1..].iter().find(|word| !word.starts_with('-'));
                nested.extend(file.into_iter().flat_map(|file| self.follow(file)));
            } else if let ("source" | ".", Some(file)) = (name, words.get(1)) {
                self.read_sourced(file);
            }
        }
        self.hides_runtime = self.hides_runtime.take().or_else(|| what_hides_runtime(command));

        let shell = command.iter().position(|word| is_shell(word)).unwrap_or(command.len());
        let mut pairs = command[shell..].iter().tuple_windows();
        let text = pairs.find(|(option, _)| option.starts_with('-') && option.ends_with('c'));
        nested.extend(text.into_iter().flat_map(|(_, text)| words::commands(text)));
        // Long lines are often put together in variables, as in `RUN="torchrun --nnodes 2"`.
        let values = command.iter().filter_map(|word| Some(assignment(word)?.1));
        let lines = values.filter(|value| value.contains(" -")).flat_map(words::commands);
        nested.extend(lines.filter(|line| line.iter().all(|word| !FOREIGN.contains(&&**word))));
        for command in nested.iter().filter(|_| nesting < MAX_NESTING) {
            self.add(command, nesting + 1);
        }
        starts_ranks
    }

    /// The commands of a script that has not been read yet.
    fn follow(&mut self, file: &str) -> Vec<Vec<String>> {
        let is_new = self.followed.len() < MAX_FOLLOWED && self.followed.insert(file.into());
        let bytes = is_new.then(|| read_text(&self.directory.join(file))).flatten();
        words::commands(&String::from_utf8_lossy(&bytes.unwrap_or_default()))
    }

    /// Such a file may define much that is never run, so only a plain loss of PYTHONPATH counts.
    fn read_sourced(&mut self, file: &str) {
        let commands = self.follow(file);
        if !commands.iter().flatten().any(|word| keeps_python_path(word)) {
            let cause = commands.iter().find_map(|command| what_drops_python_path(command));
            self.hides_runtime =
                self.hides_runtime.take().or(cause.map(|cause| format!("in {file}, {cause}")));
        }
    }

    /// Whether running it on each node makes one job of it, or else why not.
    pub fn is_repeatable(&self, has_a_task_per_gpu: bool) -> Result<(), String> {
        let mut steps = self.work.iter().filter(|(_, starts_ranks)| *starts_ranks);
        let others = self.work.iter().filter(|(_, starts_ranks)| !starts_ranks);
        let first = steps.next();
        match (others.chain(steps).next(), first) {
            (Some((command, _)), _) => Err(format!("this one also has `{command}`")),
            (None, Some(_)) if self.launcher.is_some() || has_a_task_per_gpu => Ok(()),
            _ => Err("this one has neither a launcher nor a task for each GPU".into()),
        }
    }

    /// Refuses what would start the whole training once for each worker, or outside Ebbtide.
    pub fn check(&self, ranks_are_ours: bool, is_batch_file: bool) -> Result<(), Refusal> {
        let mut programs = self.foreign.iter().map(|words| &words[0]);
        if let Some(path) = programs.find(|path| is_batch_file && path.ends_with("/srun")) {
            return Err(Refusal(format!(
                "{path} cannot start a step, since this will be no Slurm job; write srun without \
                 its folder"
            )));
        }
        let is_refused = |words: &&Vec<String>| match program_name(&words[0]) {
            "srun" => !is_batch_file,
            _ => ranks_are_ours,
        };
        if let Some(words) = self.foreign.iter().find(is_refused) {
            return Err(Refusal(format!(
                "{} would start its own processes, outside those of the job. Ebbtide starts one \
                 for each GPU, with RANK, LOCAL_RANK and WORLD_SIZE set, so leave it out: \
                 `ebbtide submit --gpus N -- {}`",
                program_name(&words[0]),
                launched(words)
            )));
        }
        match self.launcher.as_ref().zip(self.hides_runtime.as_ref()).filter(|_| ranks_are_ours) {
            Some((words, cause)) => Err(Refusal(format!(
                "{} would train once for each worker, since Ebbtide cannot give it the job's \
                 ranks: {cause}. Or write `{}` in its place, which then runs once for each GPU",
                program_name(&words[0]),
                launched(words)
            ))),
            None => Ok(()),
        }
    }
}

/// The command from each word on that may be a program: the first, and those that it wraps.
fn programs(command: &[String]) -> Vec<&[String]> {
    let command = without_assignments(command);
    let mut found = Vec::new();
    for (index, word) in command.iter().enumerate() {
        if index > 0 && NAMING_OPTIONS.contains(&command[index - 1].as_str()) {
            continue;
        }
        found.push(&command[index..]);
        if is_python(word) {
            let options = command[index + 1..].iter().take_while(|it| it.starts_with('-'));
            let module = options.map(String::as_str).position(|option| option == "-m");
            found.extend(module.map(|at| &command[index + at + 2..]).filter(|it| !it.is_empty()));
        }
        let runs = is_among(word, RUNNERS) && command[index..].iter().any(|word| word == "run");
        let wraps = runs || is_among(word, WRAPPERS) || CONTAINERS.contains(&program_name(word));
        let is_last = index == 0 || is_python(word) || is_launcher(word) || is_script(word);
        if is_last && !wraps {
            break;
        }
    }
    found
}

fn is_script(word: &str) -> bool {
    word.ends_with(".py") || word.ends_with(".sh")
}

fn only_sets_up(command: &[String]) -> bool {
    let is_file = |target: &str| !target.starts_with('&') && !target.starts_with("/dev/");
    let writes = |(word, next): (&String, &String)| match word.trim_start_matches(['1', '2']) {
        ">" | ">>" => is_file(next),
        word => word.starts_with('>') && is_file(word.trim_start_matches('>')),
    };
    let writes = command.iter().circular_tuple_windows().any(writes);
    let words = without_assignments(command);
    let Some((program, arguments)) = words.split_first() else { return true };
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    !writes
        && match program_name(program) {
            "conda" | "mamba" | "micromamba" => !has("run") && !has("install") && !has("create"),
            "env" => arguments.is_empty(),
            "eval" => arguments.iter().all(|argument| argument.starts_with("$(")),
            "srun" => has("hostname") || has("nvidia-smi"),
            "git" => arguments
                .first()
                .is_some_and(|it| is_among(it, "describe diff log rev-parse status")),
            _ if matches!(arguments, [only] if only == "--version" || only == "-V") => true,
            _ => is_among(program, SETTING_UP) || is_among(program, LOOKING),
        }
}

fn keeps_python_path(value: &str) -> bool {
    value.contains("$PYTHONPATH") || value.contains("${PYTHONPATH")
}

fn what_drops_python_path(command: &[String]) -> Option<String> {
    let mut values = command.iter().filter_map(|word| word.strip_prefix("PYTHONPATH="));
    if let Some(value) = values.find(|value| !keeps_python_path(value)) {
        return Some(format!(
            "`PYTHONPATH={value}` drops Ebbtide's entry; add `:$PYTHONPATH` to it in a script, or \
             set it before `ebbtide submit`"
        ));
    }
    let command = without_assignments(command);
    (command.first()? == "unset" && command.iter().any(|word| word == "PYTHONPATH"))
        .then(|| "`unset PYTHONPATH` drops Ebbtide's entry; unset it before you submit".into())
}

fn what_hides_runtime(command: &[String]) -> Option<String> {
    if let Some(cause) = what_drops_python_path(command) {
        return Some(cause);
    }
    programs(command).into_iter().find_map(|words| {
        let name = program_name(&words[0]);
        let mut options = words[1..].iter().take_while(|word| word.starts_with('-'));
        let isolates = |option: &&String| {
            option[1..].chars().all(|it| "bBEIOPqsSu".contains(it))
                && option.contains(['E', 'I', 'S'])
        };
        if CONTAINERS.contains(&name) {
            return Some(format!("{name} need not pass PYTHONPATH into its container"));
        }
        let option = options.find(isolates).filter(|_| is_python(name))?;
        Some(format!("`{name} {option}` skips Ebbtide's entry in PYTHONPATH; leave {option} out"))
    })
}

/// What a launcher's line runs, as a command of its own.
fn launched(words: &[String]) -> String {
    let rest = &words[1..];
    match rest.iter().position(|word| is_python(word) || is_script(word) || word == "torchrun") {
        Some(at) if rest[at].ends_with(".py") => format!("python {}", line(&rest[at..])),
        Some(at) => line(&rest[at..]),
        None => "PROGRAM ARGUMENTS".into(),
    }
}

/// Gives a job without a size the one that its launcher names, and says where the two differ.
pub fn take_size(survey: &Survey, spec: &mut JobSpec, notes: &mut Vec<String>) {
    let Some(words) = &survey.launcher else { return };
    let own = words.iter().take_while(|word| !is_script(word)).map(|word| word.replace('_', "-"));
    let own = own.collect_vec();
    let number = |name| option_value(&own, name, None)?.parse::<u16>().ok().map(u32::from);
    let by_node = number("--nproc-per-node").map(|each| each * number("--nnodes").unwrap_or(1));
    let Some(ranks) = by_node.or(number("--num-processes")).filter(|&it| it > 0) else { return };
    let needs_whole_gpus = spec.demand.as_ref().is_none_or(|demand| demand.gpu.is_none());
    match spec.sizes {
        None if needs_whole_gpus => spec.sizes = Some(v1::Sizes { min: ranks, max: ranks }),
        Some(sizes) if sizes.max > 1 && (sizes.min, sizes.max) != (ranks, ranks) => {
            let name = program_name(&words[0]);
            notes.push(format!("{name} will start one process for each GPU, not {ranks} in all"));
        }
        _ => {}
    }
}
