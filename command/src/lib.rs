//! What a submitted command means. docs/jobs.md is the user's side of it.
//!
//! [`prepare`] reads the command once, at submission, with the files that it names. The manager
//! saves the resulting [`Bundle`], stores the [`Setup`] with the job, and applies that to the launch
//! of each worker.

mod batch;
mod bundle;
mod launchers;
mod placeholders;
mod script;
mod setup;
mod slips;
mod snapshot;
mod words;

use std::path::{Path, PathBuf};

use ebbtide_proto::v1::{self, JobSpec, ResizeMode};
use nix::unistd::{AccessFlags, access};

pub use self::bundle::{Bundle, remove_unused};
use self::launchers::Survey;
use self::placeholders::Placeholder;
use self::script::Script;
pub use self::script::is_batch_file;
pub use self::setup::{Setup, Start, forget_parent_job};
use self::snapshot::Snapshot;

/// Why the command would not do what its user means, and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

pub struct Prepared {
    /// With what `#SBATCH` lines and launchers say filled in.
    pub spec: JobSpec,
    pub one_node: bool,
    pub setup: Setup,
    pub bundle: Bundle,
    /// For the submitter.
    pub notes: Vec<String>,
}

/// Reads files, so it may block.
pub fn prepare(mut spec: JobSpec) -> Result<Prepared, Refusal> {
    let mut command = spec.command.take().unwrap_or_default();
    forget_parent_job(&mut command.environment);
    let script = Script::of(&command, spec.live_code);
    let commands = match &script {
        Some(script) if script.is_shell() => words::commands(&script.text),
        _ => vec![command.argv.clone()],
    };
    let survey = Survey::of(&commands, Path::new(&command.directory));
    let is_direct = !script.as_ref().is_some_and(Script::is_shell);

    let mut notes = Vec::new();
    let folders = script.iter().filter_map(|it| Some(it.file.as_ref()?.path.parent()?.into()));
    let folders: Vec<PathBuf> = folders.collect();
    let batch = match &script {
        Some(script) => batch::apply(script, &mut spec, &mut command, &mut notes)?,
        None => None,
    };
    let mut known = vec![Placeholder::SIZE, Placeholder::RESTART_COUNT];
    known.extend((!spec.array.is_empty()).then_some(Placeholder::INDEX));
    placeholders::check(&command.argv, &known)?;
    slips::check(&spec, &command.argv, &survey.commands, &mut notes)?;
    if batch.is_none() {
        launchers::take_size(&survey, &mut spec, &mut notes);
    }
    let layout = Layout::choose(&spec, &survey, batch.as_ref(), is_direct)?;
    survey.check(layout.ranks_are_ours, batch.is_some())?;
    spec.per_node |= layout.per_node;

    let mut snapshot = Snapshot::default();
    let has_code = !spec.live_code && (survey.runs_python || !folders.is_empty());
    if let Some(change) = snapshot::checkout(&survey.commands).filter(|_| has_code) {
        notes.push(format!(
            "`{change}` may change the code, so Python will read it as it is at each start"
        ));
    } else if has_code {
        snapshot = Snapshot::take(&command, &survey.commands, folders);
        notes.extend(snapshot.shortfall());
        notes.extend(survey.hides_runtime.iter().filter(|_| !snapshot.is_empty()).map(|cause| {
            format!("Python will read the code as it is at each start, not as it is now: {cause}")
        }));
    }
    let text = script.as_ref().and_then(Script::copy);
    let bundle = Bundle::new(snapshot, text, batch.is_some());
    let setup = Setup::new(&bundle, script.as_ref(), batch.as_ref(), &survey, layout);
    check_output(&spec.output, &command.directory)?;
    spec.command = Some(command);
    Ok(Prepared { spec, one_node: layout.one_node, setup, bundle, notes })
}

/// A mistake in the path should not wait hours in the queue to be found.
fn check_output(output: &str, directory: &str) -> Result<(), Refusal> {
    let path = Path::new(directory).join(output);
    // Only the nodes may have the job's folder.
    let is_seen = !output.is_empty() && Path::new(directory).exists();
    let Some(existing) = path.ancestors().find(|it| is_seen && it.exists()) else { return Ok(()) };
    let fault = match (existing == path, existing.is_dir()) {
        _ if output.ends_with('/') => "is a folder".into(),
        (true, true) => "is a folder".into(),
        (false, false) => format!("lies in {}, which is no folder", existing.display()),
        _ => match access(existing, AccessFlags::W_OK) {
            Ok(()) => return Ok(()),
            Err(error) => format!("cannot be written ({}: {})", existing.display(), error.desc()),
        },
    };
    Err(Refusal(format!("the output file {output} {fault}; give --output another")))
}

/// How often the command runs, and who says how many ranks its launcher starts.
#[derive(Clone, Copy, Default)]
struct Layout {
    /// Once on each node, although the user did not ask for that.
    per_node: bool,
    one_node: bool,
    /// Ebbtide, and not the launcher's own options.
    ranks_are_ours: bool,
}

impl Layout {
    fn choose(
        spec: &JobSpec,
        survey: &Survey,
        batch: Option<&batch::BatchFile>,
        is_direct: bool,
    ) -> Result<Self, Refusal> {
        let v1::Sizes { min, max } = spec.sizes.unwrap_or(v1::Sizes { min: 1, max: 1 });
        let (is_rigid, is_in_place) = match spec.resize() {
            ResizeMode::Unspecified => (min == max, min != max),
            mode => (mode == ResizeMode::Never, mode == ResizeMode::InPlace),
        };
        let ranks_are_ours = max > 1 || !is_rigid;
        let starts_ranks = batch.is_some() || !is_direct && survey.launcher.is_some();
        if !starts_ranks || is_in_place || spec.per_node {
            return Ok(Self { ranks_are_ours, ..Self::default() });
        }
        let once = Self { per_node: true, one_node: true, ranks_are_ours };
        let repeatable = survey.is_repeatable(batch.is_some_and(|it| it.has_a_task_per_gpu));
        match (batch.and_then(|it| it.nodes), repeatable) {
            (Some(1), _) => Ok(Self { ranks_are_ours: !is_rigid, ..once }),
            (_, Ok(())) => Ok(Self { one_node: false, ..once }),
            // They may run side by side, each on some of the GPUs.
            (None, Err(_)) if survey.has_several_launchers => {
                Ok(Self { ranks_are_ours: !is_rigid, ..once })
            }
            (None, Err(_)) => Ok(once),
            (Some(nodes), Err(cause)) => Err(Refusal(format!(
                "a batch file for {nodes} nodes runs on each of them, so besides setting up it \
                 must have one srun or launcher, and {cause}. Submit each stage as a job, as in \
                 `ebbtide submit --gpus {max} -- torchrun train.py`, or add --per-node if the \
                 file may run on each node"
            ))),
        }
    }
}
