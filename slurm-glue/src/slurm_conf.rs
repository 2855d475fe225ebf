//! The site's settings, from `scontrol show config`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;

use crate::{Access, Partition, Site, SlurmError, tool};

#[derive(Debug, Default)]
pub struct SlurmConf(BTreeMap<String, String>);

impl SlurmConf {
    pub async fn query() -> Result<Self, SlurmError> {
        Ok(Self::parse(&tool::call("scontrol", &["show", "config"]).await?))
    }

    fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_lowercase(), value.trim().into())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.0.get(&key.to_lowercase())?;
        Some(value.as_str()).filter(|value| !["", "(null)"].contains(value))
    }

    pub fn mentions(&self, key: &str, word: &str) -> bool {
        self.get(key).is_some_and(|value| value.to_lowercase().contains(word))
    }

    /// For how long a node of `partition` idles before Slurm powers it off, if it ever does.
    pub fn suspend_time(&self, partition: &Partition) -> Option<Duration> {
        let spared = self.get("SuspendExcParts").unwrap_or_default();
        self.get("SuspendProgram").filter(|_| !spared.split(',').contains(&*partition.name))?;
        self.seconds(partition, "SuspendTime")
    }

    /// The longest that a node of `partition` may take to power up, if it is ever off.
    pub fn power_up_time(&self, partition: &Partition) -> Option<Duration> {
        self.suspend_time(partition).and(self.seconds(partition, "ResumeTimeout"))
    }

    fn seconds(&self, partition: &Partition, key: &str) -> Option<Duration> {
        let number = partition.get(key).or(self.get(key))?.split(' ').next()?;
        Some(Duration::from_secs(number.parse::<u32>().ok()?.into()))
    }

    /// Whether other jobs can take the nodes of one that has this access to `partition`.
    pub fn preempts(&self, site: &Site, partition: &Partition, access: &Access) -> bool {
        if self.mentions("PreemptType", "qos") {
            return access.has_preemptible_qos;
        }
        let is_above = |other: &&Partition| other.priority_tier() > partition.priority_tier();
        let shares_nodes = |other: &Partition| {
            site.nodes_of(partition).any(|node| node.partitions.contains(&other.name))
        };
        partition.get("PreemptMode").is_some_and(|mode| !["OFF", "GANG"].contains(&mode))
            && site.partitions.iter().filter(is_above).any(shares_nodes)
    }

    /// `scontrol` does not show this key of cgroup.conf, which lies beside slurm.conf.
    pub fn signals_child_processes(&self) -> bool {
        let file = self.get("SLURM_CONF").map(|path| Path::new(path).with_file_name("cgroup.conf"));
        let text = file.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let cgroups = Self::parse(&text.lines().filter_map(|it| it.split('#').next()).join("\n"));
        self.mentions("ProctrackType", "cgroup")
            && ["yes", "true"].iter().any(|on| cgroups.mentions("SignalChildrenProcesses", on))
    }
}
