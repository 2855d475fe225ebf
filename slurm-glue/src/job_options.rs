//! What the `#SBATCH` lines of a user's batch file ask for.

use std::time::Duration;

use itertools::Itertools;

use crate::batch_script::{script_options, slurm_time};

/// The options that are read, with their short forms.
const KNOWN: [(&str, Option<char>); 18] = [
    ("array", Some('a')),
    ("chdir", Some('D')),
    ("cpus-per-gpu", None),
    ("cpus-per-task", Some('c')),
    ("gpus", Some('G')),
    ("gpus-per-node", None),
    ("gpus-per-task", None),
    ("gres", None),
    ("job-name", Some('J')),
    ("mem", None),
    ("mem-per-cpu", None),
    ("mem-per-gpu", None),
    ("nodes", Some('N')),
    ("ntasks", Some('n')),
    ("ntasks-per-gpu", None),
    ("ntasks-per-node", None),
    ("output", Some('o')),
    ("time", Some('t')),
];

#[derive(Debug, thiserror::Error)]
#[error("cannot read `#SBATCH {0}`")]
pub struct UnreadableOption(String);

#[derive(Debug, Default, PartialEq)]
pub struct JobOptions {
    pub name: Option<String>,
    pub output: Option<String>,
    pub array: Option<String>,
    pub directory: Option<String>,
    pub time: Option<Duration>,
    pub gpu_type: Option<String>,
    /// As they were written.
    pub ignored: Vec<String>,
    nodes: Option<u32>,
    tasks: Option<u32>,
    tasks_per_node: Option<u32>,
    tasks_per_gpu: Option<u32>,
    gpus: Option<u32>,
    gpus_per_node: Option<u32>,
    gpus_per_task: Option<u32>,
    cpus_per_task: Option<u32>,
    cpus_per_gpu: Option<u32>,
    mib_per_node: Option<u64>,
    mib_per_cpu: Option<u64>,
    mib_per_gpu: Option<u64>,
}

impl JobOptions {
    pub fn is_in(script: &str) -> bool {
        !script_options(script).is_empty()
    }

    /// Of two lines for one option the later counts, as it does for sbatch.
    pub fn read(script: &str) -> Result<Self, UnreadableOption> {
        let mut options = Self::default();
        let mut words = script_options(script).into_iter().peekable();
        while let Some(word) = words.next() {
            let (name, attached) = split(&word);
            let detached = words.next_if(|next| attached.is_none() && !next.starts_with('-'));
            let written = [Some(&word), detached.as_ref()].into_iter().flatten().join(" ");
            let value = attached.or(detached.as_deref()).filter(|value| !value.is_empty());
            match name.map_or(Some(false), |name| options.set(name, value?)) {
                Some(true) => {}
                Some(false) => options.ignored.push(written),
                None => return Err(UnreadableOption(written)),
            }
        }
        Ok(options)
    }

    /// Returns whether the option is honoured in full, or `None` if its value makes no sense.
    fn set(&mut self, name: &str, value: &str) -> Option<bool> {
        let count = |text: &str| text.parse::<u16>().ok().filter(|&it| it > 0).map(u32::from);
        match name {
            "array" => self.array = Some(value.into()),
            "chdir" => self.directory = Some(value.into()),
            "job-name" => self.name = Some(value.into()),
            "output" => self.output = Some(value.into()),
            "time" if ["infinite", "unlimited", "-1"].contains(&&*value.to_lowercase()) => {
                self.time = None;
            }
            "time" => self.time = Some(slurm_time(value)?).filter(|time| !time.is_zero()),
            "nodes" => self.nodes = Some(count(value.split('-').next()?)?),
            "ntasks" => self.tasks = Some(count(value)?),
            "ntasks-per-node" => self.tasks_per_node = Some(count(value)?),
            "ntasks-per-gpu" => self.tasks_per_gpu = Some(count(value)?),
            "cpus-per-task" => self.cpus_per_task = Some(count(value)?),
            "cpus-per-gpu" => self.cpus_per_gpu = Some(count(value)?),
            "gpus" => self.gpus = Some(self.typed_count(value)?),
            "gpus-per-node" => self.gpus_per_node = Some(self.typed_count(value)?),
            "gpus-per-task" => self.gpus_per_task = Some(self.typed_count(value)?),
            "gres" => return self.set_gres(value),
            // All of a node's memory, which has no meaning where jobs share nodes.
            "mem" if mib(value)? == 0 => return Some(false),
            "mem" => self.mib_per_node = mib(value),
            "mem-per-cpu" => self.mib_per_cpu = Some(mib(value)?),
            "mem-per-gpu" => self.mib_per_gpu = Some(mib(value)?),
            _ => return Some(false),
        }
        Some(true)
    }

    fn set_gres(&mut self, list: &str) -> Option<bool> {
        for entry in list.split(',') {
            match entry.trim_start_matches("gres/").split_once(':').unwrap_or((entry, "1")) {
                ("gpu", count) => self.gpus_per_node = Some(self.typed_count(count)?),
                _ => self.ignored.push(format!("--gres={entry}")),
            }
        }
        Some(true)
    }

    /// `COUNT`, `TYPE:COUNT` or `TYPE`.
    fn typed_count(&mut self, text: &str) -> Option<u32> {
        let (gpu_type, count) = match text.split_once(':') {
            Some((gpu_type, count)) => (Some(gpu_type), count),
            None if text.contains(char::is_alphabetic) => (Some(text), "1"),
            None => (None, text),
        };
        self.gpu_type = gpu_type.map(String::from);
        count.parse::<u16>().ok().map(u32::from)
    }

    pub fn nodes(&self) -> u32 {
        let implied = self.tasks.zip(self.tasks_per_node).map(|(all, each)| all.div_ceil(each));
        let by_gpus = self.gpus.zip(self.gpus_per_node.filter(|&each| each > 0));
        self.nodes.or(implied).or(by_gpus.map(|(all, each)| all.div_ceil(each))).unwrap_or(1).max(1)
    }

    /// Whether it gives only a total of GPUs, which Slurm may spread over any number of nodes.
    pub fn leaves_nodes_open(&self) -> bool {
        self.nodes.or(self.gpus_per_node).or(self.tasks_per_node).is_none()
    }

    /// `None` if the file does not say. Slurm then runs one on each node.
    pub fn tasks(&self) -> Option<u32> {
        let by_nodes = self.tasks_per_node.map(|each| each * self.nodes());
        let by_gpus = || Some(self.tasks_per_gpu?.saturating_mul(self.gpus_without_tasks()?));
        let by_share = || self.gpus_without_tasks()?.checked_div(self.gpus_per_task?);
        self.tasks.or(by_nodes).or_else(by_gpus).or_else(by_share).filter(|&tasks| tasks > 0)
    }

    fn gpus_without_tasks(&self) -> Option<u32> {
        self.gpus.or(self.gpus_per_node.map(|each| each * self.nodes()))
    }

    pub fn gpus(&self) -> u32 {
        let by_tasks = || Some(self.gpus_per_task?.saturating_mul(self.tasks_or_nodes()));
        self.gpus_without_tasks().or_else(by_tasks).unwrap_or(0)
    }

    pub fn tasks_or_nodes(&self) -> u32 {
        self.tasks().unwrap_or(self.nodes())
    }

    /// For the whole job, if it has `gpus` in all.
    pub fn cpus(&self, gpus: u32) -> Option<u64> {
        let by_gpus = self.cpus_per_gpu.map(|each| u64::from(each) * u64::from(gpus));
        let each = self.cpus_per_task.or(self.tasks().map(|_| 1));
        by_gpus.or(each.map(|each| u64::from(each) * u64::from(self.tasks_or_nodes())))
    }

    /// For the whole job, if it has `gpus` in all.
    pub fn memory_mib(&self, gpus: u32) -> Option<u64> {
        let cpus = self.cpus(gpus).unwrap_or(self.nodes().into());
        let ways = [
            (self.mib_per_node, self.nodes().into()),
            (self.mib_per_gpu, gpus.into()),
            (self.mib_per_cpu, cpus),
        ];
        ways.into_iter().find_map(|(each, count)| Some(each?.saturating_mul(count)))
    }

    /// Those of sbatch's variables that only repeat an option.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let values = [
            ("SLURM_CPUS_PER_TASK", self.cpus_per_task.map(u64::from)),
            ("SLURM_CPUS_PER_GPU", self.cpus_per_gpu.map(u64::from)),
            ("SLURM_GPUS_PER_TASK", self.gpus_per_task.map(u64::from)),
            ("SLURM_MEM_PER_NODE", self.mib_per_node),
            ("SLURM_MEM_PER_CPU", self.mib_per_cpu),
            ("SLURM_MEM_PER_GPU", self.mib_per_gpu),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name.into(), value?.to_string())))
    }
}

/// An option's full name, if it is one that is read, and the value that is part of the word.
fn split(word: &str) -> (Option<&'static str>, Option<&str>) {
    if let Some(long) = word.strip_prefix("--") {
        let (given, value) = long.split_once('=').map_or((long, None), |(a, b)| (a, Some(b)));
        let given = if given == "tasks-per-node" { "ntasks-per-node" } else { given };
        let names = KNOWN.into_iter().map(|(name, _)| name);
        // sbatch takes any abbreviation that is not ambiguous.
        let abbreviated = names.clone().filter(|name| name.starts_with(given)).exactly_one().ok();
        return (names.clone().find(|&name| name == given).or(abbreviated), value);
    }
    let mut letters = word.chars();
    let letter = letters.next().filter(|&it| it == '-').and(letters.next());
    let known = KNOWN.into_iter().find(|(_, short)| short.is_some() && *short == letter);
    (known.map(|(name, _)| name), Some(letters.as_str()).filter(|value| !value.is_empty()))
}

fn mib(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|it: char| it.is_ascii_digit());
    let number = u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?);
    match unit.to_ascii_uppercase().trim_end_matches('B') {
        "K" => Some(number.div_ceil(1024)),
        "" | "M" => Some(number),
        "G" => Some(number << 10),
        "T" => Some(number << 20),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &str) -> Result<JobOptions, UnreadableOption> {
        JobOptions::read(&lines.split(';').map(|line| format!("#SBATCH {line}\n")).join(""))
    }

    #[test]
    fn totals_follow_from_each_way_to_ask() {
        for (lines, nodes, gpus, cpus, memory) in [
            ("--gres=gpu:2;-c8;--mem=32G", 1, 2, Some(8), Some(32768)),
            (
                "-N 2 --gpus-per-node=a100:4;--cpus-per-gpu 3;--mem-per-cpu=2gb",
                2,
                8,
                Some(24),
                Some(49152),
            ),
            (
                "--nodes=2-4;--ntasks-per-node=2;--gpus-per-task=1;--mem=100",
                2,
                4,
                Some(4),
                Some(200),
            ),
            ("-n 8;--tasks-per-node=4;--gres=gpu;--cpus-per-task=2", 2, 2, Some(16), None),
            ("-G 1;-G 3;--mem-per-gpu=1T", 1, 3, None, Some(3 << 20)),
            ("--gres=gpu:v100;--ntasks-per-gpu=2", 1, 1, Some(2), None),
            ("-J x", 1, 0, None, None),
        ] {
            let it = read(lines).unwrap();
            let found = (it.nodes(), it.gpus(), it.cpus(gpus), it.memory_mib(gpus));
            assert_eq!(found, (nodes, gpus, cpus, memory), "{lines}");
        }
    }

    #[test]
    fn what_is_not_honoured_is_listed_as_it_was_written() {
        let lines = "-p gpu --exclusive --job \"a #b\" # why;--gres=tmp:9G,gpu:h100:1;--mem=0;\
                     --time-min=5 -e err --out=o#1;-t 1-0";
        let options = read(lines).unwrap();
        let ignored = "-p gpu|--exclusive|--gres=tmp:9G|--mem=0|--time-min=5|-e err";
        assert_eq!(options.ignored.join("|"), ignored);
        let texts = [options.name, options.gpu_type, options.output].map(Option::unwrap);
        assert_eq!(texts, ["a #b", "h100", "o"]);
        assert_eq!(options.time, Some(Duration::from_hours(24)));
    }

    #[test]
    fn a_value_that_makes_no_sense_is_refused_with_its_line() {
        for line in ["--mem=1.5G", "-c 0", "--time=2h", "-t 1:2:3:4", "-N$N", "-o", "-G a:-1"] {
            assert!(read(line).unwrap_err().to_string().contains(line), "{line}");
        }
    }
}
