//! The limits that bind one user's jobs in one partition.

use std::fmt;
use std::time::Duration;

use crate::tool;

/// Those that count all of a user's jobs together.
const TOTALS: [&str; 4] = ["Grp", "MaxJobs", "MaxSubmit", "MaxTRESP"];

#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    /// Such as `QOS normal`.
    pub source: String,
    /// Such as `MaxWall`.
    pub(crate) key: &'static str,
    /// A TRES, or `time`, `jobs`, `submit` or `mem-per-cpu`.
    pub(crate) resource: String,
    /// Time is in seconds, and memory in MiB.
    pub value: u32,
    text: String,
}

#[derive(Clone, Debug, Default)]
pub struct Limits(pub(crate) Vec<Limit>);

impl Limit {
    /// Reads a value such as `12:00:00`, `4` or `cpu=8,mem=2G`. There is none in `UNLIMITED`.
    pub(crate) fn parse(source: &str, key: &'static str, text: &str) -> Vec<Self> {
        let implied = match key {
            "MaxWall" | "MaxTime" => "time",
            "MaxNodes" => "node",
            "MaxCPUsPerNode" => "cpu",
            "MaxMemPerNode" => "mem",
            "MaxMemPerCPU" => "mem-per-cpu",
            _ if key.contains("Submit") => "submit",
            _ => "jobs",
        };
        let limit = |text: &str| {
            let (resource, amount) = text.split_once('=').unwrap_or((implied, text));
            let value = match resource {
                "time" => tool::time_limit(amount)?.as_secs().try_into().ok()?,
                _ => quantity(amount, resource.starts_with("mem"))?,
            };
            let (source, resource) = (source.into(), resource.to_lowercase());
            Some(Self { source, key, resource, value, text: text.into() })
        };
        text.split(',').filter_map(limit).collect()
    }

    fn is_total(&self) -> bool {
        self.key != "MaxTRESPerNode" && TOTALS.iter().any(|start| self.key.starts_with(start))
    }
}

/// Reads `512`, `2G` or `1.50T`.
fn quantity(text: &str, is_memory: bool) -> Option<u32> {
    let number = text.trim_end_matches(['K', 'M', 'G', 'T', 'P']);
    let unit = text.strip_prefix(number).filter(|unit| !unit.is_empty());
    let power = unit.and_then(|unit| "KMGTP".find(unit)).map(|index| index as i32 + 1);
    let power = power.map_or(0, |power| if is_memory { power - 2 } else { power });
    let number = number.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * 1024f64.powi(power)) as u32)
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={} of {}", self.key, self.text, self.source)
    }
}

impl Limits {
    fn on(&self, resource: &str) -> impl Iterator<Item = &Limit> {
        // GPUs of a type also count as GPUs.
        let counts = move |it: &&Limit| {
            resource.eq_ignore_ascii_case(&it.resource)
                || resource.split(':').next() == Some(&it.resource)
        };
        self.0.iter().filter(|it| it.key != "MinTRES").filter(counts)
    }

    /// The tightest on a job of one node.
    pub fn on_a_job(&self, resource: &str) -> Option<&Limit> {
        self.on(resource).min_by_key(|limit| limit.value)
    }

    /// The tightest on all of the user's jobs together.
    pub fn on_all_jobs(&self, resource: &str) -> Option<&Limit> {
        self.on(resource).filter(|limit| limit.is_total()).min_by_key(|limit| limit.value)
    }

    /// `wanted`, or as much of it as a job of one node may have.
    pub fn cap(&self, resource: &str, wanted: u64) -> u64 {
        self.on_a_job(resource).map_or(wanted, |limit| wanted.min(limit.value.into()))
    }

    pub fn cap_time(&self, wanted: Duration) -> Duration {
        Duration::from_secs(self.cap("time", wanted.as_secs()))
    }

    pub fn demands_a_gpu(&self) -> bool {
        self.0.iter().any(|it| it.key == "MinTRES" && it.resource.starts_with("gres/gpu"))
    }

    /// A limit that leaves no room for a lease beside a manager's job, which is bound by `manager`,
    /// and its successor.
    pub fn barring_leases(&self, manager: &Self) -> Option<&Limit> {
        [("jobs", 2), ("node", 2), ("submit", 3)].into_iter().find_map(|(resource, needed)| {
            let mut shared = self.on(resource).filter(|it| it.is_total() && manager.0.contains(it));
            shared.find(|limit| limit.value < needed)
        })
    }
}
