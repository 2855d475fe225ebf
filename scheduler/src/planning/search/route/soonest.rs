//! Routes that end as soon as they can.

use super::pieces::Pieces;
use super::trellis::{Lane, Path, Trellis};
use super::{LOYALTY_IN_TIME, Router};
use crate::planning::search::work::{Cursor, Leg, Pace, length_of};
use crate::{Instant, Span};

impl Router<'_> {
    /// Legs for the stage at `cursor`, and if it cannot be finished, those that get furthest.
    /// A GPU second counts as `toll` seconds of time, for what it holds up the jobs behind.
    pub(super) fn soonest_stage(&self, cursor: &Cursor, toll: f64) -> Vec<Leg> {
        let work = &self.job.work;
        let (lanes, _) = Lane::all(&work.stages[cursor.stage].paces, cursor, |pace| pace.fee_s);
        let price = |lane: &Lane| {
            toll * work.need(lane.shape).gpus()
                - if lane.carries_on { LOYALTY_IN_TIME } else { 0.0 }
        };
        let prices: Vec<_> = lanes.iter().map(price).collect();
        // What a step is worth: the time and toll that it takes in the best lane that is open at
        // the end. Until it is known which that is, the best of all is the guess.
        let worths = lanes.iter().zip(&prices).map(|(lane, price)| (1.0 + price) / lane.speed);
        let mut worth = worths.fold(f64::INFINITY, f64::min);
        let mut legs = Vec::new();
        for _ in 0..2 {
            let last_lane;
            (legs, last_lane) = self.race(cursor, &lanes, &prices, worth);
            let found =
                last_lane.map_or(1e3 * worth, |lane| (1.0 + prices[lane]) / lanes[lane].speed);
            if found < 1.5 * worth {
                break;
            }
            worth = found;
        }
        legs
    }

    /// The best legs at this `worth` of a step, and the lane in which they finish.
    fn race(
        &self,
        cursor: &Cursor,
        lanes: &[Lane],
        prices: &[f64],
        worth: f64,
    ) -> (Vec<Leg>, Option<usize>) {
        let mut trellis = Trellis::new(lanes, worth, cursor.at);
        let mut winner: Option<(f64, Path, usize)> = None;
        for piece in Pieces::new(self, cursor, Instant::NEVER) {
            let elapsed_s = (piece.start - cursor.at).secs();
            if winner.is_some_and(|(cost, ..)| cost <= elapsed_s * (1.0 - LOYALTY_IN_TIME)) {
                break;
            }
            // The last piece never ends, so cut it to a length that floats can still resolve.
            let needs_s = |lane: &Lane| lane.restart_s + cursor.steps / lane.speed;
            let enough = Span::from_secs_f64(1.0 + lanes.iter().map(needs_s).fold(0.0, f64::max));
            let mut reachable = piece;
            reachable.end = piece.end.min(piece.start + enough);
            trellis.advance(&reachable, prices);
            self.problem.spend(2 * lanes.len());

            for (index, lane) in lanes.iter().enumerate() {
                let path = trellis.paths[index];
                let surplus_s = (path.steps - cursor.steps) / lane.speed;
                if path.is_alive() && surplus_s > -1e-8 {
                    let cost = elapsed_s + reachable.secs() + path.cost
                        - (1.0 + prices[index]) * surplus_s;
                    if winner.is_none_or(|(least, ..)| cost < least) {
                        winner = Some((cost, trellis.finish(index, piece.end), index));
                    }
                }
            }
            if trellis.best.steps >= cursor.steps && winner.is_some() {
                break;
            }
        }
        match winner {
            Some((_, path, lane)) => (trellis.legs(&path), Some(lane)),
            None => (trellis.legs(&trellis.best), None),
        }
    }

    /// The one leg in which a rigid job ends soonest, or else the one that gets it furthest.
    pub(super) fn soonest_unbroken(&self, toll: f64) -> Option<Leg> {
        let (work, origin) = (&self.job.work, &self.job.origin);
        let whole = work.blended(origin);
        let stage = &work.stages[origin.stage];
        let (steps, paces) =
            if whole.paces.is_empty() { (origin.steps, &stage.paces) } else { (1.0, &whole.paces) };
        let length = |pace: &Pace| pace.restart + length_of(steps, pace);
        let mut runs: Vec<_> = paces.iter().map(|pace| (pace, length(pace), None)).collect();
        let (mut soonest, mut furthest) = (None::<(f64, Leg)>, None::<(f64, Leg)>);

        for piece in Pieces::new(self, origin, Instant::NEVER).filter(|piece| piece.released) {
            if soonest.is_some_and(|(cost, _)| cost <= (piece.start - origin.at).secs()) {
                break;
            }
            self.problem.spend(2 * runs.len());
            for (pace, length, since) in &mut runs {
                *since = piece.fits(pace.shape).then(|| since.unwrap_or(piece.start));
                let Some(start) = *since else { continue };
                let leg = Leg { start, end: piece.end.min(start + *length), shape: pace.shape };
                if leg.end - start == *length {
                    let gpu_s = work.need(pace.shape).gpus() * length.secs();
                    let cost = (leg.end - origin.at).secs() + toll * gpu_s;
                    if soonest.is_none_or(|(least, _)| cost < least) {
                        soonest = Some((cost, leg));
                    }
                } else {
                    let done = (leg.end - start - pace.restart).secs() / pace.step_s;
                    if done > furthest.map_or(0.0, |(most, _)| most) {
                        furthest = Some((done, leg));
                    }
                }
            }
        }
        soonest.or(furthest).map(|(_, leg)| leg)
    }
}
