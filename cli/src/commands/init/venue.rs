//! The partitions that this user may use, and which of them is the ordinary one.

use std::cmp::Reverse;
use std::time::Duration;

use ebbtide_slurm::{Access, Node, Partition, Site, SlurmConf, User};
use itertools::{Itertools, chain};

const LONGEST_TIME: Duration = Duration::from_hours(7 * 24);
/// A partition with no more than this is for debugging or for urgent work.
const SHORT: Duration = Duration::from_hours(1);
/// From here on, more time is no reason to prefer a partition.
const AMPLE: Duration = Duration::from_hours(8);
/// A job must outlast `jobs.time_limit_lead`, and then do some work.
const LEAST_TIME: Duration = Duration::from_mins(5);

/// A partition, as this user finds it.
pub struct Venue<'a> {
    pub partition: &'a Partition,
    pub access: Access,
    pub nodes: Vec<&'a Node>,
    pub time: Duration,
    pub is_preempted: bool,
}

impl<'a> Venue<'a> {
    /// The error says why it is of no use.
    pub fn new(
        site: &'a Site,
        conf: &SlurmConf,
        user: &User,
        partition: &'a Partition,
        account: Option<&str>,
    ) -> Result<Self, String> {
        let access = user.access(partition, account, None)?;
        let time = Duration::from_mins(access.limits.cap_time(LONGEST_TIME).as_secs() / 60);
        let nodes = site.nodes_of(partition).collect_vec();
        let mut limits = ["jobs", "submit"].into_iter().flat_map(|it| access.limits.on_a_job(it));
        if let Some(limit) = limits.find(|limit| limit.value == 0) {
            Err(format!("{limit} allows you no job"))
        } else if partition.get("ReqResv") == Some("YES") {
            Err("it needs a reservation".into())
        } else if nodes.is_empty() {
            Err("it has no nodes".into())
        } else if time < LEAST_TIME {
            Err("its jobs end within minutes".into())
        } else {
            let is_preempted = conf.preempts(site, partition, &access);
            Ok(Self { partition, access, nodes, time, is_preempted })
        }
    }

    /// Why it is not for ordinary work.
    pub fn drawback(&self) -> Option<&'static str> {
        if self.is_preempted {
            Some("its jobs can be preempted")
        } else if self.time <= SHORT {
            Some("it is for short jobs")
        } else {
            (self.partition.get("Hidden") == Some("YES")).then_some("it is hidden")
        }
    }

    /// The greatest is the most ordinary. `size` is how much it has of what is wanted.
    pub fn rank(&self, size: u64) -> impl Ord + use<> {
        let (time, partition) = (self.time, self.partition);
        let suits = (self.drawback().is_none(), time > SHORT, !self.is_preempted, time.min(AMPLE));
        (suits, partition.is_default, size, Reverse(partition.priority_tier()), time)
    }

    pub fn gpu_count(&self) -> u64 {
        self.nodes.iter().map(|node| node.gpu_count()).sum()
    }

    pub fn qos_option(&self) -> Option<String> {
        self.access.needed_qos.as_ref().map(|qos| format!("--qos={qos}"))
    }

    /// What sends a job here.
    pub fn options(&self) -> Vec<String> {
        let account = self.access.account.as_ref().map(|name| format!("--account={name}"));
        chain!([format!("--partition={}", self.partition.name)], account, self.qos_option())
            .collect()
    }

    /// Such as `12h (MaxTime=12:00:00 of partition gpu)`.
    pub fn time_and_cause(&self) -> String {
        let limit = self.access.limits.on_a_job("time").filter(|_| self.time < LONGEST_TIME);
        let cause = limit.map(|limit| format!(" ({limit})")).unwrap_or_default();
        format!("{}{cause}", crate::time::rough(self.time.into()))
    }
}
