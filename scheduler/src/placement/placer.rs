//! The long-lived part of placement.

use std::borrow::Cow;
use std::cmp::Reverse;

use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

use super::batch::{Assignment, Batch};
use super::genetic::evolve;
use super::history::RequestHistory;
use super::pricing::Pricing;
use super::waste::Waste;
use super::{Host, Misfit, Request, Settings, Slot, Weights, load};

/// More requests than this are searched in parts, so that the work grows with their number only.
const MAX_BATCH: usize = 256;

/// Places requests on hosts, and learns from them what to keep room for.
#[derive(Clone, Debug)]
pub struct Placer {
    settings: Settings,
    searches: bool,
    history: RequestHistory,
    waste: Waste,
    batches: u64,
    /// The host after the one that was last given a rank.
    turn: usize,
}

impl Placer {
    pub fn new(settings: Settings) -> Self {
        let history = RequestHistory::default();
        let waste = Waste::estimate(&history, 0.0);
        Self { settings, searches: true, history, waste, batches: 0, turn: 0 }
    }

    /// Stops at the best greedy answer, to show what the genetic algorithm gains.
    pub fn without_search(settings: Settings) -> Self {
        Self { searches: false, ..Self::new(settings) }
    }

    pub fn weights(&self) -> Weights {
        self.settings.weights
    }

    /// Answers each request with a slot for every rank, or a refusal. The caller books the slots.
    ///
    /// A request is refused only if those of its own and higher priorities leave it no room.
    /// What is already booked stays where it is.
    pub fn place(
        &mut self,
        hosts: &[Host],
        requests: &[Request],
    ) -> Vec<Result<Vec<Slot>, Misfit>> {
        let mut answers = vec![Ok(vec![]); requests.len()];
        let mut waiting = requests.iter().positions(|request| request.ranks > 0).collect_vec();
        waiting.sort_by_key(|&index| Reverse(requests[index].priority));

        let mut hosts = Cow::Borrowed(hosts);
        let size = if self.settings.strategy.is_baseline() { 1 } else { MAX_BATCH };
        for part in waiting.chunks(size) {
            let batch = part.iter().map(|&index| &requests[index]).collect_vec();
            let assignment = self.place_batch(&hosts, &batch);
            // Copying the hosts would take longer than placing a few requests does.
            if waiting.len() > size || assignment.contains(&None) {
                for (request, slots) in batch.iter().zip(&assignment) {
                    slots.iter().for_each(|slots| request.book(hosts.to_mut(), slots));
                }
            }
            for (&index, slots) in part.iter().zip(assignment) {
                answers[index] = slots.ok_or_else(|| Misfit::of(&hosts, &requests[index]));
            }
        }
        answers
    }

    fn place_batch(&mut self, hosts: &[Host], requests: &[&Request]) -> Assignment {
        self.learn(hosts, requests);
        // Each batch draws from a stream of its own, however much the one before it drew.
        let mut random = ChaCha8Rng::seed_from_u64(self.settings.seed);
        random.set_stream(self.batches);
        self.batches += 1;

        let mut batch = Batch::new(hosts, requests, self.pricing(hosts));
        let mut seeds = batch.seeds();
        let best = if self.searches && batch.viable().len() > 1 && !batch.is_settled_by(&seeds[0]) {
            evolve(&mut batch, seeds, &mut random)
        } else {
            seeds.swap_remove(0)
        };
        if let Some(slot) = best.assignment.iter().flatten().flatten().next_back() {
            self.turn = slot.host + 1;
        }
        best.assignment
    }

    fn learn(&mut self, hosts: &[Host], requests: &[&Request]) {
        for request in requests {
            self.history.record(request, hosts);
        }
        let [.., cluster_gpus] = load::total(hosts, load::capacity);
        if self.waste.is_stale(&self.history, cluster_gpus) {
            self.waste = Waste::estimate(&self.history, cluster_gpus);
        }
    }

    pub(super) fn pricing(&self, hosts: &[Host]) -> Pricing<'_> {
        Pricing::new(self.settings, hosts, &self.history, &self.waste, self.turn)
    }
}
