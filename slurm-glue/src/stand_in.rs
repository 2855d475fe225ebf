//! What a user's batch file finds in place of Slurm when Ebbtide runs it.

use itertools::Itertools;

/// A shell script that does what each of [`STAND_IN_NAMES`] can do for such a job.
pub const STAND_IN: &str = include_str!("stand-in.sh");
pub const STAND_IN_NAMES: [&str; 3] = ["srun", "scontrol", "scancel"];

/// What follows `SLURM_` in the variables that a batch file gets wherever it would from Slurm.
const VARIABLES: &str = "ARRAY_JOB_ID ARRAY_TASK_COUNT ARRAY_TASK_ID ARRAY_TASK_MAX ARRAY_TASK_MIN \
    ARRAY_TASK_STEP CPUS_ON_NODE CPUS_PER_GPU CPUS_PER_TASK GPUS GPUS_ON_NODE GPUS_PER_NODE \
    GPUS_PER_TASK JOBID JOB_CPUS_PER_NODE JOB_ID JOB_NAME JOB_NODELIST JOB_NUM_NODES JOB_USER LOCALID \
    MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE NNODES NODEID NODELIST NPROCS NTASKS NTASKS_PER_NODE PROCID \
    RESTART_COUNT STEP_ID STEP_NODELIST STEP_NUM_TASKS SUBMIT_DIR TASKS_PER_NODE";

pub fn has_stand_in(variable: &str) -> bool {
    let is_listed = |name| VARIABLES.split_whitespace().contains(&name);
    variable == "SLURMD_NODENAME" || variable.strip_prefix("SLURM_").is_some_and(is_listed)
}

/// One node's part of the job.
pub struct BatchJob<'a> {
    pub id: u64,
    pub name: &'a str,
    pub restart_count: u32,
    pub node: u32,
    pub node_name: &'a str,
    pub nodes: u32,
    /// The first node's host. Scripts read the list of nodes for that, so it is the whole list.
    pub master: &'a str,
    pub may_span_nodes: bool,
    pub cpus_on_node: u32,
    /// Here, and in all.
    pub gpus: Option<(u32, u32)>,
    pub first_task: u32,
    pub first_local_task: u32,
    /// Those that a bare srun starts here.
    pub tasks: u32,
    pub all_tasks: u32,
    /// Slurm sets `SLURM_NTASKS` only then, and Lightning takes it to mean that srun starts ranks.
    pub names_tasks: bool,
}

impl BatchJob<'_> {
    /// sbatch's variables, and the stand-in's own.
    pub fn variables(&self) -> Vec<(String, String)> {
        let Self { tasks, all_tasks, may_span_nodes, master, .. } = self;
        let number = |value: u32| Some(value.to_string());
        let named = |value: u32| number(value).filter(|_| self.names_tasks);
        let values = [
            ("EBBTIDE_TASKS", Some(format!("{tasks} {all_tasks} {may_span_nodes} {master}"))),
            ("SLURM_JOB_ID SLURM_JOBID", Some(self.id.to_string())),
            ("SLURM_JOB_NAME", Some(self.name.into())),
            ("SLURM_RESTART_COUNT", number(self.restart_count).filter(|count| count != "0")),
            ("SLURM_JOB_NODELIST SLURM_NODELIST", Some((*master).into())),
            ("SLURM_JOB_NUM_NODES SLURM_NNODES", number(self.nodes)),
            ("SLURMD_NODENAME", Some(self.node_name.into())),
            ("SLURM_NODEID", number(self.node)),
            ("SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE", number(self.cpus_on_node)),
            ("SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE", self.gpus.and_then(|it| number(it.0))),
            ("SLURM_GPUS", self.gpus.and_then(|it| number(it.1))),
            ("SLURM_PROCID", number(self.first_task)),
            ("SLURM_LOCALID", number(self.first_local_task)),
            ("SLURM_TASKS_PER_NODE", number(*tasks)),
            ("SLURM_NTASKS SLURM_NPROCS", named(*all_tasks)),
            ("SLURM_NTASKS_PER_NODE", named(*tasks)),
        ];
        let set = values.into_iter().filter_map(|(names, value)| Some((names, value?)));
        set.flat_map(|(names, value)| names.split(' ').map(move |it| (it.into(), value.clone())))
            .collect()
    }
}

/// Those of sbatch's variables that are the same in all of an array. `indices` rise.
pub fn array_variables(indices: &[u32]) -> impl Iterator<Item = (String, String)> {
    let step = indices.windows(2).map(|pair| pair[1] - pair[0]).all_equal_value().unwrap_or(1);
    let values = [
        ("COUNT", Some(indices.len() as u32)),
        ("MIN", indices.first().copied()),
        ("MAX", indices.last().copied()),
        ("STEP", Some(step)),
    ];
    let named = |(name, value): (_, Option<u32>)| {
        Some((format!("SLURM_ARRAY_TASK_{name}"), value?.to_string()))
    };
    values.into_iter().filter_map(named)
}

pub fn member_variables(array: u64, index: u32) -> [(String, String); 2] {
    [
        ("SLURM_ARRAY_JOB_ID".into(), array.to_string()),
        ("SLURM_ARRAY_TASK_ID".into(), index.to_string()),
    ]
}
