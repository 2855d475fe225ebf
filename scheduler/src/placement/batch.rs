//! A batch of requests as a problem to be searched: its solutions, their repair and their score.

use std::cmp::Reverse;

use itertools::Itertools;

use super::draft::Draft;
use super::greedy::Greedy;
use super::pricing::{Price, Pricing};
use super::vacancy::room;
use super::{Host, Layout, Request, Slot};
use crate::{Cpus, GpuNeed, Gpus, Mib};

/// For each request of the batch, its seats if it has any.
pub type Seating = Vec<Option<Vec<Slot>>>;

/// Less is better, and each field outranks those after it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    /// The GPUs and the requests turned away at each priority, highest first.
    pub turned_away: Vec<(Gpus, u32)>,
    /// The nodes that the jobs spread to.
    pub nodes: usize,
    pub price: Price,
}

/// Overbooks nothing, and turns a request away only if its equals and betters leave it no room.
#[derive(Clone, Debug)]
pub struct Solution {
    pub score: Score,
    pub seating: Seating,
}

pub struct Batch<'a> {
    pub hosts: &'a [Host],
    /// By falling priority.
    pub requests: &'a [&'a Request],
    /// For each request, the hosts that suited it best before any other was seated.
    pub shortlists: Vec<Vec<usize>>,
    /// For each request, whether it would fit if it were alone.
    viable: Vec<bool>,
    gpus: Vec<Gpus>,
    greedy: Greedy<'a>,
    draft: Draft<'a>,
    requests_seated: u64,
}

impl<'a> Batch<'a> {
    pub fn new(hosts: &'a [Host], requests: &'a [&'a Request], pricing: Pricing<'a>) -> Self {
        let (greedy, draft) = (Greedy::new(pricing), Draft::new(hosts));
        let may_span = |request: &Request| request.layout == Layout::AnyNodes;
        let most_nodes = |r: &&Request| if may_span(r) { r.ranks as usize } else { 1 };
        let length = requests.iter().map(most_nodes).sum::<usize>().min(hosts.len());
        let mut shortlists = Vec::<Vec<usize>>::new();
        for (index, request) in requests.iter().enumerate() {
            shortlists.push(match requests[..index].iter().position(|other| other == request) {
                Some(twin) => shortlists[twin].clone(),
                None => greedy.shortlist(&draft, request, length),
            });
        }
        let viable = (requests.iter().zip(&shortlists))
            .map(|(r, list)| !list.is_empty() || may_span(r) && room(hosts, r) == r.ranks)
            .collect();
        let gpus = requests.iter().map(|request| request.gpus(hosts)).collect();
        Self { hosts, requests, shortlists, viable, gpus, greedy, draft, requests_seated: 0 }
    }

    /// The requests that there is anything to decide about.
    pub fn viable(&self) -> Vec<usize> {
        self.viable.iter().positions(|&viable| viable).collect()
    }

    pub fn work_done(&self) -> u64 {
        self.greedy.offers_made() + self.requests_seated
    }

    /// The greedy answers, best first: in order of arrival, most GPUs first and most CPUs first.
    pub fn seeds(&mut self) -> Vec<Solution> {
        let cpus = |index: usize| self.requests[index].beside_gpus(self.requests[index].ranks).0;
        let arrival = self.viable();
        let by_gpus = arrival.iter().copied().sorted_by_key(|&i| Reverse((self.gpus[i], cpus(i))));
        let by_cpus = arrival.iter().copied().sorted_by_key(|&i| Reverse(cpus(i)));
        let orders = [arrival, by_gpus.collect(), by_cpus.collect()];
        let solve = |order: Vec<usize>| self.repair(vec![None; self.requests.len()], &order);
        orders.into_iter().unique().map(solve).sorted_by(|a, b| a.score.cmp(&b.score)).collect()
    }

    /// Whether every request has whole GPUs on one node and needs nothing else. Nothing can be
    /// stranded then, so a search has next to nothing to gain.
    pub fn is_settled_by(&self, solution: &Solution) -> bool {
        let is_plain = |request: &Request| {
            request.demand.gpu == GpuNeed::Whole && request.beside_gpus(1) == (Cpus::ZERO, Mib(0))
        };
        let is_together = |seats: &Vec<Slot>| seats.iter().map(|seat| seat.host).all_equal();
        (self.viable().into_iter()).all(|index| {
            is_plain(self.requests[index])
                && solution.seating[index].as_ref().is_some_and(is_together)
        })
    }

    /// Makes a solution of any wishes. Those that can be granted are, in `order`, and the other
    /// requests are then seated greedily.
    pub fn repair(&mut self, mut seating: Seating, order: &[usize]) -> Solution {
        // While there is room for all, priority has nothing to decide, and a request is better
        // seated knowing where all others sit.
        let wished = seating.clone();
        if !self.seat_tiers(&mut seating, [order]) {
            seating = wished;
            let order =
                order.iter().copied().sorted_by_key(|&i| Reverse(self.requests[i].priority));
            let (order, requests) = (order.collect_vec(), self.requests);
            let tiers = order.chunk_by(|&a, &b| requests[a].priority == requests[b].priority);
            self.seat_tiers(&mut seating, tiers);
        }
        Solution { score: self.score(&seating), seating }
    }

    /// Returns whether all were seated.
    fn seat_tiers<'t>(
        &mut self,
        seating: &mut Seating,
        tiers: impl IntoIterator<Item = &'t [usize]>,
    ) -> bool {
        self.draft.clear();
        let mut seated_all = true;
        for tier in tiers {
            self.requests_seated += tier.len() as u64;
            for &index in tier {
                let request = self.requests[index];
                seating[index].take_if(|seats| !self.draft.still_has(request, seats));
                self.draft.book(request, seating[index].as_deref().unwrap_or_default());
            }
            for &index in tier {
                if seating[index].is_none() {
                    let request = self.requests[index];
                    seating[index] =
                        self.greedy.seat(&self.draft, request, &self.shortlists[index]);
                    self.draft.book(request, seating[index].as_deref().unwrap_or_default());
                    seated_all &= seating[index].is_some();
                }
            }
        }
        seated_all
    }

    /// Scores `seating`, which is what the draft holds.
    fn score(&self, seating: &Seating) -> Score {
        let mut score = Score { turned_away: vec![], nodes: 0, price: 0 };
        let by_priority = (0..self.requests.len()).chunk_by(|&i| self.requests[i].priority);
        for (_, tier) in &by_priority {
            let refused = tier.filter(|&index| seating[index].is_none());
            let add = |(gpus, count), index: usize| (gpus + self.gpus[index], count + 1);
            score.turned_away.push(refused.fold((Gpus::ZERO, 0), add));
        }
        for (request, seats) in self.requests.iter().zip(seating) {
            let hosts = seats.iter().flatten().map(|seat| seat.host).dedup();
            score.nodes += hosts.filter(|&host| request.is_new_to(host)).count();
        }
        let pricing = &self.greedy.pricing;
        for &index in self.draft.touched() {
            let (before, after) = (&self.hosts[index], self.draft.host(index));
            let price =
                pricing.of_change(index, before, pricing.spare(before), pricing.spare(after));
            score.price = score.price.saturating_add(price);
        }
        score
    }
}
