//! A line of `scontrol show partition`.

use std::time::Duration;

use itertools::Itertools;

use crate::tool::{self, field};

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub name: String,
    pub is_default: bool,
    /// `None` without a limit.
    pub time_limit: Option<Duration>,
    line: String,
}

impl Partition {
    pub(crate) fn parse(line: &str) -> Option<Self> {
        Some(Self {
            name: field(line, "PartitionName")?.into(),
            is_default: field(line, "Default")? == "YES",
            time_limit: tool::time_limit(field(line, "MaxTime")?),
            line: line.into(),
        })
    }

    /// By its name in slurm.conf.
    pub fn get(&self, key: &str) -> Option<&str> {
        field(&self.line, key).filter(|value| !["N/A", "(null)", "GLOBAL"].contains(value))
    }

    pub fn priority_tier(&self) -> u32 {
        self.get("PriorityTier").and_then(|tier| tier.parse().ok()).unwrap_or(1)
    }

    /// Whether each job gets whole nodes, whatever it asks for.
    pub fn is_exclusive(&self) -> bool {
        self.get("OverSubscribe") == Some("EXCLUSIVE")
    }

    /// `kind` is `Accounts`, `Groups` or `Qos`. Slurm ignores a list of the denied beside one of
    /// the allowed.
    pub(crate) fn admits(&self, kind: &str, name: &str) -> bool {
        let list = |verb| self.get(&format!("{verb}{kind}")).filter(|&list| list != "ALL");
        let names_it = |list: &str| list.split(',').contains(name);
        list("Allow").map_or_else(|| !list("Deny").is_some_and(names_it), names_it)
    }
}
