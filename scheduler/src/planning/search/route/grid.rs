//! What each of a job's lanes costs in each piece of time.

use super::pieces::{Piece, Pieces};
use super::trellis::Lane;
use super::{LOYALTY_IN_MONEY, Router};
use crate::Instant;
use crate::planning::search::tariff::{Tariff, Tolls};
use crate::planning::search::work::{Cursor, Leg, Pace};

/// Among routes that take equally much, the earlier wins by this share over the whole window.
const EARLINESS: f64 = 0.01;
/// Next to an excess over the ceiling, how little the GPUs below it count.
const BELOW_CEILING: f64 = 1e-3;

/// What a route is to spend least of.
#[derive(Clone, Copy)]
pub enum Currency<'a> {
    Money(&'a Tariff, Tolls),
    GpuTime,
    Excess,
}

pub struct Grid {
    pub start: Instant,
    pub lanes: Vec<Lane>,
    pub pieces: Vec<Piece>,
    /// Cost a second at the middle of each piece: a row of lanes for each.
    prices: Vec<f64>,
    /// For each lane, how much its price rises a second.
    slopes: Vec<f64>,
}

impl Grid {
    pub fn new(
        router: &Router,
        paces: &[Pace],
        cursor: &Cursor,
        until: Instant,
        currency: Currency,
    ) -> Self {
        let (job, now) = (router.job, router.problem.now);
        // The size of a pace's price, by which fees and credits are measured.
        let scale = |pace: &Pace| match currency {
            Currency::Money(tariff, _) => tariff.typical * pace.watts,
            Currency::GpuTime => job.work.need(pace.shape).gpus().max(1e-3),
            Currency::Excess => job.work.need(pace.shape).gpus().max(1e-3) * BELOW_CEILING,
        };
        let impatience = match currency {
            Currency::Money(..) => Tariff::impatience(job),
            Currency::GpuTime | Currency::Excess => EARLINESS / (until - now).secs().max(1e-3),
        };
        let (lanes, paces) = Lane::all(paces, cursor, |pace| scale(pace) * pace.fee_s);
        let slopes: Vec<_> = paces.iter().map(|pace| scale(pace) * impatience).collect();
        let loyal = cursor.at == job.origin.at;
        let credit = |(lane, pace): (&Lane, &&Pace)| {
            if loyal && lane.carries_on { LOYALTY_IN_MONEY * scale(pace) } else { 0.0 }
        };
        let credits: Vec<_> = lanes.iter().zip(&paces).map(credit).collect();

        let (mut pieces, mut prices) =
            (Vec::with_capacity(64), Vec::with_capacity(64 * lanes.len()));
        let mut add = |piece: Piece, price: &dyn Fn(&Pace) -> f64| {
            let middle_s = (piece.start - now).secs() + piece.secs() / 2.0;
            let terms = paces.iter().zip(&slopes).zip(&credits);
            prices.extend(
                terms.map(|((pace, slope), credit)| price(pace) + slope * middle_s - credit),
            );
            pieces.push(piece);
        };
        for piece in Pieces::new(router, cursor, until) {
            match currency {
                Currency::Money(tariff, tolls) => {
                    for (slot, time) in tariff.slots_in(piece.start..piece.end) {
                        let mut part = piece;
                        (part.start, part.end) = (time.start, time.end);
                        add(part, &|pace| {
                            tariff.price(slot, tolls, job.work.need(pace.shape), pace.watts)
                        });
                    }
                }
                Currency::GpuTime => add(piece, &scale),
                Currency::Excess => add(piece, &|pace| {
                    scale(pace)
                        + router.timeline.excess_of(piece.segment, job.work.need(pace.shape))
                }),
            }
        }
        router.problem.spend(2 * prices.len());
        Self { start: cursor.at, lanes, pieces, prices, slopes }
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Piece, &[f64])> {
        self.pieces.iter().zip(self.prices.chunks_exact(self.lanes.len().max(1)))
    }

    /// The index of the lane that `leg` runs in.
    pub fn lane_of(&self, leg: &Leg) -> usize {
        let holds =
            |lane: &Lane| lane.shape == leg.shape && (!lane.carries_on || leg.start == self.start);
        self.lanes.iter().position(holds).unwrap_or_default()
    }

    /// What `lane` costs from the start of a piece until `at`, which lies in it.
    pub fn cost_within(&self, piece: usize, lane: usize, at: Instant) -> f64 {
        let seconds = (at - self.pieces[piece].start).secs();
        let before_middle_s = (self.pieces[piece].secs() - seconds) / 2.0;
        seconds
            * (self.prices[piece * self.lanes.len() + lane] - self.slopes[lane] * before_middle_s)
    }

    pub fn cost(&self, leg: &Leg) -> f64 {
        let lane = self.lane_of(leg);
        let first = self.pieces.partition_point(|piece| piece.end <= leg.start);
        let covered =
            (first..self.pieces.len()).take_while(|&piece| self.pieces[piece].start < leg.end);
        let costs =
            covered.map(|piece| self.cost_within(piece, lane, leg.end.min(self.pieces[piece].end)));
        self.lanes[lane].fee + costs.sum::<f64>() - self.cost_within(first, lane, leg.start)
    }
}
