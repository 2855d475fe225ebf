//! The timeline as one job sees it: it changes only where another set of the job's shapes fits.

use std::ops::Range;

use crate::Instant;
use crate::planning::search::problem::Problem;
use crate::planning::search::timeline::{Reach, Timeline, Track};
use crate::planning::search::work::{Cursor, Shape};

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub start: Instant,
    pub end: Instant,
    /// The timeline's segment at its start.
    pub segment: usize,
    /// Whether a new leg may be under way; before the job's release it can only carry on.
    pub released: bool,
    shapes: u64,
}

impl Piece {
    pub fn fits(&self, shape: usize) -> bool {
        self.shapes >> shape & 1 == 1
    }

    pub fn secs(&self) -> f64 {
        (self.end - self.start).secs()
    }
}

/// What one track allows, for as long as what is free stays in a range.
struct Gate<'a> {
    track: &'a Track,
    binds: bool,
    steady: Range<i64>,
    shapes: u64,
}

impl Gate<'_> {
    fn adjust(&mut self, free: i64, shapes: &[Shape]) {
        (self.steady, self.shapes) = (i64::MIN..i64::MAX, 0);
        for (index, shape) in shapes.iter().enumerate() {
            let demand = self.track.measure.of(shape.need);
            if demand > 0 && demand > free {
                self.steady.end = self.steady.end.min(demand);
                continue;
            }
            if demand > 0 {
                self.steady.start = self.steady.start.max(demand);
            }
            self.shapes |= 1 << index;
        }
        if !self.binds {
            // A ceiling that may be exceeded stops nothing, but each change alters the excess.
            (self.steady, self.shapes) = (free..free + 1, u64::MAX);
        }
    }
}

pub struct Pieces<'a> {
    problem: &'a Problem<'a>,
    timeline: &'a Timeline,
    shapes: &'a [Shape<'a>],
    gates: Vec<Gate<'a>>,
    time: Range<Instant>,
    segments: Range<usize>,
    release: Instant,
}

impl<'a> Pieces<'a> {
    pub fn new(router: &super::Router<'a>, cursor: &Cursor, until: Instant) -> Self {
        let (timeline, release) = (router.timeline, router.job.release);
        let gate = |track: &'a Track| Gate {
            track,
            binds: !track.is_ceiling || router.reach == Reach::Ceiling,
            steady: 0..0,
            shapes: 0,
        };
        let time = cursor.at..until;
        Self {
            problem: router.problem,
            timeline,
            shapes: &router.job.work.shapes,
            gates: timeline.tracks().iter().map(gate).collect(),
            segments: timeline.segments(&time),
            time,
            release,
        }
    }
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    fn next(&mut self) -> Option<Piece> {
        if self.time.is_empty() {
            return None;
        }
        let (start, segment) = (self.time.start, self.segments.start);
        let (mut shapes, mut next) = (u64::MAX, self.segments.end);
        for gate in &mut self.gates {
            let free = &gate.track.free[segment..next];
            if !gate.steady.contains(&free[0]) {
                gate.adjust(free[0], self.shapes);
            }
            shapes &= gate.shapes;
            let steady = free.iter().position(|free| !gate.steady.contains(free));
            next = steady.map_or(next, |steady| segment + steady);
            self.problem.spend(4 + (next - segment) / 4);
        }
        let released = start >= self.release;
        let mut end = self.timeline.span(next - 1).end.min(self.time.end);
        if !released && self.release < end {
            end = self.release;
            next = self.timeline.segments(&(end..Instant::NEVER)).start;
        }
        (self.time.start, self.segments.start) = (end, next);
        Some(Piece { start, end, segment, released, shapes })
    }
}
