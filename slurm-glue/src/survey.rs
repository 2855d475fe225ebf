//! What a site offers: its partitions and nodes, from `scontrol show`.

use std::env;
use std::time::Duration;

use itertools::Itertools;

use crate::tool::{self, field};
use crate::{Gres, Partition, Resources, SlurmError, host_list};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub partitions: Vec<Partition>,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub partitions: Vec<String>,
    pub features: Vec<String>,
    /// What jobs can have: without the cores and the memory that are set aside for the system.
    pub cpus: u32,
    pub memory_mib: Option<u64>,
    /// How many it has of each type.
    pub gpus: Vec<(Option<String>, u32)>,
    /// Not down, drained or being powered down. One that is powered off can be woken.
    pub is_available: bool,
}

/// How to ask for some GPUs of one type on one node, and what comes with them.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub gres: Gres,
    /// The feature that stands for the type, where the GRES have none.
    pub constraint: Option<String>,
    /// The GPUs' share of a node, such that each of `nodes` can give it.
    pub share: Resources,
    /// All of the largest node.
    pub most: Resources,
    pub time_limit: Option<Duration>,
    pub nodes: Vec<String>,
}

impl Site {
    pub async fn survey() -> Result<Self, SlurmError> {
        let show =
            async |what| tool::call("scontrol", &["--all", "--oneliner", "show", what]).await;
        Ok(Self::parse(&show("partition").await?, &show("node").await?))
    }

    pub fn parse(partitions: &str, nodes: &str) -> Self {
        Self {
            partitions: partitions.lines().filter_map(Partition::parse).collect(),
            nodes: nodes.lines().filter_map(Node::parse).collect(),
        }
    }

    /// Where a job with this `--partition`, or with none, would go.
    pub fn partitions_meant_by(&self, option: Option<&str>) -> Vec<&Partition> {
        let named = option.map(String::from).or(env::var("SBATCH_PARTITION").ok());
        let is_meant = |partition: &&Partition| match &named {
            Some(names) => names.split(',').contains(&partition.name.as_str()),
            None => partition.is_default,
        };
        self.partitions.iter().filter(is_meant).collect()
    }

    pub fn nodes_of(&self, partition: &Partition) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.partitions.contains(&partition.name))
    }

    /// `sbatch --test-only` refuses a job whose nodes are all unavailable, though sbatch queues it.
    pub fn explains(&self, refusal: &SlurmError, nodes: &[String]) -> bool {
        refusal.to_string().contains("node configuration is not available")
            && !self.nodes.iter().any(|node| node.is_available && nodes.contains(&node.name))
    }

    /// `partitions` is as `--partition` takes them. `None` if no node there has such GPUs.
    pub fn offer(&self, partitions: Option<&str>, gpu_type: &str, gpus: u32) -> Option<Offer> {
        let partitions = self.partitions_meant_by(partitions);
        let is_inside = |node: &&Node| partitions.iter().any(|p| node.partitions.contains(&p.name));
        let inside = self.nodes.iter().filter(is_inside).collect_vec();

        let is_it = |name: &&String| name.eq_ignore_ascii_case(gpu_type);
        let mut types = inside.iter().flat_map(|node| &node.gpus).map(|(name, _)| name);
        let typed = types.clone().flatten().find(is_it).cloned();
        let feature = inside.iter().flat_map(|node| &node.features).find(is_it);
        let has_gres = |node: &Node| !node.gpus.is_empty();
        let gres = match &typed {
            Some(name) => Gres::Typed(name.clone()),
            None if types.any(Option::is_none) => Gres::Untyped,
            None if inside.iter().any(|node| has_gres(node)) => return None,
            None if feature.is_some() || !self.nodes.iter().any(has_gres) => Gres::Unmanaged,
            None => return None,
        };
        let constraint = feature.filter(|_| typed.is_none()).cloned();
        let has_enough = |node: &Node| node.gpus.iter().any(|(t, n)| *t == typed && *n >= gpus);
        let nodes = (inside.into_iter())
            .filter(|node| gres == Gres::Unmanaged || has_enough(node))
            .filter(|node| constraint.as_ref().is_none_or(|it| node.features.contains(it)))
            .collect_vec();
        let shares = || nodes.iter().map(|node| node.share(gpus));
        Some(Offer {
            share: Resources {
                cpus: shares().map(|share| share.cpus).min()?,
                memory_mib: shares().map(|share| share.memory_mib).min()?,
            },
            most: Resources {
                cpus: nodes.iter().map(|node| node.cpus).max(),
                memory_mib: nodes.iter().map(|node| node.memory_mib).max()?,
            },
            time_limit: partitions.iter().filter_map(|partition| partition.time_limit).min(),
            nodes: nodes.iter().map(|node| node.name.clone()).collect(),
            gres,
            constraint,
        })
    }
}

impl Node {
    pub async fn query(name: &str) -> Result<Self, SlurmError> {
        tool::retried(|| async {
            let text =
                tool::call("scontrol", &["--all", "--oneliner", "show", "node", name]).await?;
            let node = text.lines().find_map(Self::parse);
            node.ok_or(SlurmError::Unexpected { tool: "scontrol", text })
        })
        .await
    }

    fn parse(line: &str) -> Option<Self> {
        let list = |key| field(line, key).filter(|&list| list != "(null)").unwrap_or_default();
        let names = |key| list(key).split_terminator(',').map(String::from).collect();
        let number = |key| field(line, key)?.parse::<u64>().ok();
        let memory = number("RealMemory")?.saturating_sub(number("MemSpecLimit").unwrap_or(0));
        Some(Self {
            name: field(line, "NodeName")?.into(),
            partitions: names("Partitions"),
            features: names("AvailableFeatures"),
            cpus: number("CPUEfctv").or(number("CPUTot"))?.try_into().ok()?,
            // 1 is what Slurm shows where nobody has said.
            memory_mib: Some(memory).filter(|&mib| mib > 1),
            gpus: host_list::split_outside('(', ')', list("Gres")).filter_map(gpus).collect(),
            is_available: !(list("State").split('+'))
                .any(|flag| ["DOWN", "DRAIN", "FAIL", "POWERING_DOWN"].contains(&flag)),
        })
    }

    pub fn gpu_count(&self) -> u64 {
        self.gpus.iter().map(|&(_, count)| u64::from(count)).sum()
    }

    fn share(&self, gpus: u32) -> Resources {
        let all = self.gpu_count();
        let part = |whole: u64| whole.saturating_mul(gpus.into()).checked_div(all).unwrap_or(whole);
        Resources {
            cpus: part(self.cpus.into()).max(1).try_into().ok(),
            memory_mib: self.memory_mib.map(part),
        }
    }
}

/// Reads `gpu:a100:4(S:0,1)`. The type may be missing, and so may a count of one.
fn gpus(resource: &str) -> Option<(Option<String>, u32)> {
    let mut words = resource.split('(').next()?.split(':').filter(|&word| word != "no_consume");
    words.next().filter(|&name| name == "gpu")?;
    Some(match (words.next(), words.next()) {
        (Some(name), Some(count)) => (Some(name.into()), count.parse().ok()?),
        (Some(word), None) => word.parse().map_or((Some(word.into()), 1), |count| (None, count)),
        (None, _) => (None, 1),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTITIONS: &str = "Welcome!\n\
        PartitionName=cpu Default=YES MaxTime=UNLIMITED\n\
        PartitionName=gpu Default=NO MaxTime=12:00:00";
    const NODES: &str = "\
        NodeName=c1 CPUTot=8 AvailableFeatures=(null) Gres=(null) RealMemory=900 Partitions=cpu\n\
        NodeName=g1 CPUEfctv=60 CPUTot=64 AvailableFeatures=ib,A100 Gres=gpu:a100:4(S:0,1),shard:8 \
        RealMemory=4400 MemSpecLimit=400 Partitions=gpu,long\n\
        NodeName=g2 CPUTot=96 AvailableFeatures=ib Gres=gpu:a100:8 RealMemory=16000 Partitions=gpu";

    fn offer(nodes: &str, partition: &str) -> Option<Offer> {
        Site::parse(PARTITIONS, nodes).offer(Some(partition), "a100", 2)
    }

    #[test]
    fn gpus_come_with_a_share_that_each_node_can_give() {
        let offer = offer(NODES, "gpu").unwrap();
        assert_eq!((offer.gres, offer.constraint), (Gres::Typed("a100".into()), None));
        assert_eq!(offer.share, Resources { cpus: Some(24), memory_mib: Some(2000) });
        assert_eq!(offer.most, Resources { cpus: Some(96), memory_mib: Some(16000) });
        assert_eq!(offer.time_limit, Some(Duration::from_hours(12)));
    }

    #[test]
    fn a_feature_stands_for_the_type_where_the_gres_have_none_or_there_are_no_gres() {
        for (gres, expected) in [("Gres=gpu:", Gres::Untyped), ("Gres=nic:", Gres::Unmanaged)] {
            let offer = offer(&NODES.replace("Gres=gpu:a100:", gres), "gpu").unwrap();
            assert_eq!((offer.gres, offer.constraint.as_deref()), (expected, Some("A100")));
            assert_eq!(offer.nodes, ["g1"]);
        }
    }

    #[test]
    fn a_partition_without_such_gpus_offers_nothing() {
        assert_eq!(offer(NODES, "cpu"), None);
        assert_eq!(offer(NODES, "nowhere"), None);
        assert_eq!(offer(&NODES.replace("gpu:a100", "gpu:t4"), "gpu"), None);
    }
}
