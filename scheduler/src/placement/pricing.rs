//! What it costs, under each strategy, to put more on a host.

use super::history::RequestHistory;
use super::load::{self, Resources, WeightMatrix};
use super::reserve::reserve;
use super::waste::Waste;
use super::{Host, Settings, Strategy};
use crate::Gpus;

// Prices are in GPUs wasted. These put the other aims on that scale.

/// Real requests mix, so fewer GPUs are stranded than if one kind filled a node.
const STRANDED_WEIGHT: f64 = 0.6;
/// For each GPU's worth of a node that `pack` takes into use.
const OPENING_PRICE: f64 = 0.004;
/// Just enough to make `pack` choose the fuller of two hosts that are otherwise equal.
const FULLER_HOST_BONUS: f64 = 1e-6;
/// The weight that `balance` gives an uneven load on an idle cluster. It falls as room runs out.
const IMBALANCE_WEIGHT: f64 = 4.0;
/// More than any other concern can amount to on one host.
const RESERVED_PRICE: f64 = 100.0;

/// In billionths of a GPU, so that sums are exact in any order. Lower is better.
pub type Price = i64;

/// What is free on a host, and how much of that lies in holes that will not be filled.
#[derive(Clone, Copy)]
pub struct Spare {
    pub free: Resources,
    pub in_holes: f64,
}

/// Prices for one batch. A host's price depends on no other host, so a search can keep it.
pub struct Pricing<'a> {
    strategy: Strategy,
    waste: &'a Waste,
    matrix: WeightMatrix,
    cluster_gpus: f64,
    imbalance_weight: f64,
    reserved: Vec<u32>,
    /// Whose turn it is in round robin.
    turn: usize,
}

impl<'a> Pricing<'a> {
    pub fn new(
        settings: Settings,
        hosts: &[Host],
        history: &RequestHistory,
        waste: &'a Waste,
        turn: usize,
    ) -> Self {
        let capacity @ [.., cluster_gpus] = load::total(hosts, load::capacity);
        let [.., free_gpus] = load::total(hosts, load::free);
        let room = if cluster_gpus > 0.0 { free_gpus / cluster_gpus } else { 1.0 };
        Self {
            strategy: settings.strategy,
            waste,
            matrix: WeightMatrix::new(capacity, settings.weights),
            cluster_gpus: cluster_gpus.max(1.0),
            imbalance_weight: IMBALANCE_WEIGHT * room.max(0.1).powi(2),
            reserved: reserve(hosts, history, settings.strategy),
            turn,
        }
    }

    pub fn spare(&self, host: &Host) -> Spare {
        let in_holes = host.devices.iter().map(|device| self.in_hole(device.free())).sum();
        Spare { free: load::free(host), in_holes }
    }

    /// What will stay unused of a device with this much free. The baselines do not look ahead.
    pub fn in_hole(&self, free: Gpus) -> f64 {
        if self.strategy.is_baseline() { 0.0 } else { self.waste.in_hole(free) }
    }

    /// The price of adding to `host`, number `index`, so that `before` becomes `after`.
    pub fn of_change(&self, index: usize, host: &Host, before: Spare, after: Spare) -> Price {
        let hosts = self.reserved.len();
        let price = match self.strategy {
            Strategy::RoundRobin => ((index + hosts - self.turn % hosts) % hosts) as f64,
            Strategy::BestFit => self.in_gpus(after.free),
            Strategy::Pack | Strategy::Balance => {
                let capacity = load::capacity(host);
                self.of_using(index, host, capacity) + self.of_state(capacity, after)
                    - self.of_state(capacity, before)
            }
        };
        (price * 1e9) as Price
    }

    fn of_using(&self, index: usize, host: &Host, capacity: Resources) -> f64 {
        let opens = self.strategy == Strategy::Pack && host.is_empty();
        let opening = if opens { OPENING_PRICE * self.in_gpus(capacity) } else { 0.0 };
        opening + RESERVED_PRICE * f64::from(self.reserved[index])
    }

    fn of_state(&self, capacity: Resources, Spare { free, in_holes }: Spare) -> f64 {
        let [cpus, memory, gpus] = free;
        let stranded = self.waste.stranded([cpus, memory, gpus - in_holes]);
        let load_term = if self.strategy == Strategy::Balance {
            self.imbalance_weight * self.cluster_gpus * self.matrix.squared_load(capacity, free)
        } else {
            -FULLER_HOST_BONUS * gpus * gpus
        };
        in_holes + STRANDED_WEIGHT * stranded + load_term
    }

    /// How many GPUs, with their part of the cluster's CPUs and RAM, `amount` is worth.
    fn in_gpus(&self, amount: Resources) -> f64 {
        self.cluster_gpus * self.matrix.weigh(amount)
    }
}
