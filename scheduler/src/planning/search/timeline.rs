//! What is still free, over time, of everything that jobs compete for.

use std::ops::Range;

use crate::planning::{Limits, Snapshot};
use crate::{Instant, Watts};

const UNLIMITED: i64 = i64::MAX / 4;
/// Makes an excess of power comparable with an excess of GPUs.
const MICROWATTS_PER_MILLI_GPU: f64 = 250_000.0;

/// What a job takes while it runs.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub pool: Option<usize>,
    pub milli_gpus: i64,
    /// Above what the same devices draw when idle.
    pub microwatts: i64,
}

impl Need {
    pub fn gpus(self) -> f64 {
        self.milli_gpus as f64 / 1e3
    }
}

pub fn microwatts(watts: Watts) -> i64 {
    ((watts.0 * 1e6).round() as i64).clamp(0, 1 << 46)
}

/// How far a job may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Up to the admin's ceiling.
    Ceiling,
    /// Up to the capacity and the restrictions.
    Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    GpuGroup(usize),
    Gpus,
    Power,
}

impl Measure {
    pub fn of(self, need: Need) -> i64 {
        match self {
            Self::GpuGroup(pool) if need.pool != Some(pool) => 0,
            Self::GpuGroup(_) | Self::Gpus => need.milli_gpus,
            Self::Power => need.microwatts,
        }
    }

    /// Roughly how many GPUs `amount` stands for.
    pub fn as_gpus(self, amount: f64) -> f64 {
        amount / 1e3 / if self == Self::Power { MICROWATTS_PER_MILLI_GPU } else { 1.0 }
    }
}

/// One bounded quantity.
#[derive(Clone, Debug)]
pub struct Track {
    pub measure: Measure,
    pub is_ceiling: bool,
    /// By segment; negative where the track is overbooked.
    pub free: Vec<i64>,
}

impl Track {
    pub fn binds(&self, reach: Reach) -> bool {
        !self.is_ceiling || reach == Reach::Ceiling
    }
}

/// Segments of time from now to for ever, within each of which no track changes.
#[derive(Clone, Debug)]
pub struct Timeline {
    starts: Vec<Instant>,
    /// The gpu_groups first, in order; then only those limits that exist.
    tracks: Vec<Track>,
}

impl Timeline {
    pub fn of(snapshot: &Snapshot) -> Self {
        let (now, never) = (snapshot.now, Instant::NEVER);
        let mut starts = vec![now];
        for pool in &snapshot.gpu_groups {
            starts.extend(pool.capacity.pieces(now, never).map(|piece| piece.0));
        }
        for limits in [&snapshot.restrictions, &snapshot.ceiling] {
            starts.extend(limits.gpus.pieces(now, never).map(|piece| piece.0));
            starts.extend(limits.power.pieces(now, never).map(|piece| piece.0));
        }
        starts.sort_unstable();
        starts.dedup();

        let mut timeline = Self { starts, tracks: Vec::new() };
        for (index, pool) in snapshot.gpu_groups.iter().enumerate() {
            timeline.add_track(Measure::GpuGroup(index), false, |at| {
                Some(pool.capacity.at(at).milli())
            });
        }
        let idle = |at| {
            snapshot
                .gpu_groups
                .iter()
                .map(|pool| pool.idle * pool.capacity.at(at).as_f64())
                .sum::<Watts>()
        };
        for (Limits { gpus, power }, is_ceiling) in
            [(&snapshot.restrictions, false), (&snapshot.ceiling, true)]
        {
            timeline.add_track(Measure::Gpus, is_ceiling, |at| Some(gpus.at(at)?.milli()));
            timeline.add_track(Measure::Power, is_ceiling, |at| {
                Some(microwatts(power.at(at)? - idle(at)))
            });
        }
        timeline
    }

    fn add_track(
        &mut self,
        measure: Measure,
        is_ceiling: bool,
        limit: impl Fn(Instant) -> Option<i64>,
    ) {
        if self.starts.iter().any(|&at| limit(at).is_some()) {
            let free = |&at| limit(at).map_or(UNLIMITED, |limit| limit.clamp(0, UNLIMITED));
            self.tracks.push(Track {
                measure,
                is_ceiling,
                free: self.starts.iter().map(free).collect(),
            });
        }
    }

    pub fn tracks(&self) -> &[Track] {
        &self.tracks
    }

    pub fn has_ceiling(&self) -> bool {
        self.tracks.last().is_some_and(|track| track.is_ceiling)
    }

    pub fn segment_count(&self) -> usize {
        self.starts.len()
    }

    pub fn span(&self, segment: usize) -> Range<Instant> {
        self.starts[segment]..self.starts.get(segment + 1).copied().unwrap_or(Instant::NEVER)
    }

    /// The segments that overlap `time`.
    pub fn segments(&self, time: &Range<Instant>) -> Range<usize> {
        let first = self.starts.partition_point(|&start| start <= time.start).saturating_sub(1);
        first..self.starts.partition_point(|&start| start < time.end).max(first)
    }

    /// Seconds that `segment` has in common with `time`.
    pub fn overlap(&self, segment: usize, time: &Range<Instant>) -> f64 {
        let span = self.span(segment);
        (span.end.min(time.end) - span.start.max(time.start)).secs()
    }

    /// The first instant of `time` at which `need` does not fit.
    pub fn blocked_at(&self, time: &Range<Instant>, need: Need, reach: Reach) -> Option<Instant> {
        self.first_below(time, need, reach, |demand| demand)
    }

    /// The first instant of `time` at which something that `need` draws on is overbooked.
    pub fn overbooked_at(
        &self,
        time: &Range<Instant>,
        need: Need,
        reach: Reach,
    ) -> Option<Instant> {
        self.first_below(time, need, reach, |_| 0)
    }

    fn first_below(
        &self,
        time: &Range<Instant>,
        need: Need,
        reach: Reach,
        least: impl Fn(i64) -> i64,
    ) -> Option<Instant> {
        let segments = self.segments(time);
        let short = self.tracks.iter().filter(|track| track.binds(reach)).filter_map(|track| {
            let least = least(Some(track.measure.of(need)).filter(|&demand| demand > 0)?);
            track.free[segments.clone()].iter().position(|&free| free < least)
        });
        short.min().map(|offset| self.starts[segments.start + offset].max(time.start))
    }

    /// From the first to the last instant at which anything is overbooked.
    pub fn overbooked(&self, reach: Reach) -> Option<Range<Instant>> {
        let tracks = || self.tracks.iter().filter(|track| track.binds(reach));
        let first = tracks().filter_map(|track| track.free.iter().position(|&free| free < 0)).min();
        let last = tracks().filter_map(|track| track.free.iter().rposition(|&free| free < 0)).max();
        Some(self.starts[first?]..self.span(last?).end)
    }

    /// By how many GPUs `need` would raise the excess over the ceiling during `segment`.
    pub fn excess_of(&self, segment: usize, need: Need) -> f64 {
        let ceilings = self.tracks.iter().filter(|track| track.is_ceiling);
        let excess = |track: &Track| {
            let over = track.measure.of(need) - track.free[segment].max(0);
            track.measure.as_gpus(over.max(0) as f64)
        };
        ceilings.map(excess).sum()
    }

    /// GPU seconds booked above the ceiling.
    pub fn excess(&self) -> f64 {
        let mut total = 0.0;
        for track in self.tracks.iter().filter(|track| track.is_ceiling) {
            for (segment, &free) in track.free.iter().enumerate().filter(|(_, free)| **free < 0) {
                let span = self.span(segment);
                total += track.measure.as_gpus(-free as f64) * (span.end - span.start).secs();
            }
        }
        total
    }

    pub fn book(&mut self, time: &Range<Instant>, need: Need) {
        self.add(time, need, -1);
    }

    pub fn release(&mut self, time: &Range<Instant>, need: Need) {
        self.add(time, need, 1);
    }

    /// Books many at once, in less time than one by one.
    pub fn book_all(&mut self, bookings: impl Iterator<Item = (Range<Instant>, Need)>) {
        let mut changes: Vec<_> = bookings
            .flat_map(|(time, need)| [(time.start, -1, need), (time.end, 1, need)])
            .filter(|change| change.0 < Instant::NEVER)
            .collect();
        changes.sort_unstable_by_key(|change| change.0);
        let times = changes.iter().map(|change| change.0);
        let mut starts: Vec<_> = itertools::merge(self.starts.iter().copied(), times).collect();
        starts.dedup();

        for track in &mut self.tracks {
            let (mut changes, mut old, mut booked) = (changes.iter().peekable(), 0, 0);
            let free = starts.iter().map(|&start| {
                old += usize::from(self.starts.get(old + 1) == Some(&start));
                while let Some((_, sign, need)) = changes.next_if(|change| change.0 == start) {
                    booked += sign * track.measure.of(*need);
                }
                track.free[old] + booked
            });
            track.free = free.collect();
        }
        self.starts = starts;
    }

    fn add(&mut self, time: &Range<Instant>, need: Need, sign: i64) {
        if time.is_empty() {
            return;
        }
        let (first, end) = (self.split_at(time.start), self.split_at(time.end));
        for track in &mut self.tracks {
            let change = sign * track.measure.of(need);
            if change != 0 {
                track.free[first..end].iter_mut().for_each(|free| *free += change);
            }
        }
        self.merge_at(end);
        self.merge_at(first);
    }

    /// Makes a segment start at `at` and returns it.
    fn split_at(&mut self, at: Instant) -> usize {
        let segment = self.starts.partition_point(|&start| start < at);
        if at < Instant::NEVER && segment > 0 && self.starts.get(segment) != Some(&at) {
            self.starts.insert(segment, at);
            for track in &mut self.tracks {
                track.free.insert(segment, track.free[segment - 1]);
            }
        }
        segment
    }

    fn merge_at(&mut self, segment: usize) {
        let unchanged = |track: &Track| track.free[segment] == track.free[segment - 1];
        if (1..self.starts.len()).contains(&segment) && self.tracks.iter().all(unchanged) {
            self.starts.remove(segment);
            for track in &mut self.tracks {
                track.free.remove(segment);
            }
        }
    }
}
