//! The best seats for one request, given all other bookings.

use std::cell::Cell;
use std::cmp::Reverse;

use itertools::Itertools;

use super::draft::Draft;
use super::pricing::{Price, Pricing};
use super::vacancy::Vacancy;
use super::{Device, Layout, Request, Slot};
use crate::{GpuNeed, GpuType, Gpus};

/// Seats on one or more hosts. Less is better, so ties go to the first host.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    new_nodes: u32,
    price: Price,
    /// Those on one host are next to each other.
    seats: Vec<Slot>,
}

pub struct Greedy<'a> {
    pub pricing: Pricing<'a>,
    offers_made: Cell<u64>,
}

impl<'a> Greedy<'a> {
    pub fn new(pricing: Pricing<'a>) -> Self {
        Self { pricing, offers_made: Cell::new(0) }
    }

    /// The work done so far.
    pub fn offers_made(&self) -> u64 {
        self.offers_made.get()
    }

    /// The `length` best hosts that could each take the whole request, best first.
    pub fn shortlist(&self, draft: &Draft, request: &Request, length: usize) -> Vec<usize> {
        let offers = draft.vacancies(request).filter_map(|vacancy| self.for_all_ranks(vacancy));
        offers.k_smallest_relaxed(length).map(|offer| offer.seats[0].host).collect()
    }

    /// `shortlist` dates from the empty draft, and is longer than the list of touched hosts can
    /// get. Its order still holds for the untouched ones, so only the first of those is asked.
    pub fn seat(&self, draft: &Draft, request: &Request, shortlist: &[usize]) -> Option<Vec<Slot>> {
        let on_one_node = || {
            let untouched = shortlist.iter().find(|&&host| !draft.is_touched(host));
            let hosts = draft.touched().iter().chain(untouched);
            hosts.filter_map(|&host| self.for_all_ranks(draft.vacancy(request, host))).min()
        };
        let offer = match request.layout {
            Layout::OneNode { .. } => on_one_node(),
            Layout::AnyNodes if !request.held.is_empty() => self.across_nodes(draft, request),
            Layout::AnyNodes => on_one_node().or_else(|| self.across_nodes(draft, request)),
        };
        offer.map(|offer| offer.seats)
    }

    fn for_all_ranks(&self, vacancy: Vacancy) -> Option<Offer> {
        let ranks = vacancy.request.ranks;
        if !vacancy.has_cpus_and_memory_for(ranks) {
            return None;
        }
        vacancy.gpu_types().filter_map(|gpu_type| self.offer(vacancy, gpu_type, ranks)).min()
    }

    fn across_nodes(&self, draft: &Draft, request: &Request) -> Option<Offer> {
        let gpu_types = draft.vacancies(request).flat_map(Vacancy::gpu_types).dedup().unique();
        gpu_types.filter_map(|gpu_type| self.on_fewest_nodes(draft, request, gpu_type)).min()
    }

    /// Fills the job's own hosts and then the roomiest, until one host can take the rest.
    fn on_fewest_nodes(
        &self,
        draft: &Draft,
        request: &Request,
        gpu_type: Option<&GpuType>,
    ) -> Option<Offer> {
        let filled = |vacancy: Vacancy| self.offer(vacancy, gpu_type, vacancy.room(gpu_type));
        let mut full = draft.vacancies(request).filter_map(filled).collect_vec();
        full.sort_by_key(|offer| (offer.new_nodes, Reverse(offer.seats.len()), offer.price));

        let mut all = Offer::default();
        for (position, next) in full.iter().enumerate() {
            let wanted = request.ranks as usize - all.seats.len();
            if next.seats.len() >= wanted {
                let roomy = full[position..].iter().filter(|offer| offer.seats.len() >= wanted);
                let vacancies = roomy.map(|offer| draft.vacancy(request, offer.seats[0].host));
                all.add(&vacancies.filter_map(|v| self.offer(v, gpu_type, wanted as u32)).min()?);
                return Some(all);
            }
            all.add(next);
        }
        None
    }

    /// The best devices for `ranks` ranks, for which the host has the CPUs and RAM.
    fn offer(&self, vacancy: Vacancy, gpu_type: Option<&GpuType>, ranks: u32) -> Option<Offer> {
        let Vacancy { request, host, index } = vacancy;
        if ranks == 0 {
            return None;
        }
        self.offers_made.update(|count| count + 1);
        let seats = match gpu_type {
            None => vec![vacancy.seat(None); ranks as usize],
            Some(gpu_type) => self.best_devices(vacancy, gpu_type, ranks as usize)?,
        };
        let before = self.pricing.spare(host);
        let mut after = before;
        let (cpus, memory) = request.beside_gpus(ranks);
        after.free[0] -= cpus.as_f64();
        after.free[1] -= memory.0 as f64;
        for device in seats.iter().filter_map(|seat| Some(&host.devices[seat.device?])) {
            let share = device.share_for(request.demand.gpu);
            after.free[2] -= share.as_f64();
            after.in_holes += self.waste_added(device.free(), share);
        }
        let price = self.pricing.of_change(index, host, before, after);
        Some(Offer { new_nodes: request.is_new_to(index).into(), price, seats })
    }

    fn best_devices(
        &self,
        vacancy: Vacancy,
        gpu_type: &GpuType,
        count: usize,
    ) -> Option<Vec<Slot>> {
        let need = vacancy.request.demand.gpu;
        let misfit = |(_, device): &(usize, &Device)| {
            let waste = self.waste_added(device.free(), device.share_for(need));
            ((waste * 1e9) as Price, device.free())
        };
        let seat = |(index, _)| vacancy.seat(Some(index));
        let devices = vacancy.devices(gpu_type);
        // Most offers need no sorting: free devices are all alike, and most shares have one rank.
        let seats: Vec<_> = match (need, count) {
            (GpuNeed::Whole, _) => devices.take(count).map(seat).collect(),
            (_, 1) => vec![seat(devices.min_by_key(misfit)?)],
            _ => devices.sorted_by_key(misfit).take(count).map(seat).collect(),
        };
        (seats.len() == count).then_some(seats)
    }

    fn waste_added(&self, free: Gpus, share: Gpus) -> f64 {
        self.pricing.in_hole(free - share) - self.pricing.in_hole(free)
    }
}

impl Offer {
    fn add(&mut self, other: &Self) {
        self.new_nodes += other.new_nodes;
        self.price = self.price.saturating_add(other.price);
        self.seats.extend(&other.seats);
    }
}
