//! What running costs over time: the rate, and tolls where capacity is scarce.

mod buyers;
mod market;

use std::ops::Range;

use super::job::Job;
use super::timeline::{Measure, Need, Timeline};
use super::work::Pace;
use crate::planning::{Settings, Snapshot};
use crate::{Instant, Span, Steps};

const JOULES_PER_MWH: f64 = 3.6e9;
/// By the end of a job's window, waiting has added this share of the typical rate: the future is
/// less certain than the present.
const IMPATIENCE: f64 = 0.02;
/// A slot is at least this share of its distance from now, which bounds their number.
const FINEST: f64 = 1.0 / 48.0;
/// A slot is at most this share of the horizon, so that tolls can vary under a flat rate.
const COARSEST: f64 = 1.0 / 12.0;

/// Whose claims on scarce capacity a price includes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tolls {
    /// Those of all jobs: for a job that chooses before the others have.
    All,
    /// Only those of jobs yet to come, since the present ones are in the plan.
    Newcomers,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tariff {
    /// Of the slots. The last begins at the horizon and never ends.
    starts: Vec<Instant>,
    /// Money a joule, by slot.
    rates: Vec<f64>,
    /// The mean size of the rates.
    pub typical: f64,
    /// One for each track of the timeline.
    booths: Vec<Booth>,
}

/// The tolls on one track, by slot, in money for a second of one unit of its measure.
#[derive(Clone, Debug, PartialEq)]
struct Booth {
    measure: Measure,
    is_ceiling: bool,
    all: Vec<f64>,
    newcomers: Vec<f64>,
}

impl Tariff {
    /// The snapshot's rate, with the tolls that the plan in force was made under.
    pub fn new(snapshot: &Snapshot, jobs: &[Job], room: &Timeline) -> Option<Self> {
        let (now, rate) = (snapshot.now, snapshot.rate.as_deref()?);
        let horizon = jobs.iter().filter(|job| job.is_open()).map(|job| job.due).max();
        let horizon = horizon.unwrap_or(now).min(now + Span::from_hours(24 * 365));
        let horizon = horizon.max(now + Span::from_millis(1));
        let (mut starts, mut rates) = slots(rate, room, now..horizon);
        let ends = starts.iter().skip(1).chain([&horizon]);
        let sizes =
            starts.iter().zip(ends).zip(&rates).map(|((&a, &b), rate)| (b - a).secs() * rate.abs());
        let typical = sizes.sum::<f64>() / (horizon - now).secs();
        let typical = if typical.is_normal() { typical } else { 1.0 / JOULES_PER_MWH };
        starts.push(horizon);
        rates.push(typical);

        let earlier = snapshot.plan.memory().tariff.as_deref();
        let booths = room.tracks().iter().map(|track| {
            let recall = |tolls| {
                let at = |&start| earlier?.toll_at(start, (track.measure, track.is_ceiling), tolls);
                starts.iter().map(|start| at(start).unwrap_or(0.0)).collect()
            };
            Booth {
                measure: track.measure,
                is_ceiling: track.is_ceiling,
                all: recall(Tolls::All),
                newcomers: recall(Tolls::Newcomers),
            }
        });
        Some(Self { booths: booths.collect(), starts, rates, typical })
    }

    /// Sets the tolls at which the present jobs and the expected ones just fit.
    pub fn settle(
        &mut self,
        snapshot: &Snapshot,
        settings: &Settings,
        jobs: &[Job],
        room: &Timeline,
    ) {
        let buyers = buyers::gather(self, snapshot, settings, jobs);
        market::clear(self, buyers, room, settings.effort);
    }

    fn toll_at(&self, when: Instant, track: (Measure, bool), tolls: Tolls) -> Option<f64> {
        let booth = self.booths.iter().find(|booth| (booth.measure, booth.is_ceiling) == track)?;
        Some(booth.tolls(tolls)[self.slot_at(when)])
    }

    fn slot_at(&self, when: Instant) -> usize {
        self.starts.partition_point(|&start| start <= when).saturating_sub(1)
    }

    fn horizon(&self) -> Instant {
        self.starts[self.starts.len() - 1]
    }

    /// The slots that overlap `time`, each with its part of it.
    pub fn slots_in(&self, time: Range<Instant>) -> impl Iterator<Item = (usize, Range<Instant>)> {
        let part = move |slot: usize| {
            let end = self.starts.get(slot + 1).map_or(time.end, |&end| end.min(time.end));
            (slot, self.starts[slot].max(time.start)..end)
        };
        (self.slot_at(time.start)..self.starts.len())
            .map(part)
            .take_while(|part| !part.1.is_empty())
    }

    /// Money a second.
    pub fn price(&self, slot: usize, tolls: Tolls, need: Need, watts: f64) -> f64 {
        let toll = |booth: &Booth| booth.tolls(tolls)[slot] * booth.measure.of(need) as f64;
        self.rates[slot] * watts + self.booths.iter().map(toll).sum::<f64>()
    }

    /// By what share of the typical rate each second of waiting raises the price for `job`.
    pub fn impatience(job: &Job) -> f64 {
        IMPATIENCE / (job.due - job.task.submitted).secs().max(job.fastest_s).max(1e-3)
    }

    /// What `job` pays for running at `pace` during `time`.
    pub fn bill(&self, job: &Job, pace: &Pace, time: &Range<Instant>) -> f64 {
        let need = job.work.need(pace.shape);
        let parts = self.slots_in(time.clone()).map(|(slot, part)| {
            self.price(slot, Tolls::Newcomers, need, pace.watts) * (part.end - part.start).secs()
        });
        let seconds = (time.end - time.start).secs();
        let waited_s = (time.start - self.starts[0]).secs() + seconds / 2.0;
        parts.sum::<f64>() + self.typical * pace.watts * Self::impatience(job) * waited_s * seconds
    }
}

impl Booth {
    fn tolls(&self, tolls: Tolls) -> &[f64] {
        match tolls {
            Tolls::All => &self.all,
            Tolls::Newcomers => &self.newcomers,
        }
    }
}

/// The starts of the slots that cover `time`, and the mean rate of each in money a joule.
fn slots(rate: &Steps<f64>, room: &Timeline, time: Range<Instant>) -> (Vec<Instant>, Vec<f64>) {
    let longest = ((time.end - time.start) * COARSEST).max(Span::from_millis(1));
    let (mut starts, mut rates) = (Vec::new(), Vec::new());
    let mut start = time.start;
    while start < time.end {
        let least = start + (start - time.start) * FINEST;
        let limits_change = room.span(room.segments(&(least..Instant::NEVER)).start).end;
        let change = rate.next_change(least).map_or(limits_change, |at| at.min(limits_change));
        let end = change.min(least.max(start + longest)).min(time.end);
        let sum: f64 = rate.pieces(start, end).map(|(a, b, rate)| (b - a).secs() * rate).sum();
        starts.push(start);
        rates.push(sum / (end - start).secs() / JOULES_PER_MWH);
        start = end;
    }
    (starts, rates)
}
