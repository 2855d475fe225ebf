//! How much free GPU capacity typical requests will leave unused.

use super::history::RequestHistory;
use super::load::Resources;
use crate::Gpus;

const TYPICAL_SHARES: usize = 32;
const TYPICAL_RATIOS: usize = 16;
/// A hole on a device is expected to see one arrival for every so many GPUs in the cluster. So a
/// large cluster waits for a close fit, and a small one takes any.
const GPUS_PER_ARRIVAL_AWAITED: f64 = 20.0;

/// Two causes of waste, both in GPUs: holes that no share fills, and too few CPUs or too little
/// RAM beside the free GPUs.
#[derive(Clone, Debug)]
pub struct Waste {
    /// By the free thousandths of a device.
    in_hole: Vec<f64>,
    /// For each typical request, the GPUs that one core and one MiB keep busy, and its weight.
    ratios: Vec<([f64; 2], f64)>,
    /// How many requests, and how many GPUs in the cluster, this was estimated for.
    basis: [f64; 2],
}

impl Waste {
    pub fn estimate(history: &RequestHistory, cluster_gpus: f64) -> Self {
        let ratios = history.ratios(TYPICAL_RATIOS).into_iter();
        let mean_arrivals = cluster_gpus / GPUS_PER_ARRIVAL_AWAITED;
        Self {
            in_hole: waste_by_hole(&history.shares(TYPICAL_SHARES), mean_arrivals),
            ratios: ratios.map(|(kind, weight)| (kind.gpus_per_unit(), weight)).collect(),
            basis: [history.requests(), cluster_gpus],
        }
    }

    pub fn is_stale(&self, history: &RequestHistory, cluster_gpus: f64) -> bool {
        let has_moved = |(then, now): (f64, f64)| (now - then).abs() > then / 32.0;
        self.basis.into_iter().zip([history.requests(), cluster_gpus]).any(has_moved)
    }

    /// What will stay unused of a device with this much free.
    pub fn in_hole(&self, free: Gpus) -> f64 {
        self.in_hole.get(free.milli() as usize).copied().unwrap_or(0.0)
    }

    /// The GPUs that would be stranded without CPUs or RAM if one kind of request were to fill a
    /// node, averaged over kinds.
    pub fn stranded(&self, [cpus, memory, gpus]: Resources) -> f64 {
        let of_kind = |&([per_cpu, per_mib], weight): &([f64; 2], f64)| {
            let fed = |free: f64, gpus_each: f64| (free + EPSILON) * gpus_each;
            weight * (gpus - fed(cpus, per_cpu).min(fed(memory, per_mib))).max(0.0)
        };
        self.ratios.iter().map(of_kind).sum()
    }
}

/// Lets a node with no CPUs or RAM to spare feed the requests that need none.
const EPSILON: f64 = 1e-6;

/// Solves an optimal stopping problem by dynamic programming, from small holes to large. Shares
/// arrive at random, `mean_arrivals` of them on average, and a hole takes one only if that leaves
/// less waste than waiting would. A whole device is no hole, and has no entry.
fn waste_by_hole(shares: &[(Gpus, f64)], mean_arrivals: f64) -> Vec<f64> {
    let mut waste = Vec::<f64>::new();
    for hole in (0..Gpus::ONE.milli()).map(Gpus::from_milli) {
        let mut expected = hole.as_f64();
        loop {
            let (mut sum, mut chances) = (hole.as_f64(), 1.0);
            for &(share, frequency) in shares.iter().filter(|(share, _)| *share <= hole) {
                let left = waste[(hole - share).milli() as usize];
                if left < expected {
                    sum += mean_arrivals * frequency * left;
                    chances += mean_arrivals * frequency;
                }
            }
            if sum / chances >= expected {
                break;
            }
            expected = sum / chances;
        }
        waste.push(expected);
    }
    waste
}
