//! Finds the tolls: the dual of a linear program in which jobs resize for free.
//!
//! Each buyer spreads its time over its offers by a softmax of their profits, which smooths the
//! program, and a toll rises while its track is asked for more than it has.

use super::buyers::Buyer;
use super::{Tariff, Tolls};
use crate::planning::search::timeline::Timeline;

const ROUNDS: f64 = 30.0;
/// Offers whose costs differ by this share of the typical cost count as about equally good.
const SOFTNESS: f64 = 0.02;
/// Tolls and their steps, in multiples of a GPU's typical cost.
const HIGHEST_TOLL: f64 = 10.0;
const FIRST_STEP: f64 = 0.02;
/// Asking for this share too much or too little moves a toll by its whole step.
const FULL_IMBALANCE: f64 = 0.2;
/// Newcomers are charged for in full where they are expected to take this share of a track.
const NEWCOMERS_MATTER: f64 = 0.1;

pub fn clear(tariff: &mut Tariff, buyers: Vec<Buyer>, room: &Timeline, effort: f64) {
    let slots = tariff.starts.len() - 1;
    let offers = || buyers.iter().flat_map(|buyer| &buyer.offers);
    let watts_per_gpu = offers().map(|offer| offer.watts).sum::<f64>()
        / offers().map(|offer| offer.need.gpus()).sum::<f64>().max(1e-3);
    let gpu_cost = tariff.typical * watts_per_gpu;

    let mut stalls: Vec<_> = (room.tracks().iter())
        .flat_map(|track| {
            tariff.starts.windows(2).map(|slot| {
                let time = slot[0]..slot[1];
                let free = |segment: usize| {
                    track.free[segment].max(0) as f64 * room.overlap(segment, &time)
                };
                Stall {
                    supply: room.segments(&time).map(free).sum(),
                    step: FIRST_STEP,
                    ..Stall::default()
                }
            })
        })
        .collect();
    let mut bidders: Vec<_> = buyers.iter().map(|buyer| Bidder::new(buyer, tariff)).collect();

    for _ in 0..(ROUNDS * effort.min(4.0)) as usize {
        stalls.iter_mut().for_each(|stall| (stall.asked, stall.expected) = (0.0, 0.0));
        for bidder in &mut bidders {
            bidder.bid(tariff);
            bidder.report(tariff, &mut stalls);
        }
        let mut moved = false;
        for (booth, stalls) in tariff.booths.iter_mut().zip(stalls.chunks_exact_mut(slots)) {
            let unit = gpu_cost * booth.measure.as_gpus(1.0);
            for (slot, stall) in stalls.iter_mut().enumerate() {
                let toll = (booth.all[slot] + unit * stall.nudge()).clamp(0.0, HIGHEST_TOLL * unit);
                moved |= (toll - booth.all[slot]).abs() > 1e-3 * unit;
                let matter = stall.expected / (NEWCOMERS_MATTER * stall.supply).max(1e-9);
                (booth.all[slot], booth.newcomers[slot]) = (toll, toll * matter.min(1.0));
            }
        }
        if !moved {
            break;
        }
    }
}

/// One track during one slot, in its measure times seconds.
#[derive(Clone, Copy, Default)]
struct Stall {
    supply: f64,
    asked: f64,
    /// The part of what is asked that is for jobs yet to come.
    expected: f64,
    step: f64,
    imbalance: f64,
}

impl Stall {
    /// The next change of the toll. Its step grows while the imbalance keeps its sign.
    fn nudge(&mut self) -> f64 {
        let imbalance = (self.asked - self.supply) / self.supply.max(self.asked).max(1e-9);
        if imbalance * self.imbalance > 0.0 {
            self.step = (self.step * 1.25).min(1.0);
        } else if self.imbalance != 0.0 {
            self.step *= 0.5;
        }
        self.imbalance = imbalance;
        self.step * (imbalance / FULL_IMBALANCE).clamp(-1.0, 1.0)
    }
}

struct Bidder<'a> {
    buyer: &'a Buyer,
    /// What doing all of its work is worth to it.
    worth: f64,
    /// The typical cost of all of its work.
    scale: f64,
    temperature: f64,
    /// The share of its work that it can do at all.
    target: f64,
    /// A row of offers for each of its slots.
    prices: Vec<f64>,
    /// The seconds that it asks for, where those are not negligible: slot, offer, seconds.
    bids: Vec<(usize, usize, f64)>,
    done: f64,
}

impl<'a> Bidder<'a> {
    fn new(buyer: &'a Buyer, tariff: &Tariff) -> Self {
        let joules = buyer
            .offers
            .iter()
            .map(|offer| offer.watts / offer.speed)
            .fold(f64::INFINITY, f64::min);
        let scale = tariff.typical * joules;
        let window_s: f64 = buyer.slots.iter().map(|slot| slot.1).sum();
        let slowest = buyer.offers.iter().map(|offer| offer.speed).fold(f64::INFINITY, f64::min);
        Self {
            buyer,
            worth: scale,
            scale,
            temperature: SOFTNESS * scale * (2.0 * buyer.share / window_s).max(slowest),
            target: buyer.share.min(0.95 * window_s * buyer.top_speed()),
            prices: Vec::new(),
            bids: Vec::new(),
            done: 0.0,
        }
    }

    /// Adjusts its worth until it asks for about as much as its work needs.
    fn bid(&mut self, tariff: &Tariff) {
        let offers = &self.buyer.offers;
        self.prices.clear();
        for &(slot, _, impatience) in &self.buyer.slots {
            self.prices.extend(offers.iter().map(|offer| {
                tariff.price(slot, Tolls::All, offer.need, offer.watts)
                    + tariff.typical * impatience * offer.watts
            }));
        }
        let (mut low, mut high) =
            (-2.0 * HIGHEST_TOLL * self.scale, 2.0 * HIGHEST_TOLL * self.scale);
        let mut reach = 0.05 * self.scale;
        for _ in 0..12 {
            let slope = self.respond();
            let error = (self.target / self.done.max(1e-30)).ln();
            if error > 0.0 {
                low = self.worth
            } else {
                high = self.worth
            }
            let newton = error * self.done / slope;
            let next = self.worth
                + if newton.abs() < reach && newton != 0.0 {
                    newton
                } else {
                    reach.copysign(error)
                };
            self.worth = if (low..high).contains(&next) { next } else { low.midpoint(high) };
            if error.abs() < 0.1 {
                break;
            }
            reach *= 2.0;
        }
    }

    /// Bids at the present worth, and returns how fast the work done grows with that.
    fn respond(&mut self) -> f64 {
        const NEGLIGIBLE: f64 = -8.0;
        let (offers, sharpness) = (&self.buyer.offers, 1.0 / self.temperature);
        let mut variance = 0.0;
        self.done = 0.0;
        self.bids.clear();
        for (&(slot, seconds, _), prices) in
            self.buyer.slots.iter().zip(self.prices.chunks_exact(offers.len()))
        {
            let profits = offers
                .iter()
                .zip(prices)
                .map(|(offer, price)| (self.worth * offer.speed - price) * sharpness);
            let top = profits.clone().fold(0.0, f64::max);
            let first = self.bids.len();
            let odds = profits.enumerate().filter(|(_, profit)| profit - top > NEGLIGIBLE);
            self.bids.extend(odds.map(|(offer, profit)| (slot, offer, (profit - top).exp())));
            let bids = &mut self.bids[first..];
            let pause = if -top > NEGLIGIBLE && !bids.is_empty() { (-top).exp() } else { 0.0 };
            let total = pause + bids.iter().map(|bid| bid.2).sum::<f64>();
            let (mut mean, mut square) = (0.0, 0.0);
            for (_, offer, odds) in bids {
                let (share, speed) = (*odds / total, offers[*offer].speed);
                mean += share * speed;
                square += share * speed * speed;
                *odds = share * seconds;
            }
            self.done += seconds * mean;
            variance += seconds * (square - mean * mean);
        }
        variance.max(0.0) * sharpness
    }

    fn report(&self, tariff: &Tariff, stalls: &mut [Stall]) {
        let count = self.buyer.count * (self.target / self.done.max(1e-30)).min(2.0);
        for (booth, stalls) in
            tariff.booths.iter().zip(stalls.chunks_exact_mut(tariff.starts.len() - 1))
        {
            for &(slot, offer, seconds) in &self.bids {
                let asked =
                    count * seconds * booth.measure.of(self.buyer.offers[offer].need) as f64;
                stalls[slot].asked += asked;
                stalls[slot].expected += if self.buyer.is_expected { asked } else { 0.0 };
            }
        }
    }
}
