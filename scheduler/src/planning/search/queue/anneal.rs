//! Moves jobs to other queues and swaps them. At first it also takes changes that add a little
//! completion time, to get out of local optima; it never takes one that adds a penalty.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::order::{Ticket, bound, order_backwards};
use super::{Queue, Waiting};
use crate::planning::search::cost::Cost;

/// What the first changes may add, as a share of a mean job's weighted length.
const FIRST_TOLERANCE: f64 = 0.03;
/// A move counts once for this many tickets in its two queues.
const TICKETS_PER_MOVE: usize = 32;

/// `heat` is from 0, for queues that have been improved before, to 1 for new ones.
pub fn improve(
    waiting: &Waiting,
    queues: &mut [Queue],
    moves: u64,
    heat: f64,
    random: &mut ChaCha8Rng,
) {
    if queues.len() < 2 {
        return;
    }
    let tickets = queues.iter().flat_map(|queue| &queue.tickets);
    let mean = tickets.map(|ticket| ticket.weight * ticket.length).sum::<f64>()
        / waiting.jobs.len() as f64;
    let mut used: Vec<_> = (0..queues.len()).collect();
    let mut late = Vec::new();
    let (mut first, mut second, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
    let (mut done, mut next_look) = (0, 0);

    while done < moves {
        if done >= next_look {
            next_look = done + 4 * queues.len() as u64;
            used = (0..queues.len()).filter(|&queue| !queues[queue].tickets.is_empty()).collect();
            late = used
                .iter()
                .copied()
                .filter(|&queue| queues[queue].cost.misses_a_deadline())
                .collect();
        }
        let among = if !late.is_empty() && random.random_bool(0.5) { &late } else { &used };
        let (from, to) =
            (among[random.random_range(0..among.len())], random.random_range(0..queues.len()));
        let (a, b) = (&queues[from], &queues[to]);
        done += 1 + ((a.tickets.len() + b.tickets.len()) / TICKETS_PER_MOVE) as u64;
        if from == to || a.tickets.is_empty() {
            continue;
        }
        let leaving = random.random_range(0..a.tickets.len());
        let Some(arriving) = waiting.ticket(a.tickets[leaving].job, b.pool) else { continue };
        let returning = partner(b, arriving, random);
        let returned = returning.and_then(|place| waiting.ticket(b.tickets[place].job, a.pool));
        a.with(Some(leaving), returned, &mut first);
        b.with(returning.filter(|_| returned.is_some()), Some(arriving), &mut second);

        let coolness = 1.0 - (done as f64 / moves as f64).min(1.0);
        let tolerance = FIRST_TOLERANCE * heat * mean * coolness * coolness;
        let mut limit = a.cost + b.cost;
        limit.delay += tolerance;
        let bounds = [bound(a.opens, &first), bound(b.opens, &second)];
        if bounds[0].0 + bounds[1].0 >= limit {
            continue;
        }
        let first_cost = cost(a.opens, &first, bounds[0], &mut scratch);
        let second_cost = cost(b.opens, &second, bounds[1], &mut scratch);
        if first_cost + second_cost < limit {
            std::mem::swap(&mut queues[from].tickets, &mut first);
            std::mem::swap(&mut queues[to].tickets, &mut second);
            (queues[from].cost, queues[to].cost) = (first_cost, second_cost);
        }
    }
}

/// The place of a job to swap `ticket` with, mostly one of about its length; none for a move.
fn partner(queue: &Queue, ticket: &Ticket, random: &mut ChaCha8Rng) -> Option<usize> {
    let last = queue.tickets.len().checked_sub(1)?;
    let near = queue.tickets.partition_point(|other| other.order(ticket).is_lt());
    match random.random_range(0..4) {
        0 => None,
        1 => Some(random.random_range(0..=last)),
        _ => Some(random.random_range(near.saturating_sub(2)..=near + 1).min(last)),
    }
}

fn cost(
    opens: f64,
    tickets: &Vec<Ticket>,
    (bound, late): (Cost, bool),
    scratch: &mut Vec<Ticket>,
) -> Cost {
    if !late {
        return bound;
    }
    scratch.clone_from(tickets);
    order_backwards(opens, scratch)
}
