//! What has been asked for so far.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use itertools::Itertools;

use super::load::ratio;
use super::{Host, Request};
use crate::Gpus;

/// Whenever this many requests are remembered, all of them count half from then on.
const HALF_LIFE: f64 = 8192.0;
/// Requests whose CPUs and RAM for each GPU agree to about a quarter are of one kind.
const KINDS_PER_DOUBLING: f64 = 3.0;

/// Counts of the requests for GPUs, with exponential decay.
#[derive(Clone, Debug, Default)]
pub struct RequestHistory {
    requests: f64,
    ranks_by_share: BTreeMap<Gpus, f64>,
    gpus_by_ranks: BTreeMap<u32, f64>,
    gpus_by_ratio: BTreeMap<ResourceRatio, f64>,
}

/// The CPUs and RAM that a request needs for each GPU, on a coarse logarithmic scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceRatio([i16; 2]);

impl ResourceRatio {
    /// How many GPUs one core, and one MiB, keep busy. Very many, if the request needs none.
    pub fn gpus_per_unit(self) -> [f64; 2] {
        self.0.map(|step| (-f64::from(step) / KINDS_PER_DOUBLING).exp2())
    }

    fn new(per_gpu: [f64; 2]) -> Self {
        Self(per_gpu.map(|amount| (amount.max(1e-9).log2() * KINDS_PER_DOUBLING).round() as i16))
    }
}

impl RequestHistory {
    pub fn record(&mut self, request: &Request, hosts: &[Host]) {
        let share = request.share(hosts);
        let gpus = (share * request.ranks).as_f64();
        if gpus <= 0.0 {
            return;
        }
        let (cpus, memory) = request.beside_gpus(request.ranks);
        let ratio_of_request = ResourceRatio::new([cpus.as_f64() / gpus, memory.0 as f64 / gpus]);
        *self.gpus_by_ratio.entry(ratio_of_request).or_default() += gpus;
        *self.gpus_by_ranks.entry(request.ranks).or_default() += gpus;
        *self.ranks_by_share.entry(share).or_default() += f64::from(request.ranks);
        self.requests += 1.0;
        if self.requests >= HALF_LIFE {
            self.requests /= 2.0;
            decay(&mut self.gpus_by_ratio);
            decay(&mut self.gpus_by_ranks);
            decay(&mut self.ranks_by_share);
        }
    }

    pub fn requests(&self) -> f64 {
        self.requests
    }

    /// The GPUs asked for by requests with so many ranks.
    pub fn gpus_asked(&self, ranks: impl RangeBounds<u32>) -> f64 {
        self.gpus_by_ranks.range(ranks).map(|(_, gpus)| gpus).sum()
    }

    /// The `count` commonest shares, each with its part of the ranks that asked for any of them.
    pub fn shares(&self, count: usize) -> Vec<(Gpus, f64)> {
        commonest(&self.ranks_by_share, count)
    }

    /// The `count` commonest ratios, each with its part of the GPUs asked for with any of them.
    pub fn ratios(&self, count: usize) -> Vec<(ResourceRatio, f64)> {
        commonest(&self.gpus_by_ratio, count)
    }
}

fn decay<K: Ord>(counts: &mut BTreeMap<K, f64>) {
    counts.retain(|_, weight| {
        *weight /= 2.0;
        *weight > 0.01
    });
}

fn commonest<K: Copy>(counts: &BTreeMap<K, f64>, max: usize) -> Vec<(K, f64)> {
    let top = counts.iter().sorted_by(|a, b| b.1.total_cmp(a.1)).take(max).collect_vec();
    let sum = top.iter().map(|(_, weight)| *weight).sum();
    top.into_iter().map(|(&kind, &weight)| (kind, ratio(weight, sum))).collect()
}
