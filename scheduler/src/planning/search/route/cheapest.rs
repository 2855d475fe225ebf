//! Routes that do their work by a given time for the least.
//!
//! The need to do all the steps is relaxed into a worth for each step. The worth is adjusted until
//! two best paths bracket the work, and the answer is spliced from those two.

use super::grid::Grid;
use super::trellis::Trellis;
use crate::planning::search::problem::Problem;
use crate::planning::search::work::Leg;
use crate::{Instant, Span};

const MAX_SWEEPS: usize = 16;
/// A sweep that gains less than this share ends the bracketing.
const CLOSE_ENOUGH: f64 = 2e-4;
const SPLICE_HALVINGS: usize = 14;

#[derive(Default)]
struct Sweep {
    legs: Vec<Leg>,
    steps: f64,
    cost: f64,
}

impl Grid {
    /// The cheapest legs found that do `steps`, if any do.
    pub fn cheapest(&self, steps: f64, problem: &Problem) -> Option<Vec<Leg>> {
        let unbroken = self.cheapest_unbroken(steps, problem).map(|leg| vec![leg]);
        let Some((short, ample)) = self.bracket(steps, unbroken.as_deref(), problem) else {
            return unbroken;
        };
        let (start, end) = (self.start, self.pieces.last()?.end);
        let early = self.splice(&ample.legs, &short.legs, steps, end, start);
        let late = self.splice(&short.legs, &ample.legs, steps, start, end);
        problem.spend(8 * SPLICE_HALVINGS * (short.legs.len() + ample.legs.len()));

        let candidates = unbroken.into_iter().chain([ample.legs, early, late]);
        let priced = candidates.filter_map(|legs| self.trim(legs, steps)).map(|legs| {
            let cost: f64 = legs.iter().map(|leg| self.cost(leg)).sum();
            (legs, cost)
        });
        priced.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(legs, _)| legs)
    }

    /// The cheapest single leg that does `steps`. It starts or ends where a piece does.
    pub fn cheapest_unbroken(&self, steps: f64, problem: &Problem) -> Option<Leg> {
        problem.spend(6 * self.pieces.len() * self.lanes.len());
        let mut best: Option<(f64, Leg)> = None;
        let mut before = Vec::with_capacity(self.pieces.len() + 1);
        for (index, lane) in self.lanes.iter().enumerate() {
            let length =
                Span::from_secs_f64(lane.restart_s + steps / lane.speed).max(Span::from_millis(1));
            let mut first = 0;
            for run in self.pieces.chunk_by(|a, b| lane.is_open(a) == lane.is_open(b)) {
                let (offset, start, end) = (first, run[0].start, run[run.len() - 1].end);
                first += run.len();
                if !lane.is_open(&run[0]) || end - start < length || (lane.carries_on && offset > 0)
                {
                    continue;
                }
                before.clear();
                before.push(0.0);
                for (piece, at) in (offset..).zip(run) {
                    before.push(before[piece - offset] + self.cost_within(piece, index, at.end));
                }
                // Both ends of the leg only move forward, so each keeps its place in the run.
                let cost_until = |place: &mut usize, at: Instant| {
                    while run[*place].end < at {
                        *place += 1;
                    }
                    before[*place] + self.cost_within(offset + *place, index, at)
                };
                let aligned = run.iter().map(|piece| piece.end - length).filter(|&at| at > start);
                let starts = itertools::merge(run.iter().map(|piece| piece.start), aligned);
                let last = if lane.carries_on { start } else { end - length };
                let (mut head, mut tail) = (0, 0);
                for start in starts.take_while(|&start| start <= last) {
                    let leg = Leg { start, end: start + length, shape: lane.shape };
                    let cost =
                        lane.fee + cost_until(&mut head, leg.end) - cost_until(&mut tail, start);
                    if best.is_none_or(|(least, _)| cost < least) {
                        best = Some((cost, leg));
                    }
                }
            }
        }
        best.map(|(_, leg)| leg)
    }

    /// Neighbours on the frontier of cost against work: one does too little, the other enough.
    fn bracket(
        &self,
        steps: f64,
        guess: Option<&[Leg]>,
        problem: &Problem,
    ) -> Option<(Sweep, Sweep)> {
        let sweep = |worth: f64| {
            problem.spend(self.pieces.len() * self.lanes.len());
            let mut trellis = Trellis::new(&self.lanes, worth, self.start);
            self.rows().for_each(|(piece, prices)| trellis.advance(piece, prices));
            Sweep {
                legs: trellis.legs(&trellis.best),
                steps: trellis.best.steps,
                cost: trellis.best.cost,
            }
        };
        let (mut short, mut ample) = (Sweep::default(), None);
        if let Some([leg]) = guess {
            let worth = self.cost(leg) / steps;
            let found = sweep(worth + 0.1 * worth.abs());
            if found.steps >= steps { ample = Some(found) } else { short = found }
        }
        let mut ample = ample.unwrap_or_else(|| sweep(self.overwhelming_worth()));
        if ample.steps < steps * (1.0 - 1e-12) {
            return None;
        }
        for _ in 0..MAX_SWEEPS {
            let worth = (ample.cost - short.cost) / (ample.steps - short.steps);
            let found = sweep(worth);
            let gain = worth * (found.steps - short.steps) - (found.cost - short.cost);
            if gain.is_nan() || gain <= CLOSE_ENOUGH * (worth * steps).abs() {
                break;
            }
            if found.steps >= steps { ample = found } else { short = found }
        }
        Some((short, ample))
    }

    /// A worth at which only the number of steps counts.
    fn overwhelming_worth(&self) -> f64 {
        let dearest = self
            .rows()
            .flat_map(|(_, prices)| prices)
            .fold(1e-30, |most, price| price.abs().max(most));
        let slowest = self.lanes.iter().map(|lane| lane.speed).fold(f64::INFINITY, f64::min);
        1e6 * dearest / slowest
    }

    /// `first` up to a cut and `second` after it. A cut at `ample` does all of `steps` and one at
    /// `short` does not; the cut chosen lies between them and only just does.
    fn splice(
        &self,
        first: &[Leg],
        second: &[Leg],
        steps: f64,
        mut ample: Instant,
        mut short: Instant,
    ) -> Vec<Leg> {
        let mut legs = Vec::with_capacity(first.len() + second.len());
        for _ in 0..SPLICE_HALVINGS {
            let cut = Instant::from_millis(ample.millis().midpoint(short.millis()));
            self.join(first, second, cut, &mut legs);
            let done: f64 = legs.iter().map(|leg| self.steps_in(leg)).sum();
            if done >= steps { ample = cut } else { short = cut }
        }
        self.join(first, second, ample, &mut legs);
        legs
    }

    fn join(&self, first: &[Leg], second: &[Leg], cut: Instant, legs: &mut Vec<Leg>) {
        legs.clear();
        let before = first.iter().take_while(|leg| leg.start < cut);
        legs.extend(before.map(|leg| Leg { end: leg.end.min(cut), ..*leg }));
        let release = self
            .pieces
            .iter()
            .find(|piece| piece.released)
            .map_or(Instant::NEVER, |piece| piece.start);
        for leg in second.iter().filter(|leg| leg.end > cut) {
            let start = leg.start.max(cut);
            match legs.last_mut() {
                Some(last) if last.end == start && last.shape == leg.shape => last.end = leg.end,
                _ if start == leg.start => legs.push(*leg),
                _ => legs.push(Leg { start: start.max(release), ..*leg }),
            }
        }
        legs.retain(|leg| self.steps_in(leg) > 0.0);
    }

    fn steps_in(&self, leg: &Leg) -> f64 {
        let lane = &self.lanes[self.lane_of(leg)];
        ((leg.end - leg.start).secs() - lane.restart_s) * lane.speed
    }

    /// Ends `legs` where they have done `steps`, if they do.
    fn trim(&self, mut legs: Vec<Leg>, mut steps: f64) -> Option<Vec<Leg>> {
        for index in 0..legs.len() {
            let leg = &mut legs[index];
            let lane = &self.lanes[self.lane_of(leg)];
            let end = leg.start
                + Span::from_secs_f64(lane.restart_s + steps / lane.speed)
                    .max(Span::from_millis(1));
            if end <= leg.end {
                leg.end = end;
                legs.truncate(index + 1);
                return Some(legs);
            }
            steps -= self.steps_in(leg);
        }
        None
    }
}
