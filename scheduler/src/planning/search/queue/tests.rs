use itertools::Itertools;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::order::{BranchAndBound, QueuedJob, cost_in_order};
use crate::planning::search::cost::{Cost, DeadlineClass};
use crate::planning::{Prunings, SearchStats};

/// Whole seconds and small whole weights, so that costs in different orders compare exactly.
fn queue(seed: u64, length: usize, classes: &[DeadlineClass], heaviest: u32) -> Vec<QueuedJob> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let entries = (0..length).map(|job| {
        let deadline_class = classes[random.random_range(0..classes.len())];
        let due = f64::from(random.random_range(10..50 * length as u32));
        QueuedJob {
            job,
            length: f64::from(random.random_range(1..100)),
            weight: f64::from(random.random_range(1..=heaviest)),
            deadline_class,
            due: if deadline_class == DeadlineClass::None { f64::INFINITY } else { due },
            slack: 5.0,
        }
    });
    entries.sorted_by(QueuedJob::order).collect()
}

fn solve(entries: &[QueuedJob], prunings: Prunings, stats: &mut SearchStats) -> Cost {
    let (cost, order) = BranchAndBound::run(0.0, entries.to_vec(), prunings, u64::MAX, stats);
    assert_eq!(cost, cost_in_order(0.0, &order));
    cost
}

fn switched(on: u8) -> Prunings {
    Prunings {
        predict_optimum: on & 1 > 0,
        lower_bound: on & 2 > 0,
        relative_position: on & 4 > 0,
        constraint: on & 8 > 0,
    }
}

#[test]
fn branch_and_bound_equals_brute_force_with_each_pruning_on_or_off() {
    for seed in 0..90 {
        let finite = (seed % 3 == 0).then_some(4.0);
        let classes = [
            DeadlineClass::None,
            DeadlineClass::None,
            DeadlineClass::Promise,
            DeadlineClass::Deadline(finite),
        ];
        let entries = queue(seed, 2 + seed as usize % 5, &classes, 1 + seed as u32 % 4);
        let orders = entries.iter().copied().permutations(entries.len());
        let least = orders.map(|order| cost_in_order(0.0, &order)).min_by(Cost::order);
        for prunings in (0..16).map(switched) {
            let found = solve(&entries, prunings, &mut SearchStats::default());
            assert_eq!(Some(found), least, "seed {seed}, {prunings:?}");
        }
    }
}

#[test]
fn each_pruning_counts_what_it_prunes_and_saves_nodes() {
    let stats = |on| {
        let mut stats = SearchStats::default();
        for seed in 0..20 {
            solve(
                &queue(seed, 6, &[DeadlineClass::None, DeadlineClass::Deadline(None)], 1),
                switched(on),
                &mut stats,
            );
        }
        stats
    };
    for rule in 0..4 {
        let alone = stats(1 << rule);
        let counts =
            [alone.predict_optimum, alone.lower_bound, alone.relative_position, alone.constraint];
        assert_eq!(counts.iter().positions(|&count| count > 0).collect_vec(), [rule]);
        assert!(alone.nodes < stats(0).nodes);
    }
}

#[test]
fn out_of_nodes_it_still_orders_every_job() {
    let entries = queue(1, 40, &[DeadlineClass::None, DeadlineClass::Promise], 3);
    let mut stats = SearchStats::default();
    let (_, order) = BranchAndBound::run(0.0, entries, Prunings::default(), 10, &mut stats);
    assert!(order.iter().map(|entry| entry.job).sorted().eq(0..40) && stats.nodes <= 10);
}
