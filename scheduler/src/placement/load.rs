//! The weight matrix, and the degree of load balance that it measures.

use std::array::from_fn;

use super::{Host, Weights};

/// An amount of CPUs (cores), RAM (MiB) and GPUs (devices), in that order.
pub type Resources = [f64; 3];

pub fn capacity(host: &Host) -> Resources {
    [host.cpus.as_f64(), host.memory.0 as f64, host.gpus().as_f64()]
}

pub fn free(host: &Host) -> Resources {
    [host.free_cpus().as_f64(), host.free_memory().0 as f64, host.free_gpus().as_f64()]
}

pub fn total(hosts: &[Host], of: impl Fn(&Host) -> Resources) -> Resources {
    let amounts = hosts.iter().filter(|host| host.open).map(of);
    amounts.fold([0.0; 3], |sum, amount| from_fn(|r| sum[r] + amount[r]))
}

/// What each node's CPUs, RAM and GPUs count for: the node's part of the cluster's capacity in
/// that resource, times the resource's weight.
pub struct WeightMatrix {
    per_unit: Resources,
}

impl WeightMatrix {
    pub fn new(cluster: Resources, weights: Weights) -> Self {
        Self { per_unit: from_fn(|r| ratio(weights.0[r], cluster[r])) }
    }

    /// The part of the whole cluster that `amount` is. For a node's capacity, its row's sum.
    pub fn weigh(&self, amount: Resources) -> f64 {
        (0..3).map(|r| self.per_unit[r] * amount[r]).sum()
    }

    /// A node's part in the mean square of the load, which is least when the load is even.
    pub fn squared_load(&self, capacity: Resources, free: Resources) -> f64 {
        self.weigh(from_fn(|r| ratio((capacity[r] - free[r]).powi(2), capacity[r])))
    }
}

/// The standard deviation of the open hosts' load, each host counting by its size and each
/// resource by its weight. It is 0 for an even load, and 0.5 with half full and half empty.
pub fn imbalance(hosts: &[Host], weights: Weights) -> f64 {
    let (size, spare) = (total(hosts, capacity), total(hosts, free));
    let squares = total(hosts, |host| {
        let (capacity, free) = (capacity(host), free(host));
        from_fn(|r| capacity[r] * (ratio(free[r], capacity[r]) - ratio(spare[r], size[r])).powi(2))
    });
    (0..3).map(|r| weights.0[r] * ratio(squares[r], size[r]).sqrt()).sum()
}

/// A resource that does not exist counts for nothing.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
