//! What a site offers, for setting Ebbtide up and for checking it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Allocation, SlurmError, host_list, tool};

/// A partition that is up.
#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub name: String,
    pub is_default: bool,
    /// `None` without a limit.
    pub time_limit: Option<Duration>,
    /// For each number of GPUs, how many of its nodes have that many.
    pub nodes: BTreeMap<u32, u32>,
}

impl Partition {
    pub async fn list() -> Result<Vec<Self>, SlurmError> {
        let text =
            tool::call("sinfo", &["--noheader", "--exact", "--format=%P|%a|%l|%D|%G"]).await?;
        parse(&text).map_err(|line| SlurmError::Unexpected { tool: "sinfo", text: line.into() })
    }

    pub fn gpus(&self) -> u64 {
        self.nodes.iter().map(|(&gpus, &nodes)| u64::from(gpus) * u64::from(nodes)).sum()
    }
}

impl Allocation {
    /// Runs `argv` once on each of the job's nodes, beside what runs there, and returns its output.
    pub async fn run_everywhere(&self, argv: &[&str]) -> Result<String, SlurmError> {
        let count = self.nodes.len();
        let step = format!(
            "--jobid={} --nodes={count} --ntasks={count} --ntasks-per-node=1 --overlap --gres=none \
             --mem=0 --mpi=none --job-name=ebbtide-doctor",
            self.id
        );
        let arguments: Vec<_> = step.split(' ').chain(argv.iter().copied()).collect();
        tool::call("srun", &arguments).await
    }
}

/// The error is the line that made no sense.
fn parse(text: &str) -> Result<Vec<Partition>, &str> {
    let mut partitions = Vec::<Partition>::new();
    for line in text.lines() {
        let [marked_name, state, limit, count, gres] = line.split('|').collect::<Vec<_>>()[..]
        else {
            return Err(line);
        };
        if state != "up" {
            continue;
        }
        let name = marked_name.trim_end_matches('*');
        let index = partitions.iter().position(|it| it.name == name).unwrap_or_else(|| {
            partitions.push(Partition {
                name: name.into(),
                is_default: name != marked_name,
                time_limit: tool::time_limit(limit),
                nodes: BTreeMap::new(),
            });
            partitions.len() - 1
        });
        let count: u32 = count.parse().map_err(|_| line)?;
        *partitions[index].nodes.entry(gpus(gres)).or_default() += count;
    }
    Ok(partitions)
}

/// Reads `gpu:a100:4(S:0,1),shard:16`. The type may be missing, and so may a count of one.
fn gpus(gres: &str) -> u32 {
    let count = |resource: &str| {
        let mut words = resource.split('(').next()?.split(':');
        (words.next()? == "gpu")
            .then(|| words.next_back().and_then(|it| it.parse().ok()).unwrap_or(1))
    };
    host_list::split_outside('(', ')', gres).filter_map(count).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_are_summed_over_their_kinds_of_node() {
        let partitions = parse(
            "cpu*|up|infinite|100|(null)\n\
             gpu|up|2-00:00:00|10|gpu:a100:4(S:0,1),shard:16\n\
             old|down|30:00|3|gpu:k80:2\n\
             gpu|up|2-00:00:00|2|gpu:8\n",
        )
        .unwrap();
        let [cpu, gpu] = &partitions[..] else { panic!("{partitions:?}") };
        assert_eq!(
            (cpu.name.as_str(), cpu.is_default, cpu.time_limit, cpu.gpus()),
            ("cpu", true, None, 0)
        );
        assert_eq!(
            (gpu.is_default, gpu.time_limit, gpu.gpus()),
            (false, Some(Duration::from_hours(48)), 56)
        );
        assert_eq!(gpu.nodes, [(4, 10), (8, 2)].into());
    }

    #[test]
    fn a_line_of_another_shape_is_named() {
        assert_eq!(parse("gpu up 4"), Err("gpu up 4"));
    }
}
