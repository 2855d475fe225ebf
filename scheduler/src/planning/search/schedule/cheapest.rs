//! The cheapest schedule that does a job's work by a given time.
//!
//! Lagrangian relaxation of the constraint that all steps be done: the multiplier is the reward for
//! one step. It is adjusted by the secant method until two optimal paths bracket the work, and the
//! answer is spliced from those two.

use super::grid::CostGrid;
use super::trellis::Trellis;
use crate::planning::search::problem::Problem;
use crate::planning::search::work::IndexedSegment;
use crate::{Instant, Span};

const MAX_ITERATIONS: usize = 16;
/// An iteration that gains less than this share ends the bracketing.
const CLOSE_ENOUGH: f64 = 2e-4;
const SPLICE_HALVINGS: usize = 14;

#[derive(Default)]
struct RelaxedPath {
    segments: Vec<IndexedSegment>,
    steps: f64,
    cost: f64,
}

impl CostGrid {
    /// The cheapest segments found that do `steps`, if any do.
    pub fn cheapest(&self, steps: f64, problem: &Problem) -> Option<Vec<IndexedSegment>> {
        let unbroken = self.cheapest_unbroken(steps, problem).map(|segment| vec![segment]);
        let Some((short, enough)) = self.bracket(steps, unbroken.as_deref(), problem) else {
            return unbroken;
        };
        let (start, end) = (self.start, self.pieces.last()?.end);
        let early = self.splice(&enough.segments, &short.segments, steps, end, start);
        let late = self.splice(&short.segments, &enough.segments, steps, start, end);
        problem.spend(8 * SPLICE_HALVINGS * (short.segments.len() + enough.segments.len()));

        let candidates = unbroken.into_iter().chain([enough.segments, early, late]);
        let priced = candidates.filter_map(|segments| self.trim(segments, steps)).map(|segments| {
            let cost: f64 = segments.iter().map(|segment| self.cost(segment)).sum();
            (segments, cost)
        });
        priced.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(segments, _)| segments)
    }

    /// The cheapest single segment that does `steps`. It starts or ends where a piece does.
    pub fn cheapest_unbroken(&self, steps: f64, problem: &Problem) -> Option<IndexedSegment> {
        problem.spend(6 * self.pieces.len() * self.states.len());
        let mut best: Option<(f64, IndexedSegment)> = None;
        let mut before = Vec::with_capacity(self.pieces.len() + 1);
        for (index, state) in self.states.iter().enumerate() {
            let length = Span::from_secs_f64(state.restart_s + steps / state.speed)
                .max(Span::from_millis(1));
            let mut first = 0;
            for run in self.pieces.chunk_by(|a, b| state.is_open(a) == state.is_open(b)) {
                let (offset, start, end) = (first, run[0].start, run[run.len() - 1].end);
                first += run.len();
                if !state.is_open(&run[0])
                    || end - start < length
                    || (state.carries_on && offset > 0)
                {
                    continue;
                }
                before.clear();
                before.push(0.0);
                for (piece, at) in (offset..).zip(run) {
                    before.push(before[piece - offset] + self.cost_within(piece, index, at.end));
                }
                // Both ends of the segment only move forward, so each keeps its place in the run.
                let cost_until = |place: &mut usize, at: Instant| {
                    while run[*place].end < at {
                        *place += 1;
                    }
                    before[*place] + self.cost_within(offset + *place, index, at)
                };
                let aligned = run.iter().map(|piece| piece.end - length).filter(|&at| at > start);
                let starts = itertools::merge(run.iter().map(|piece| piece.start), aligned);
                let last = if state.carries_on { start } else { end - length };
                let (mut head, mut tail) = (0, 0);
                for start in starts.take_while(|&start| start <= last) {
                    let segment =
                        IndexedSegment { start, end: start + length, config: state.config };
                    let cost = state.switching_cost + cost_until(&mut head, segment.end)
                        - cost_until(&mut tail, start);
                    if best.is_none_or(|(least, _)| cost < least) {
                        best = Some((cost, segment));
                    }
                }
            }
        }
        best.map(|(_, segment)| segment)
    }

    /// Neighbours on the frontier of cost against work: one does too little, the other enough.
    fn bracket(
        &self,
        steps: f64,
        guess: Option<&[IndexedSegment]>,
        problem: &Problem,
    ) -> Option<(RelaxedPath, RelaxedPath)> {
        let solve = |multiplier: f64| {
            problem.spend(self.pieces.len() * self.states.len());
            let mut trellis = Trellis::new(&self.states, multiplier, self.start);
            self.rows().for_each(|(piece, prices)| trellis.advance(piece, prices));
            RelaxedPath {
                segments: trellis.segments(&trellis.best),
                steps: trellis.best.steps,
                cost: trellis.best.cost,
            }
        };
        let (mut short, mut enough) = (RelaxedPath::default(), None);
        if let Some([segment]) = guess {
            let multiplier = self.cost(segment) / steps;
            let found = solve(multiplier + 0.1 * multiplier.abs());
            if found.steps >= steps { enough = Some(found) } else { short = found }
        }
        let mut enough = enough.unwrap_or_else(|| solve(self.dominant_multiplier()));
        if enough.steps < steps * (1.0 - 1e-12) {
            return None;
        }
        for _ in 0..MAX_ITERATIONS {
            let multiplier = (enough.cost - short.cost) / (enough.steps - short.steps);
            let found = solve(multiplier);
            let gain = multiplier * (found.steps - short.steps) - (found.cost - short.cost);
            if gain.is_nan() || gain <= CLOSE_ENOUGH * (multiplier * steps).abs() {
                break;
            }
            if found.steps >= steps { enough = found } else { short = found }
        }
        Some((short, enough))
    }

    /// A multiplier so large that only the number of steps counts.
    fn dominant_multiplier(&self) -> f64 {
        let dearest = self
            .rows()
            .flat_map(|(_, prices)| prices)
            .fold(1e-30, |max, price| price.abs().max(max));
        let slowest = self.states.iter().map(|state| state.speed).fold(f64::INFINITY, f64::min);
        1e6 * dearest / slowest
    }

    /// `first` up to a cut and `second` after it. A cut at `enough` does all of `steps` and one at
    /// `short` does not; the cut chosen lies between them and only just does.
    fn splice(
        &self,
        first: &[IndexedSegment],
        second: &[IndexedSegment],
        steps: f64,
        mut enough: Instant,
        mut short: Instant,
    ) -> Vec<IndexedSegment> {
        let mut segments = Vec::with_capacity(first.len() + second.len());
        for _ in 0..SPLICE_HALVINGS {
            let cut = Instant::from_millis(enough.millis().midpoint(short.millis()));
            self.join(first, second, cut, &mut segments);
            let done: f64 = segments.iter().map(|segment| self.steps_in(segment)).sum();
            if done >= steps { enough = cut } else { short = cut }
        }
        self.join(first, second, enough, &mut segments);
        segments
    }

    fn join(
        &self,
        first: &[IndexedSegment],
        second: &[IndexedSegment],
        cut: Instant,
        segments: &mut Vec<IndexedSegment>,
    ) {
        segments.clear();
        let before = first.iter().take_while(|segment| segment.start < cut);
        segments
            .extend(before.map(|segment| IndexedSegment { end: segment.end.min(cut), ..*segment }));
        let release = self
            .pieces
            .iter()
            .find(|piece| piece.released)
            .map_or(Instant::NEVER, |piece| piece.start);
        for segment in second.iter().filter(|segment| segment.end > cut) {
            let start = segment.start.max(cut);
            match segments.last_mut() {
                Some(last) if last.end == start && last.config == segment.config => {
                    last.end = segment.end
                }
                _ if start == segment.start => segments.push(*segment),
                _ => segments.push(IndexedSegment { start: start.max(release), ..*segment }),
            }
        }
        segments.retain(|segment| self.steps_in(segment) > 0.0);
    }

    fn steps_in(&self, segment: &IndexedSegment) -> f64 {
        let state = &self.states[self.state_of(segment)];
        ((segment.end - segment.start).secs() - state.restart_s) * state.speed
    }

    /// Ends `segments` where they have done `steps`, if they do.
    fn trim(
        &self,
        mut segments: Vec<IndexedSegment>,
        mut steps: f64,
    ) -> Option<Vec<IndexedSegment>> {
        for index in 0..segments.len() {
            let segment = &mut segments[index];
            let state = &self.states[self.state_of(segment)];
            let end = segment.start
                + Span::from_secs_f64(state.restart_s + steps / state.speed)
                    .max(Span::from_millis(1));
            if end <= segment.end {
                segment.end = end;
                segments.truncate(index + 1);
                return Some(segments);
            }
            steps -= self.steps_in(segment);
        }
        None
    }
}
