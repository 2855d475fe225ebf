//! A genetic algorithm that improves on the greedy answers for a batch.
//!
//! A gene is one request's seats. Crossover and mutation may overbook or leave requests out, and
//! [`Batch::repair`] makes a solution of whatever they produce.

use itertools::Itertools;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};

use super::Slot;
use super::batch::{Batch, Seating, Solution};
use super::vacancy::Vacancy;

const POPULATION: usize = 8;
/// The best of a generation pass into the next unchanged, so the best never gets worse.
const ELITE: usize = 2;
/// In hosts priced and requests seated.
const WORK_PER_REQUEST: u64 = 1000;
/// Generations without progress after which the search gives up.
const PATIENCE: u32 = 40;

/// `seeds` are best first, and there is at least one.
pub fn evolve(batch: &mut Batch, seeds: Vec<Solution>, random: &mut ChaCha8Rng) -> Solution {
    let genes = batch.viable();
    let work_limit = batch.work_done() + WORK_PER_REQUEST * genes.len() as u64;
    let mut breeder = Breeder { batch, random, genes };
    let mut population = seeds;
    let mut stagnation = 0;
    while stagnation < PATIENCE && breeder.batch.work_done() < work_limit {
        let best = population[0].score.clone();
        let mut next = population.iter().take(ELITE).cloned().collect_vec();
        while next.len() < POPULATION && breeder.batch.work_done() < work_limit {
            next.push(breeder.child(&population, f64::from(stagnation) / f64::from(PATIENCE)));
        }
        next.sort_by(|a, b| a.score.cmp(&b.score));
        // Equal scores are nearly always one solution with like requests or hosts exchanged.
        next.dedup_by(|a, b| a.score == b.score);
        stagnation = if next[0].score < best { 0 } else { stagnation + 1 };
        population = next;
    }
    population.swap_remove(0)
}

struct Breeder<'b, 'a> {
    batch: &'b mut Batch<'a>,
    random: &'b mut ChaCha8Rng,
    /// The requests that could have seats, in the order in which the next repair takes them.
    genes: Vec<usize>,
}

impl Breeder<'_, '_> {
    /// The rates adapt: a good parent is changed little while the search makes progress, and a
    /// poor one, or any as `stagnation` goes from 0 to 1, is changed more.
    fn child(&mut self, population: &[Solution], stagnation: f64) -> Solution {
        let [rank, mate] = [(); 2].map(|()| self.tournament(population.len()));
        let unrest = stagnation.max(rank as f64 / POPULATION as f64);
        let parent = &population[rank].seating;
        let mut seating = if rank != mate && self.random.random_bool(0.2 + 0.6 * unrest) {
            self.crossover(parent, &population[mate].seating)
        } else {
            parent.clone()
        };
        self.mutate(&mut seating);
        while self.random.random_bool(0.4 + 0.4 * unrest) {
            self.mutate(&mut seating);
        }
        self.genes.shuffle(self.random);
        self.batch.repair(seating, &self.genes)
    }

    fn tournament(&mut self, size: usize) -> usize {
        self.random.random_range(0..size).min(self.random.random_range(0..size))
    }

    /// Takes about half of the hosts as one parent filled them and the rest as the other did,
    /// because requests are good or bad by the company they keep on a host.
    fn crossover(&mut self, mother: &Seating, father: &Seating) -> Seating {
        let mask: u64 = self.random.random();
        let is_mothers = |seats: &[Slot]| mask >> (seats[0].host % 64) & 1 == 1;
        let inherit = |(mothers, fathers): (&Option<Vec<Slot>>, &Option<Vec<Slot>>)| {
            let mothers = mothers.as_ref().filter(|seats| is_mothers(seats));
            mothers.or(fathers.as_ref().filter(|seats| !is_mothers(seats))).cloned()
        };
        mother.iter().zip(father).map(inherit).collect()
    }

    /// Unseats a request or all on its host, for repair to seat anew, or sends it somewhere.
    fn mutate(&mut self, seating: &mut Seating) {
        let Some(&gene) = self.genes.choose(self.random) else { return };
        let host_of = |seats: &Option<Vec<Slot>>| Some(seats.as_ref()?[0].host);
        match self.random.random_range(0..4) {
            0 => seating[gene] = None,
            1 => {
                let host = host_of(&seating[gene]);
                seating.iter_mut().filter(|seats| host_of(seats) == host).for_each(|s| *s = None);
            }
            2 => {
                let host = self.batch.shortlists[gene].choose(self.random).copied();
                seating[gene] = host.and_then(|host| self.any_seats(gene, host));
            }
            _ => {
                let other = self.genes.choose(self.random).copied().unwrap_or(gene);
                let (here, there) = (host_of(&seating[gene]), host_of(&seating[other]));
                seating[other] = here.and_then(|host| self.any_seats(other, host));
                seating[gene] = there.and_then(|host| self.any_seats(gene, host));
            }
        }
    }

    /// Seats on this host that the request could have if it were alone.
    fn any_seats(&mut self, gene: usize, index: usize) -> Option<Vec<Slot>> {
        let request = self.batch.requests[gene];
        let vacancy = Vacancy { request, host: &self.batch.hosts[index], index };
        let has_room = |gpu_type: &_| vacancy.room(*gpu_type) == request.ranks;
        let ranks = request.ranks as usize;
        Some(match vacancy.gpu_types().filter(has_room).choose(self.random)? {
            None => vec![vacancy.seat(None); ranks],
            Some(gpu_type) => {
                let seats = vacancy.devices(gpu_type).map(|(device, _)| vacancy.seat(Some(device)));
                seats.sample(self.random, ranks).into_iter().sorted().collect()
            }
        })
    }
}
