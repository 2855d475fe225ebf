//! The `[[pools]]` and `[successor]` tables of `ebbtide.toml`.

use ebbtide_scheduler::Span;
use ebbtide_slurm::{Gres, LeaseRequest, Offer, Resources, Site, forbidden_option, option_value};
use serde::Deserialize;

/// Nodes of one kind, leased as Slurm jobs of their own.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub name: String,
    pub partition: Option<String>,
    pub account: Option<String>,
    /// As Slurm's GRES name it.
    pub gpu_type: String,
    /// These four are for each node.
    pub gpus: u32,
    pub gpu_memory_mib: Option<u64>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub time_limit: Span,
    pub most_nodes: u32,
    /// Assumed until a wait has been seen.
    #[serde(default = "ten_minutes")]
    pub queue_wait: Span,
    #[serde(default = "five_minutes")]
    pub linger: Span,
    #[serde(default)]
    pub sbatch_args: Vec<String>,
}

/// The allocation that carries on when this one ends.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Successor {
    /// With the script.
    pub sbatch_args: Vec<String>,
    #[serde(default = "ten_minutes")]
    pub queue_wait: Span,
}

fn five_minutes() -> Span {
    Span::from_mins(5)
}

fn ten_minutes() -> Span {
    Span::from_mins(10)
}

impl Pool {
    /// The error is a key and what it must be.
    pub(crate) fn validate(&self, lead: Span) -> Result<(), (&'static str, &'static str)> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if self.name.is_empty() || !self.name.chars().all(is_plain) {
            Err(("name", "made of letters, digits, - and _"))
        } else if self.gpu_type.is_empty() || self.gpu_type.contains([':', ',', ' ']) {
            Err(("gpu_type", "one type, as in --gres=gpu:TYPE:COUNT"))
        } else if self.cpus == Some(0) || self.memory_mib == Some(0) {
            Err(("cpus", "above 0, and `memory_mib` too; leave them out for the GPUs' share"))
        } else if !(1..=64).contains(&self.gpus) {
            Err(("gpus", "from 1 to 64"))
        } else if self.most_nodes > 4096 {
            Err(("most_nodes", "4096 or less"))
        } else if self.time_limit <= lead {
            Err(("time_limit", "longer than `jobs.time_limit_lead`"))
        } else {
            forbidden_option(&self.sbatch_args)
                .map_or(Ok(()), |must_be| Err(("sbatch_args", must_be)))
        }
    }

    /// `None` if the site has no such node, as far as can be told.
    pub fn offer(&self, site: &Site) -> Option<Offer> {
        let partition = option_value(&self.sbatch_args, "--partition", Some("-p"));
        site.offer(partition.or(self.partition.as_deref()), &self.gpu_type, self.gpus)
    }

    /// What the config says, and otherwise `offered`.
    pub(crate) fn resources(&self, offered: Option<Resources>) -> Resources {
        let Resources { cpus, memory_mib } = offered.unwrap_or_default();
        Resources { cpus: self.cpus.or(cpus), memory_mib: self.memory_mib.or(memory_mib) }
    }

    /// No longer than the partition allows.
    pub fn time_limit_in(&self, offer: Option<&Offer>) -> Span {
        let allowed = offer.and_then(|offer| offer.time_limit);
        allowed.map_or(self.time_limit, |allowed| self.time_limit.min(allowed.into()))
    }

    pub(crate) fn names_its_nodes(&self) -> bool {
        option_value(&self.sbatch_args, "--nodelist", Some("-w")).is_some()
    }

    /// The usual lease of one node. Without an offer, sbatch gets to say what is wrong with it.
    pub fn request<'a>(&'a self, offer: Option<&'a Offer>) -> LeaseRequest<'a> {
        LeaseRequest {
            partition: self.partition.as_deref(),
            account: self.account.as_deref(),
            nodes: 1,
            gres: offer.map_or_else(|| Gres::Typed(self.gpu_type.clone()), |it| it.gres.clone()),
            constraint: offer.and_then(|offer| offer.constraint.as_deref()),
            gpus: self.gpus,
            resources: self.resources(offer.map(|offer| offer.share)),
            time_limit: self.time_limit_in(offer).into(),
            time_min: None,
            avoided_nodes: Vec::new(),
            site_arguments: &self.sbatch_args,
        }
    }
}

impl Successor {
    /// The error is what `sbatch_args` must be.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        if self.sbatch_args.is_empty() {
            Err("what you give sbatch, the script included")
        } else {
            forbidden_option(&self.sbatch_args).map_or(Ok(()), Err)
        }
    }
}
