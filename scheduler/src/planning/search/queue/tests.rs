use itertools::Itertools;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::order::{BranchAndBound, Ticket, cost_in_order};
use crate::planning::search::cost::{Cost, Duty};
use crate::planning::{Prunings, Tally};

/// Whole seconds and small whole weights, so that costs in different orders compare exactly.
fn queue(seed: u64, length: usize, duties: &[Duty], heaviest: u32) -> Vec<Ticket> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let tickets = (0..length).map(|job| {
        let duty = duties[random.random_range(0..duties.len())];
        let due = f64::from(random.random_range(10..50 * length as u32));
        Ticket {
            job,
            length: f64::from(random.random_range(1..100)),
            weight: f64::from(random.random_range(1..=heaviest)),
            duty,
            due: if duty == Duty::None { f64::INFINITY } else { due },
            slack: 5.0,
        }
    });
    tickets.sorted_by(Ticket::order).collect()
}

fn solve(tickets: &[Ticket], prunings: Prunings, tally: &mut Tally) -> Cost {
    let (cost, order) = BranchAndBound::run(0.0, tickets.to_vec(), prunings, u64::MAX, tally);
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
        let duties = [Duty::None, Duty::None, Duty::Promise, Duty::Deadline(finite)];
        let tickets = queue(seed, 2 + seed as usize % 5, &duties, 1 + seed as u32 % 4);
        let orders = tickets.iter().copied().permutations(tickets.len());
        let least = orders.map(|order| cost_in_order(0.0, &order)).min_by(Cost::order);
        for prunings in (0..16).map(switched) {
            let found = solve(&tickets, prunings, &mut Tally::default());
            assert_eq!(Some(found), least, "seed {seed}, {prunings:?}");
        }
    }
}

#[test]
fn each_pruning_counts_what_it_prunes_and_saves_nodes() {
    let tally = |on| {
        let mut tally = Tally::default();
        for seed in 0..20 {
            solve(
                &queue(seed, 6, &[Duty::None, Duty::Deadline(None)], 1),
                switched(on),
                &mut tally,
            );
        }
        tally
    };
    for rule in 0..4 {
        let alone = tally(1 << rule);
        let counts =
            [alone.predict_optimum, alone.lower_bound, alone.relative_position, alone.constraint];
        assert_eq!(counts.iter().positions(|&count| count > 0).collect_vec(), [rule]);
        assert!(alone.nodes < tally(0).nodes);
    }
}

#[test]
fn out_of_nodes_it_still_orders_every_job() {
    let tickets = queue(1, 40, &[Duty::None, Duty::Promise], 3);
    let mut tally = Tally::default();
    let (_, order) = BranchAndBound::run(0.0, tickets, Prunings::default(), 10, &mut tally);
    assert!(order.iter().map(|ticket| ticket.job).sorted().eq(0..40) && tally.nodes <= 10);
}
