//! Dynamic programming over pieces of time (Viterbi's algorithm). With a worth given to each step,
//! it finds the sequence of shapes and pauses that earns the most, restarts included.

use super::pieces::Piece;
use crate::Instant;
use crate::planning::search::work::{Cursor, Leg, Pace};

/// One state of the trellis: a pace, either as the job holds it or newly started.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub shape: usize,
    /// Steps a second.
    pub speed: f64,
    pub carries_on: bool,
    /// What is still to pass of its restart.
    pub restart_s: f64,
    /// What entering it is charged.
    pub fee: f64,
}

impl Lane {
    /// A lane for each pace, and one more for the shape that is held. Each comes with its pace.
    pub fn all<'a>(
        paces: &'a [Pace],
        cursor: &Cursor,
        fee: impl Fn(&Pace) -> f64,
    ) -> (Vec<Self>, Vec<&'a Pace>) {
        let lane = |pace: &Pace| Self {
            shape: pace.shape,
            speed: 1.0 / pace.step_s,
            carries_on: false,
            restart_s: pace.restart.secs(),
            fee: fee(pace),
        };
        let held = cursor.held.and_then(|(shape, working_from)| {
            let pace = paces.iter().find(|pace| pace.shape == shape)?;
            let restart_s = (working_from - cursor.at).secs().max(0.0);
            Some((Self { carries_on: true, restart_s, fee: 0.0, ..lane(pace) }, pace))
        });
        held.into_iter().chain(paces.iter().map(|pace| (lane(pace), pace))).unzip()
    }

    pub fn is_open(&self, piece: &Piece) -> bool {
        piece.fits(self.shape) && (piece.released || self.carries_on)
    }
}

/// The best path so far that ends in some lane, or in a pause.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    score: f64,
    /// A restart counts as steps lost, so this can be less than zero.
    pub steps: f64,
    pub cost: f64,
    /// When it entered its lane.
    pub since: Instant,
    /// Its last finished leg, in the trellis's history.
    behind: Option<u32>,
}

impl Path {
    pub fn is_alive(&self) -> bool {
        self.score > f64::NEG_INFINITY
    }
}

pub struct Trellis<'a> {
    lanes: &'a [Lane],
    worth: f64,
    pub paths: Vec<Path>,
    /// The best of all paths, with its last leg finished.
    pub best: Path,
    history: Vec<(Leg, Option<u32>)>,
}

impl<'a> Trellis<'a> {
    pub fn new(lanes: &'a [Lane], worth: f64, start: Instant) -> Self {
        let best = Path { score: 0.0, steps: 0.0, cost: 0.0, since: start, behind: None };
        let path = |lane: &Lane| match lane.carries_on {
            true => enter(&best, lane, worth, start),
            false => Path { score: f64::NEG_INFINITY, ..best },
        };
        let paths = lanes.iter().map(path).collect();
        Self { lanes, worth, paths, best, history: Vec::with_capacity(32) }
    }

    /// Takes every path through `piece`, where each lane costs its entry of `prices` a second.
    pub fn advance(&mut self, piece: &Piece, prices: &[f64]) {
        let seconds = piece.secs();
        let (mut leader, mut lead) = (None, self.best.score);
        let states = self.lanes.iter().zip(&mut self.paths).zip(prices).enumerate();
        for (index, ((lane, path), price)) in states {
            if !lane.is_open(piece) {
                path.score = f64::NEG_INFINITY;
                continue;
            }
            if !lane.carries_on {
                let fresh = enter(&self.best, lane, self.worth, piece.start);
                if fresh.score > path.score {
                    *path = fresh;
                }
            }
            let (steps, cost) = (lane.speed * seconds, price * seconds);
            path.score += self.worth * steps - cost;
            path.steps += steps;
            path.cost += cost;
            if path.score > lead {
                (leader, lead) = (Some(index), path.score);
            }
        }
        if let Some(lane) = leader {
            self.best = self.finish(lane, piece.end);
        }
    }

    /// The path in `lane`, with its leg ended at `end`.
    pub fn finish(&mut self, lane: usize, end: Instant) -> Path {
        let path = self.paths[lane];
        let leg = Leg { start: path.since, end, shape: self.lanes[lane].shape };
        self.history.push((leg, path.behind));
        Path { behind: Some(self.history.len() as u32 - 1), ..path }
    }

    /// The finished legs of `path`, in order.
    pub fn legs(&self, path: &Path) -> Vec<Leg> {
        let entry = |index: Option<u32>| index.map(|index| self.history[index as usize]);
        let backwards = std::iter::successors(entry(path.behind), |(_, before)| entry(*before));
        let mut legs: Vec<_> = backwards.map(|(leg, _)| leg).collect();
        legs.reverse();
        legs
    }
}

fn enter(from: &Path, lane: &Lane, worth: f64, at: Instant) -> Path {
    let lost = lane.speed * lane.restart_s;
    Path {
        // Under negative prices a step has a negative worth, but losing steps is still no gain.
        score: from.score - worth.abs() * lost - lane.fee,
        steps: from.steps - lost,
        cost: from.cost + lane.fee,
        since: at,
        behind: from.behind,
    }
}
