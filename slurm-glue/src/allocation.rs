//! What a job holds, from `scontrol show job --details`.
//!
//! The environment describes only the node that a process runs on, and lacks the GPUs' types.

use std::time::{Duration, SystemTime};

use crate::tool::{self, field};
use crate::{SlurmError, SlurmJobId, host_list, option_value, script_options};

/// Slurm sends a job's `--signal` up to this much early. It is also the lead if none is given.
const SIGNAL_EARLINESS: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub id: SlurmJobId,
    /// Without those that have failed or been given back.
    pub nodes: Vec<Grant>,
    /// Where the batch script runs. `None` for a job from `salloc`, which has none.
    pub batch_host: Option<String>,
    /// `None` without a time limit.
    pub ends_at: Option<SystemTime>,
}

/// What the job holds on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub node: String,
    pub cpus: u32,
    /// `None` at a site that does not hand out memory.
    pub memory_mib: Option<u64>,
    /// In the order of their indices.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// Among all GPUs of the node.
    pub index: u64,
    pub gpu_type: Option<String>,
}

impl Allocation {
    pub async fn query(id: SlurmJobId) -> Result<Self, SlurmError> {
        let arguments = ["--details", "show", "job", &id.to_string()];
        let text = match tool::call("scontrol", &arguments).await {
            // The details need the nodes' records. Where those are private, Slurm 22.05 crashes.
            Err(error) if error.is_crash() || error.is_denial() => {
                tool::call("scontrol", &arguments[1..]).await?
            }
            answer => answer?,
        };
        Self::parse(id, &text)
            .map_err(|text| SlurmError::Unexpected { tool: "scontrol", text: text.into() })
    }

    /// Tries again for most of a minute.
    pub async fn query_at_start(id: SlurmJobId) -> Result<Self, SlurmError> {
        tool::retried(|| Self::query(id)).await
    }

    pub async fn cancel(&self) -> Result<(), SlurmError> {
        tool::call("scancel", &["--quiet", &self.id.to_string()]).await.map(drop)
    }

    /// How long before the time limit the script's `--signal` may come, if it has one.
    pub async fn signal_lead(id: SlurmJobId) -> Result<Option<Duration>, SlurmError> {
        let arguments = ["write", "batch_script", &id.to_string(), "-"];
        Ok(signal_lead(&tool::call("scontrol", &arguments).await?))
    }

    pub fn grant_on(&self, node: &str) -> Option<&Grant> {
        self.nodes.iter().find(|grant| grant.node == node)
    }

    /// With `--no-kill`, a job whose batch host has failed runs on without its script.
    pub fn has_lost_its_script(&self) -> bool {
        self.batch_host.as_ref().is_some_and(|host| self.grant_on(host).is_none())
    }

    /// The error is the text that made no sense.
    fn parse(id: SlurmJobId, text: &str) -> Result<Self, &str> {
        // Asked for an array's first id, scontrol shows all its jobs.
        let head = format!("JobId={id} ");
        let mut lines = text.lines().skip_while(|line| !line.starts_with(&head));
        // The first line ends in the job's name, which is free text.
        lines.next().ok_or(text)?;
        let lines = lines.take_while(|line| !line.starts_with("JobId="));
        let find = |key| lines.clone().find_map(|line| field(line, key));

        let held = find("NodeList").filter(|&list| list != "(null)").unwrap_or_default();
        let held = host_list::names(held).ok_or(held)?;
        let mut nodes = Vec::new();
        for line in lines.clone().map(str::trim).filter(|line| line.starts_with("Nodes=")) {
            nodes.extend(grants(line).ok_or(line)?);
        }
        if nodes.is_empty() {
            nodes = even_shares(&held, find).unwrap_or_default();
        }
        nodes.retain(|grant| held.contains(&grant.node));

        // For a job without a limit, Slurm shows an end a year ahead.
        let end = find("EndTime").filter(|_| find("TimeLimit") != Some("UNLIMITED"));
        Ok(Self {
            id,
            nodes,
            batch_host: find("BatchHost")
                .filter(|_| find("BatchFlag") != Some("0"))
                .map(Into::into),
            ends_at: end.and_then(tool::time),
        })
    }
}

fn signal_lead(script: &str) -> Option<Duration> {
    let lead = match option_value(&script_options(script), "--signal", None)?.split_once('@') {
        Some((_, seconds)) => Duration::from_secs(seconds.parse::<u16>().ok()?.into()),
        None => SIGNAL_EARLINESS,
    };
    Some(lead + SIGNAL_EARLINESS)
}

/// Reads a line such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=4000 GRES=gpu:v100:2(IDX:0-1)`.
fn grants(line: &str) -> Option<Vec<Grant>> {
    let cpus = host_list::numbers(field(line, "CPU_IDs")?)?.len().try_into().ok()?;
    let memory_mib = Some(field(line, "Mem")?.parse().ok()?).filter(|&mib| mib > 0);
    let mut gpus = Vec::new();
    for resource in host_list::split_outside('(', ')', field(line, "GRES").unwrap_or_default()) {
        if resource.split([':', '(']).next() == Some("gpu") {
            gpus.extend(gpus_of(resource)?);
        }
    }
    gpus.sort_by_key(|gpu| gpu.index);
    let grant = |node| Grant { node, cpus, memory_mib, gpus: gpus.clone() };
    Some(host_list::names(field(line, "Nodes")?)?.into_iter().map(grant).collect())
}

/// For a listing without details, which has only the job's totals and what it asked for.
fn even_shares<'a>(
    nodes: &[String],
    find: impl Fn(&'static str) -> Option<&'a str>,
) -> Option<Vec<Grant>> {
    let count = u32::try_from(nodes.len()).ok().filter(|&count| count > 0)?;
    let cpus = find("NumCPUs")?.parse::<u32>().ok()? / count;
    let mib = |key| {
        let (number, unit) = find(key)?.split_at_checked(find(key)?.len().checked_sub(1)?)?;
        Some((number.parse::<f64>().ok()? * 1024f64.powi("MGT".find(unit)? as i32)) as u64)
    };
    let memory_mib = mib("MinMemoryNode").or(mib("MinMemoryCPU").map(|it| it * u64::from(cpus)));
    let asked = |key| {
        // Such as `gres:gpu:a100:2`, or `gres/gpu=2` in later releases.
        let resource = find(key)?.split(',').find_map(|it| it.get(5..)?.strip_prefix("gpu"))?;
        let gpus = gpus_of(&format!("gpu{}", resource.replace('=', ":")));
        gpus.or_else(|| gpus_of(&format!("gpu{resource}:1")))
    };
    let of_job = || asked("TresPerJob").map(|all| all[..all.len() / nodes.len()].to_vec());
    let gpus = asked("TresPerNode").or_else(of_job).unwrap_or_default();
    let grant = |node: &String| Grant { node: node.clone(), cpus, memory_mib, gpus: gpus.clone() };
    Some(nodes.iter().map(grant).collect())
}

/// Reads `gpu:a100:2(IDX:0,3)`. The type may be missing, and so may the count or the indices.
fn gpus_of(resource: &str) -> Option<Vec<Gpu>> {
    let resource = resource.replace(":(null)", "");
    let (name, detail) = resource.split_once('(').unwrap_or((&resource, ""));
    let (gpu_type, count) = match name.split(':').collect::<Vec<_>>()[1..] {
        [gpu_type, count] => (Some(gpu_type), count.parse::<u16>().ok()),
        [count] if count.parse::<u16>().is_ok() => (None, count.parse().ok()),
        [gpu_type] => (Some(gpu_type), None),
        _ => (None, None),
    };
    let indices = match detail.trim_end_matches(')').split_once(':') {
        Some(("IDX", "" | "N/A")) => Vec::new(),
        Some(("IDX", indices)) => host_list::numbers(indices)?,
        Some(("CNT", count)) => (0..count.parse::<u16>().ok()?.into()).collect(),
        _ => (0..count?.into()).collect(),
    };
    Some(
        indices
            .into_iter()
            .map(|index| Gpu { index, gpu_type: gpu_type.map(Into::into) })
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: &str = "\
JobId=7 JobName=a name with BatchHost=x NodeList=y
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:03 TimeLimit=00:10:00 TimeMin=N/A
   StartTime=1798183216 EndTime=1798183816 Deadline=N/A
   ReqNodeList=(null) ExcNodeList=(null)
   NodeList=n[1-3]
   BatchHost=n1
   NumNodes=3 NumCPUs=10 NumTasks=3 CPUs/Task=2 ReqB:S:C:T=0:0:*:*
   JOB_GRES=gpu:v100:4
     Nodes=n[1-2] CPU_IDs=0-1,8-9 Mem=8000 GRES=gpu:v100:2(IDX:0,3)
     Nodes=n3 CPU_IDs=0-1 Mem=0 GRES=
   MinCPUsNode=2 MinMemoryCPU=500M MinTmpDiskNode=0
";

    fn parse(text: &str) -> Allocation {
        Allocation::parse(SlurmJobId(7), text).unwrap()
    }

    #[test]
    fn without_details_each_node_has_an_even_share() {
        let share = |memory: &str, gpus: &str| {
            let head = "JobId=7 JobName=x\n NodeList=n[1-2]\n NumNodes=2 NumCPUs=8";
            let Grant { cpus, memory_mib, gpus, .. } =
                parse(&format!("{head}\n {memory}\n {gpus}")).nodes.remove(1);
            (cpus, memory_mib, gpus.len(), gpus.first().and_then(|gpu| gpu.gpu_type.clone()))
        };
        let a100 = || Some("a100".into());
        assert_eq!(share("MinMemoryNode=0", "Power="), (4, None, 0, None));
        assert_eq!(
            share("MinMemoryNode=1.50G", "TresPerNode=gres:gpu:a100:2"),
            (4, Some(1536), 2, a100())
        );
        assert_eq!(share("MinMemoryCPU=500M", "TresPerJob=gres/gpu=6"), (4, Some(2000), 3, None));
        assert_eq!(share("", "TresPerNode=gres/gpu:a100"), (4, None, 1, a100()));
    }

    #[test]
    fn each_node_has_its_own_grant() {
        let job = parse(JOB);
        let v100 = |index| Gpu { index, gpu_type: Some("v100".into()) };
        let gpus = vec![v100(0), v100(3)];
        assert_eq!(
            job.nodes[1],
            Grant { node: "n2".into(), cpus: 4, memory_mib: Some(8000), gpus }
        );
        assert_eq!(
            job.nodes[2],
            Grant { node: "n3".into(), cpus: 2, memory_mib: None, gpus: vec![] }
        );
        assert_eq!(job.ends_at, Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_183_816)));
    }

    #[test]
    fn gpus_are_read_with_or_without_a_type_and_among_other_resources() {
        for (resources, expected) in [
            ("gpu:2(IDX:0-1)", "0 1"),
            ("gpu:(null):1(IDX:2)", "2"),
            ("gpu(IDX:1)", "1"),
            ("gpu:3090:1(IDX:1)", "1=3090"),
            ("gpu:v100(CNT:2)", "0=v100 1=v100"),
            ("gpu:a100:0(IDX:N/A)", ""),
            (
                "gpu:t4:1(IDX:2),gpumem:8G,gpu:1g.5gb:2(IDX:0,1),shard:0(0/4,0/4)",
                "0=1g.5gb 1=1g.5gb 2=t4",
            ),
        ] {
            let job = parse(&JOB.replace("gpu:v100:2(IDX:0,3)", resources));
            let show = |gpu: &Gpu| match &gpu.gpu_type {
                Some(gpu_type) => format!("{}={gpu_type}", gpu.index),
                None => gpu.index.to_string(),
            };
            assert_eq!(job.nodes[0].gpus.iter().map(show).collect::<Vec<_>>().join(" "), expected);
        }
    }

    #[test]
    fn a_job_without_a_time_limit_has_no_end() {
        assert_eq!(parse(&JOB.replace("00:10:00", "UNLIMITED")).ends_at, None);
    }

    #[test]
    fn only_a_batch_job_without_its_first_node_has_lost_its_script() {
        let bereft = JOB.replace("NodeList=n[1-3]", "NodeList=n[2-3]");
        assert!(!parse(JOB).has_lost_its_script());
        assert!(parse(&bereft).has_lost_its_script());
        assert!(!parse(&bereft.replace("BatchFlag=1", "BatchFlag=0")).has_lost_its_script());
    }

    #[test]
    fn the_right_job_of_an_array_is_picked() {
        let sibling = JOB.replace("JobId=7", "JobId=71").replace("n[1-3]", "n3");
        assert_eq!(parse(&format!("{sibling}\n{JOB}")), parse(JOB));
    }

    #[test]
    fn a_wrappers_banner_changes_nothing() {
        assert_eq!(parse(&format!("Welcome to the cluster\n{JOB}Goodbye\n")), parse(JOB));
    }

    #[test]
    fn a_scripts_signal_may_come_a_minute_before_its_time() {
        let lead =
            |line| signal_lead(&format!("#!/bin/sh\n{line}\nexec true")).map(|l| l.as_secs());
        assert_eq!(lead("#SBATCH --signal=B:USR1@300"), Some(360));
        assert_eq!(lead("#SBATCH -N1 --signal B:USR1"), Some(120));
        assert_eq!(lead("##SBATCH --signal=B:USR1@300"), None);
    }

    #[test]
    fn a_line_that_makes_no_sense_is_quoted() {
        let text = JOB.replace("CPU_IDs=0-1 ", "CPU_IDs=many ");
        assert_eq!(
            Allocation::parse(SlurmJobId(7), &text),
            Err("Nodes=n3 CPU_IDs=many Mem=0 GRES=")
        );
    }
}
