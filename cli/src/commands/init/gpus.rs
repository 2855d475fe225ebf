//! Telling a node's GPUs from its GRES and its features.

use ebbtide_slurm::Node;
use itertools::Itertools;

/// The type of GPUs of which nothing more is known.
pub const ANY_TYPE: &str = "gpu";
/// Features are free text, so only those that name a known GPU are taken for one.
const MODELS: [&str; 23] = [
    "k80", "p40", "p100", "v100", "t4", "a10", "a16", "a30", "a40", "a100", "a800", "a5000",
    "a6000", "l4", "l40", "h100", "h200", "h800", "gh200", "b200", "b300", "gb200", "gb300",
];
const FAMILIES: [&str; 6] = ["rtx", "gtx", "mi50", "mi1", "mi2", "mi3"];

fn names_a_model(word: &str) -> bool {
    let is_model = |model: &&str| {
        word.strip_prefix(model).is_some_and(|rest| !rest.starts_with(char::is_numeric))
    };
    MODELS.iter().any(is_model) || FAMILIES.iter().any(|family| word.starts_with(family))
}

/// The feature that says which GPUs a node has, or at least that it has some.
pub fn feature(node: &Node) -> Option<&str> {
    let usable = node.features.iter().map(String::as_str).filter(|it| !it.contains(':'));
    let has_model = |it: &&str| it.to_lowercase().split(['-', '_', '.']).any(names_a_model);
    usable.clone().find(has_model).or(usable.clone().find(|it| it.eq_ignore_ascii_case(ANY_TYPE)))
}

pub fn has_any(node: &Node) -> bool {
    node.gpu_count() > 0 || feature(node).is_some()
}

/// Each type among its GRES, with the count.
pub fn types(node: &Node) -> impl Iterator<Item = (&str, u32)> {
    let named = node.gpus.iter().map(|(name, count)| {
        (name.as_deref().or_else(|| feature(node)).unwrap_or(ANY_TYPE), *count)
    });
    named.filter(|&(name, count)| !name.is_empty() && count > 0)
}

/// Such as `1g.10gb` or `a100_3g.20gb`.
pub fn is_mig(gpu_type: &str) -> bool {
    gpu_type.split_once("g.").is_some_and(|(slices, memory)| {
        slices.ends_with(char::is_numeric) && memory.starts_with(char::is_numeric)
    })
}

/// Of the nodes' `counts`, the one that reaches the most GPUs when each node is asked for it.
pub fn usual_count(counts: &[u64]) -> u64 {
    let reach = |count: u64| counts.iter().filter(|&&it| it >= count).map(|_| count).sum::<u64>();
    counts.iter().copied().unique().max_by_key(|&count| (reach(count), count)).unwrap_or(0)
}
