//! What is stored of a prepared command, and how it becomes one worker's launch.

use std::collections::BTreeMap;

use ebbtide_proto::v1;
use ebbtide_slurm::{BatchJob, array_variables, fill_file_pattern, member_variables};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Layout;
use crate::batch::BatchFile;
use crate::bundle::{Bundle, PROGRAMS, SCRIPT};
use crate::launchers::Survey;
use crate::placeholders::{self, Placeholder};
use crate::script::Script;

/// torchrun's variables that tell a process its place in the job.
const RANK_VARIABLES: [&str; 7] = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
];
/// `python/_ebbtide_launchers.py` reads this.
const RANKS: &str = "EBBTIDE_RANKS";

/// Stored with the job. The default is that of a job from before there were bundles.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The name of its bundle's folder.
    pub bundle: Option<String>,
    /// These words take the place of the command's first `replaced`.
    interpreter: Vec<String>,
    replaced: usize,
    /// Launchers start as many ranks as their own options say.
    keeps_launchers: bool,
    /// A script that starts its ranks itself is not one of them, and must not pass for one.
    withheld: Vec<String>,
    batch: Option<Batch>,
    /// What all members of its array are told.
    array_variables: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Batch {
    /// How many tasks a bare srun starts in each worker. `None` is one for each GPU.
    tasks: Option<u32>,
    names_tasks: bool,
    may_span_nodes: bool,
    variables: BTreeMap<String, String>,
}

/// One start of one worker.
pub struct Start<'a> {
    pub job: u64,
    /// The id of the job's array, and its index.
    pub member: Option<(u64, u32)>,
    pub name: &'a str,
    pub is_rigid: bool,
    pub restart_count: u32,
    pub size: u32,
    /// The worker's first rank, that rank's number on its node, and how many ranks it has.
    pub rank: u32,
    pub local_rank: u32,
    pub ranks: u32,
    /// Its node's number in the job, and how many nodes the job has.
    pub node: u32,
    pub nodes: u32,
    pub node_name: &'a str,
    pub master: &'a str,
    pub cpus_per_rank: f64,
}

impl Setup {
    pub(crate) fn new(
        bundle: &Bundle,
        script: Option<&Script>,
        batch: Option<&BatchFile>,
        survey: &Survey,
        layout: Layout,
    ) -> Self {
        let mut setup = Self {
            bundle: Some(bundle.name().into()),
            keeps_launchers: (batch.is_some() || layout.one_node) && !layout.ranks_are_ours,
            ..Self::default()
        };
        let Some(script) = script else { return setup };
        if layout.per_node {
            let words = script.text.split(|it| !crate::words::is_in_name(it)).collect_vec();
            let unused = RANK_VARIABLES.into_iter().filter(|name| !words.contains(name));
            setup.withheld = unused.map(String::from).collect();
        }
        if let Some(file) = script.file.as_ref().filter(|it| it.is_copied || batch.is_some()) {
            (setup.interpreter, setup.replaced) = (script.interpreter.clone(), file.position);
            if file.is_copied {
                setup.interpreter.extend(["-c".into(), run_copy(batch.is_some())]);
            }
        }
        setup.batch = batch.map(|file| Batch {
            tasks: match layout.ranks_are_ours && survey.launcher.is_some() {
                true => Some(1),
                false if file.has_a_task_per_gpu => None,
                false => file.tasks.filter(|_| layout.one_node).or(Some(1)),
            },
            names_tasks: file.tasks.is_some(),
            may_span_nodes: !layout.one_node,
            variables: file.variables.clone(),
        });
        setup
    }

    /// Any script gets Slurm's variables for an array, since it may have had `sbatch --array`.
    pub fn set_array(&mut self, indices: &[u32]) {
        self.array_variables = array_variables(indices).collect();
    }

    /// `launch` holds the command and the output file as submitted, and torchrun's variables.
    pub fn apply(&self, launch: &mut v1::Launch, start: &Start) {
        let v1::Launch { command: Some(command), variables, output_file, .. } = launch else {
            return;
        };
        let mut values = vec![
            (Placeholder::SIZE, start.size.into()),
            (Placeholder::RESTART_COUNT, start.restart_count.into()),
        ];
        values.extend(start.member.map(|(_, index)| (Placeholder::INDEX, index.into())));
        let argv = placeholders::fill(&command.argv, &values).into_iter().skip(self.replaced);
        command.argv = self.interpreter.iter().cloned().chain(argv).collect();
        let file = placeholders::fill(std::slice::from_ref(output_file), &values).concat();
        *output_file = fill_file_pattern(&file, |letter| match letter {
            'j' | 'J' => Some(start.job.to_string()),
            'A' => Some(start.member.map_or(start.job, |(array, _)| array).to_string()),
            'a' => start.member.map(|(_, index)| index.to_string()),
            'x' => Some(start.name.into()),
            't' => Some(start.rank.to_string()),
            'n' => Some(start.node.to_string()),
            'N' => Some(start.node_name.into()),
            'u' => command.environment.get("USER").cloned(),
            _ => None,
        });

        if !self.keeps_launchers && (start.size > 1 || !start.is_rigid) {
            let names = RANK_VARIABLES.into_iter().chain(["MASTER_ADDR", "MASTER_PORT"]);
            let pairs = names.filter_map(|name| Some(format!("{name}={}", variables.get(name)?)));
            let ranks = format!("COUNT={} {}", start.ranks, pairs.format(" "));
            variables.insert(RANKS.into(), ranks);
        }
        for name in &self.withheld {
            variables.remove(name);
            command.environment.remove(name);
        }
        if let Some((array, index)) = start.member {
            variables.extend(self.array_variables.clone());
            variables.extend(member_variables(array, index));
        }
        if let Some(batch) = &self.batch {
            variables.extend(batch.variables.clone());
            variables.extend(batch.job(start, !launch.own_devices.is_empty()).variables());
        }
    }
}

impl Batch {
    fn job<'a>(&self, start: &'a Start, has_gpus: bool) -> BatchJob<'a> {
        let (first_task, tasks, all_tasks) = match self.tasks {
            None => (start.rank, start.ranks, start.size),
            Some(tasks) => (start.node * tasks, tasks, start.nodes * tasks),
        };
        BatchJob {
            id: start.job,
            name: start.name,
            restart_count: start.restart_count,
            node: start.node,
            node_name: start.node_name,
            nodes: start.nodes,
            master: start.master,
            may_span_nodes: self.may_span_nodes,
            cpus_on_node: (start.cpus_per_rank * f64::from(start.ranks)).round().max(1.0) as u32,
            gpus: has_gpus.then_some((start.ranks, start.size)),
            first_task,
            first_local_task: start.local_rank,
            tasks,
            all_tasks,
            names_tasks: self.names_tasks,
        }
    }
}

/// A line of shell that runs the bundle's copy of the script, with `$0` and the arguments as given.
fn run_copy(is_batch_file: bool) -> String {
    let stand_ins =
        format!(r#"export PATH="$EBBTIDE_BUNDLE/{PROGRAMS}:$PATH" EBBTIDE_SCRIPT_PID=$$; "#);
    let first = if is_batch_file { stand_ins.as_str() } else { "" };
    format!(r#"{first}eval "$(cat "$EBBTIDE_BUNDLE/{SCRIPT}" || echo exit 126)""#)
}

/// A job may submit another, which must not run with the first one's bundle or ranks.
pub fn forget_parent_job(environment: &mut BTreeMap<String, String>) {
    let Some(bundle) = environment.remove("EBBTIDE_BUNDLE") else { return };
    for name in [RANKS, "EBBTIDE_TASK", "EBBTIDE_TASKS", "EBBTIDE_SCRIPT_PID"] {
        environment.remove(name);
    }
    for name in ["PATH", "PYTHONPATH"] {
        if let Some(list) = environment.get_mut(name) {
            *list = list.split(':').filter(|entry| !entry.starts_with(&bundle)).join(":");
        }
    }
}
