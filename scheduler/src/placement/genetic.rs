//! A genetic algorithm that improves on the greedy answers for a batch.
//!
//! A gene is one request's slots. Crossover and mutation may overbook or leave requests out, and
//! [`Batch::repair`] makes a solution of whatever they produce.

use itertools::Itertools;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};

use super::Slot;
use super::batch::{Assignment, Batch, Solution};
use super::fit::HostFit;

const POPULATION: usize = 8;
/// The best of a generation pass into the next unchanged, so the best never gets worse.
const ELITE: usize = 2;
/// In hosts priced and requests placed.
const WORK_PER_REQUEST: u64 = 1000;
/// Generations without progress after which the search gives up.
const MAX_STAGNATION: u32 = 40;

/// `seeds` are best first, and there is at least one.
pub fn evolve(batch: &mut Batch, seeds: Vec<Solution>, random: &mut ChaCha8Rng) -> Solution {
    let genes = batch.viable();
    let work_limit = batch.work_done() + WORK_PER_REQUEST * genes.len() as u64;
    let mut operators = GeneticOperators { batch, random, genes };
    let mut population = seeds;
    let mut stagnation = 0;
    while stagnation < MAX_STAGNATION && operators.batch.work_done() < work_limit {
        let best = population[0].score.clone();
        let mut next = population.iter().take(ELITE).cloned().collect_vec();
        while next.len() < POPULATION && operators.batch.work_done() < work_limit {
            next.push(
                operators.child(&population, f64::from(stagnation) / f64::from(MAX_STAGNATION)),
            );
        }
        next.sort_by(|a, b| a.score.cmp(&b.score));
        // Equal scores are nearly always one solution with like requests or hosts exchanged.
        next.dedup_by(|a, b| a.score == b.score);
        stagnation = if next[0].score < best { 0 } else { stagnation + 1 };
        population = next;
    }
    population.swap_remove(0)
}

struct GeneticOperators<'b, 'a> {
    batch: &'b mut Batch<'a>,
    random: &'b mut ChaCha8Rng,
    /// The requests that could have slots, in the order in which the next repair takes them.
    genes: Vec<usize>,
}

impl GeneticOperators<'_, '_> {
    /// The rates adapt: a good parent is changed little while the search makes progress, and a
    /// poor one, or any as `stagnation` goes from 0 to 1, is changed more.
    fn child(&mut self, population: &[Solution], stagnation: f64) -> Solution {
        let [rank, mate] = [(); 2].map(|()| self.tournament(population.len()));
        let intensity = stagnation.max(rank as f64 / POPULATION as f64);
        let parent = &population[rank].assignment;
        let mut assignment = if rank != mate && self.random.random_bool(0.2 + 0.6 * intensity) {
            self.crossover(parent, &population[mate].assignment)
        } else {
            parent.clone()
        };
        self.mutate(&mut assignment);
        while self.random.random_bool(0.4 + 0.4 * intensity) {
            self.mutate(&mut assignment);
        }
        self.genes.shuffle(self.random);
        self.batch.repair(assignment, &self.genes)
    }

    fn tournament(&mut self, size: usize) -> usize {
        self.random.random_range(0..size).min(self.random.random_range(0..size))
    }

    /// Takes about half of the hosts as one parent filled them and the rest as the other did,
    /// because a placement's quality depends on which requests share a host.
    fn crossover(&mut self, first: &Assignment, second: &Assignment) -> Assignment {
        let mask: u64 = self.random.random();
        let is_from_first = |slots: &[Slot]| mask >> (slots[0].host % 64) & 1 == 1;
        let inherit = |(of_first, of_second): (&Option<Vec<Slot>>, &Option<Vec<Slot>>)| {
            let of_first = of_first.as_ref().filter(|slots| is_from_first(slots));
            of_first.or(of_second.as_ref().filter(|slots| !is_from_first(slots))).cloned()
        };
        first.iter().zip(second).map(inherit).collect()
    }

    /// Removes a request, or all on its host, for repair to place anew; or moves it; or swaps it
    /// with another.
    fn mutate(&mut self, assignment: &mut Assignment) {
        let Some(&gene) = self.genes.choose(self.random) else { return };
        let host_of = |slots: &Option<Vec<Slot>>| Some(slots.as_ref()?[0].host);
        match self.random.random_range(0..4) {
            0 => assignment[gene] = None,
            1 => {
                let host = host_of(&assignment[gene]);
                assignment
                    .iter_mut()
                    .filter(|slots| host_of(slots) == host)
                    .for_each(|s| *s = None);
            }
            2 => {
                let host = self.batch.shortlists[gene].choose(self.random).copied();
                assignment[gene] = host.and_then(|host| self.any_slots(gene, host));
            }
            _ => {
                let other = self.genes.choose(self.random).copied().unwrap_or(gene);
                let (here, there) = (host_of(&assignment[gene]), host_of(&assignment[other]));
                assignment[other] = here.and_then(|host| self.any_slots(other, host));
                assignment[gene] = there.and_then(|host| self.any_slots(gene, host));
            }
        }
    }

    /// Slots on this host that the request could have if it were alone.
    fn any_slots(&mut self, gene: usize, index: usize) -> Option<Vec<Slot>> {
        let request = self.batch.requests[gene];
        let fit = HostFit { request, host: &self.batch.hosts[index], index };
        let has_room = |gpu_type: &_| fit.room(*gpu_type) == request.ranks;
        let ranks = request.ranks as usize;
        Some(match fit.gpu_types().filter(has_room).choose(self.random)? {
            None => vec![fit.slot(None); ranks],
            Some(gpu_type) => {
                let slots = fit.devices(gpu_type).map(|(device, _)| fit.slot(Some(device)));
                slots.sample(self.random, ranks).into_iter().sorted().collect()
            }
        })
    }
}
