//! The job that `ebbtide.sbatch` asks for: the manager alone, or nodes that are held.

use std::time::Duration;

use ebbtide_slurm::{Node, Site, batch_script};
use itertools::{Itertools, chain};

use super::gpus;
use super::venue::Venue;
use crate::{output, time};

/// Enough to show a job spanning nodes, and little enough to start soon.
const HELD_NODES: u64 = 2;
const LONGEST_HOLD: Duration = Duration::from_hours(24);
const MANAGER_MIB: u64 = 4096;

pub struct Job {
    purpose: &'static str,
    options: Vec<String>,
    time: Duration,
    /// Where it may run.
    pub nodes: Vec<String>,
    /// For people.
    pub summary: String,
}

impl Job {
    pub fn held(venue: &Venue, nodes: Option<u32>) -> Self {
        let limits = &venue.access.limits;
        let counts = venue.nodes.iter().map(|node| node.gpu_count()).collect_vec();
        let enough = counts.iter().k_largest(nodes.unwrap_or(1) as usize).next_back();
        let usual = gpus::usual_count(&counts).min(enough.copied().unwrap_or(0));
        let gpus = limits.cap("gres/gpu", usual);
        let fitting = venue.nodes.iter().filter(|node| node.gpu_count() >= gpus);
        let fitting = fitting.map(|node| node.name.clone()).collect_vec();
        let affordable = limits.cap("gres/gpu", u64::MAX).checked_div(gpus).unwrap_or(u64::MAX);
        let allowed = limits.cap("node", HELD_NODES).min(affordable).min(fitting.len() as u64);
        let count = nodes.map_or(allowed.max(1), u64::from);
        let gres = if gpus == 0 { "none".into() } else { format!("gpu:{gpus}") };
        // A whole node comes with all of its GPUs, CPUs and memory, which a limit may forbid.
        let cpus = venue.nodes.iter().map(|node| node.cpus.into()).min().unwrap_or(1u64);
        let mib = venue.nodes.iter().filter_map(|node| node.memory_mib).min().unwrap_or(0);
        let each = |resource, whole: u64| limits.cap(resource, whole.saturating_mul(count)) / count;
        let whole = if (gpus, each("cpu", cpus), each("mem", mib)) == (usual, cpus, mib) {
            ["--exclusive".into(), "--mem=0".into()]
        } else {
            let share = |whole: u64| whole.saturating_mul(gpus).checked_div(usual).unwrap_or(whole);
            let (cpus, mib) = (each("cpu", share(cpus)).max(1), each("mem", share(mib)));
            [format!("--cpus-per-task={cpus}"), format!("--mem={mib}M")]
        };
        let shape = [format!("--nodes={count}"), format!("--gres={gres}"), "--no-kill".into()];
        let time = venue.time.min(LONGEST_HOLD);
        Self {
            purpose: "Runs Ebbtide on nodes that it holds.",
            options: chain!(venue.options(), shape, whole).collect(),
            time,
            nodes: fitting,
            summary: format!(
                "It holds {} with {} each in the partition {}, for {}.",
                output::count(count, "node"),
                output::count(gpus, "GPU"),
                venue.partition.name,
                time::rough(time.into()),
            ),
        }
    }

    pub fn script(&self, command: &str) -> String {
        batch_script(self.purpose, &self.options, self.time, command)
    }
}

/// Where the manager runs, and what it takes there.
pub struct Manager<'a> {
    pub venue: &'a Venue<'a>,
    nodes: Vec<&'a Node>,
    cpus: u32,
    memory_mib: Option<u64>,
}

impl<'a> Manager<'a> {
    /// `None` if every job has to take a GPU, or a whole node that has some.
    pub fn place(venues: &'a [Venue<'a>], has_gpus: impl Fn(&Node) -> bool) -> Option<Self> {
        let candidates = venues.iter().filter_map(|venue| {
            let plain = venue.nodes.iter().copied().filter(|node| !has_gpus(node)).collect_vec();
            let is_barred = plain.is_empty() && venue.partition.is_exclusive();
            (!is_barred && !venue.access.limits.demands_a_gpu()).then_some((venue, plain))
        });
        let (venue, plain) = candidates.max_by_key(|(venue, plain)| {
            let takes_little = (!plain.is_empty(), !venue.partition.is_exclusive());
            (venue.drawback().is_none(), takes_little, venue.rank(plain.len() as u64))
        })?;
        let nodes = if plain.is_empty() { venue.nodes.clone() } else { plain };
        let limits = &venue.access.limits;
        let cpus =
            if nodes.iter().all(|it| limits.cap("cpu", it.cpus.into()) >= 4) { 2 } else { 1 };
        let most = limits.cap("mem-per-cpu", MANAGER_MIB / u64::from(cpus)) * u64::from(cpus);
        let memory_mib = nodes.iter().map(|node| node.memory_mib).min().flatten();
        let memory_mib = memory_mib.map(|mib| limits.cap("mem", most.min(mib / 4)).max(1));
        Some(Self { venue, nodes, cpus, memory_mib })
    }

    fn may_run_on(&self, node: &Node) -> bool {
        self.nodes.iter().any(|it| it.name == node.name)
    }

    /// The site without what the manager may take of each node.
    pub fn rest_of(&self, site: &Site) -> Site {
        let mut rest = site.clone();
        for node in rest.nodes.iter_mut().filter(|node| self.may_run_on(node)) {
            node.cpus = node.cpus.saturating_sub(self.cpus);
            let taken = self.memory_mib.unwrap_or(0);
            node.memory_mib = node.memory_mib.map(|mib| mib.saturating_sub(taken).max(1));
        }
        rest
    }

    pub fn job(&self) -> Job {
        let Self { venue, cpus, .. } = self;
        let others = venue.nodes.iter().filter(|node| !self.may_run_on(node));
        let others = others.map(|node| &node.name).join(",");
        let shape = [
            Some("--nodes=1".into()),
            Some(format!("--cpus-per-task={cpus}")),
            self.memory_mib.map(|mib| format!("--mem={mib}M")),
            (!others.is_empty()).then(|| format!("--exclude={others}")),
        ];
        let place = if self.nodes.iter().any(|node| gpus::has_any(node)) {
            "and no GPU of a GPU node, since no ordinary partition has other nodes,"
        } else {
            "of a node without GPUs"
        };
        Job {
            purpose: "Runs Ebbtide's manager, which leases the pools' nodes while there is work.",
            options: chain(venue.options(), shape.into_iter().flatten()).collect(),
            time: venue.time,
            nodes: self.nodes.iter().map(|node| node.name.clone()).collect(),
            summary: format!(
                "The manager takes {} {place} in the partition {}, for {}. A successor then takes \
                 over.",
                output::count(cpus, "CPU"),
                venue.partition.name,
                venue.time_and_cause(),
            ),
        }
    }
}
