//! From a batch file's `#SBATCH` lines to a job's options.

use std::collections::BTreeMap;
use std::path::Path;

use ebbtide_proto::v1::demand::Gpu;
use ebbtide_proto::v1::{self, JobSpec};
use ebbtide_slurm::JobOptions;
use itertools::Itertools;

use crate::Refusal;
use crate::script::{Script, has_options};
use crate::words::{self, is_in_name, program_name};

/// Slurm has fewer.
const MAX_VARIABLES: usize = 200;

pub struct BatchFile {
    /// `None` if any number will do, as when the submitter has chosen another size.
    pub nodes: Option<u32>,
    /// `None` if the file does not say.
    pub tasks: Option<u32>,
    pub has_a_task_per_gpu: bool,
    pub variables: BTreeMap<String, String>,
}

/// Fills in what `spec` leaves open, if the script is a batch file.
pub fn apply(
    script: &Script,
    spec: &mut JobSpec,
    command: &mut v1::Command,
    notes: &mut Vec<String>,
) -> Result<Option<BatchFile>, Refusal> {
    let Some(file) = &script.file else { return Ok(None) };
    let name = program_name(&command.argv[file.position]).to_owned();
    notes.extend(ebbtide_slurm::misplaced_option(&script.text).map(|line| {
        format!("`{line}` in {name} is ignored, as by sbatch: it is indented or follows a command")
    }));
    if !has_options(&script.text) {
        return Ok(None);
    }
    if let Some((fault, tool)) = editors_fault(&script.text) {
        return Err(Refusal(format!("{name} has {fault}; convert it with {tool}")));
    }
    let mut options =
        JobOptions::read(&script.text).map_err(|error| Refusal(format!("{name}: {error}")))?;
    let mut dependency = None;
    options.ignored.retain(|written| {
        match written.split_once(['=', ' ']).unwrap_or((written, "")) {
            ("--hold" | "-H", _) => spec.hold = true,
            ("--dependency" | "-d", _) => dependency = Some(written.clone()),
            ("--export", list) if list.contains('=') => {
                let values = list.split(',').filter_map(|entry| entry.split_once('='));
                command.environment.extend(values.map(|(name, value)| (name.into(), value.into())));
            }
            _ => return true,
        }
        false
    });
    if let Some(written) = dependency.filter(|_| spec.after.is_empty()) {
        return Err(Refusal(format!(
            "`#SBATCH {written}` in {name} is about Slurm's jobs; name Ebbtide's with --after, or \
             take the line out"
        )));
    }
    if !options.ignored.is_empty() {
        notes.push(format!("ignored in {name}: {}", options.ignored.join(", ")));
    }

    if let Some((variable, line)) = unset_variable(&script.text) {
        return Err(Refusal(format!(
            "${variable} would be empty in `{line}`, since {name} will be no Slurm job. Set it in \
             the file, or give it a default, as in ${{{variable}:-VALUE}}"
        )));
    }

    let mut variables: BTreeMap<_, _> = options.variables().collect();
    variables.insert("SLURM_SUBMIT_DIR".into(), command.directory.clone());
    variables
        .extend(command.environment.get("USER").map(|it| ("SLURM_JOB_USER".into(), it.clone())));
    if let Some(folder) = &options.directory {
        command.argv[file.position] = file.path.to_string_lossy().into();
        command.directory = Path::new(&command.directory).join(folder).to_string_lossy().into();
    }
    if spec.name.is_empty() {
        spec.name = options.name.clone().unwrap_or(name.clone());
    }
    if spec.array.is_empty() {
        spec.array = options.array.clone().unwrap_or_default();
    }
    if spec.output.is_empty() {
        spec.output = options.output.clone().unwrap_or_default();
    }
    spec.duration = spec.duration.or(options.time.and_then(|time| time.try_into().ok()));

    let (gpus, demand) = (options.gpus(), spec.demand.get_or_insert_default());
    if gpus == 0 && spec.sizes.is_none() && demand.gpu.is_none() {
        demand.gpu = Some(Gpu::GpuShare(0.0));
        notes.push(format!("{name} asks for no GPU, so it runs without one, on one node"));
    }
    let own_size = v1::Sizes { min: gpus.max(1), max: gpus.max(1) };
    let sizes = *spec.sizes.get_or_insert(own_size);
    // At another size each GPU keeps its share of the CPUs and the memory.
    let shares = if gpus > 0 { gpus } else { sizes.max.max(1) };
    if demand.cpus == 0.0 {
        // Rounded down, so that all shares fit where the total does.
        let thousandths = options.cpus(shares).unwrap_or(0) * 1000 / u64::from(shares);
        demand.cpus = thousandths as f64 / 1000.0;
    }
    if demand.memory_mib == 0 {
        demand.memory_mib = options.memory_mib(shares).unwrap_or(0) / u64::from(shares);
    }
    if demand.gpu_types.is_empty() {
        demand.gpu_types.extend(options.gpu_type.clone());
    }

    let nodes = match sizes == own_size {
        _ if sizes.max == 1 => Some(1),
        true if !options.leaves_nodes_open() => Some(options.nodes()),
        _ => None,
    };
    let has_a_task_per_gpu = gpus > 1 && options.tasks_or_nodes() == gpus;
    Ok(Some(BatchFile { nodes, tasks: options.tasks(), has_a_task_per_gpu, variables }))
}

/// One of Slurm's variables that only a real job has, and a line that does more than print it.
fn unset_variable(text: &str) -> Option<(&str, String)> {
    let uses = text.match_indices('$').filter_map(|(at, _)| {
        let rest = text[at + 1..].trim_start_matches('{');
        let (name, after) = rest.split_at(rest.find(|it| !is_in_name(it)).unwrap_or(rest.len()));
        let has_default =
            text[at + 1..].starts_with('{') && after.starts_with([':', '-', '+', '=']);
        let is_unset = name.starts_with("SLURM") && !ebbtide_slurm::has_stand_in(name);
        (is_unset && !has_default).then_some(name)
    });
    let commands = words::commands(text);
    let mut unset =
        uses.unique().take(MAX_VARIABLES).filter(|name| !text.contains(&format!("{name}=")));
    unset.find_map(|name| {
        let acts_on_it = |command: &&Vec<String>| {
            let prints = command
                .first()
                .is_some_and(|it| ["echo", "printf", "[", "[[", "test"].contains(&&**it))
                && !command.iter().any(|word| word.starts_with('>'));
            !prints && command.iter().any(|word| word.contains(name))
        };
        Some((name, words::line(commands.iter().find(acts_on_it)?)))
    })
}

/// What neither sbatch nor a shell can read, and the tool that mends it.
fn editors_fault(text: &str) -> Option<(&'static str, &'static str)> {
    if text.contains("\r\n") {
        Some(("Windows line ends", "dos2unix"))
    } else if text.lines().next()?.contains('\r') {
        Some(("old Mac line ends", "mac2unix"))
    } else {
        text.starts_with('\u{feff}').then_some(("a byte order mark", "dos2unix"))
    }
}
