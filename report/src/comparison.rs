//! The same jobs, run first come, first served.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use ebbtide_scheduler::energy::{Account, Usage};
use ebbtide_scheduler::{Gpus, Instant, JobId, Signal, Span};
use itertools::Itertools;
use serde::Serialize;

use crate::{Amounts, Held, JobRecord, Record};

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// True if the baseline was derived from the real run, and false if both were simulated.
    pub estimated: bool,
    pub this_run: Side,
    pub baseline: Side,
    #[serde(skip)]
    pub(crate) baseline_held: Vec<Held>,
}

/// Energy, cost and CO2 are for the whole cluster, idle GPUs too. The rest is for the jobs that
/// were submitted and completed within the report's time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Side {
    pub kwh: Option<f64>,
    pub cost: Option<f64>,
    pub co2_kg: Option<f64>,
    pub completed: usize,
    pub mean_completion_s: Option<f64>,
    pub deadlines_met: usize,
}

impl Side {
    fn new<'a>(total: Usage, completed: impl Iterator<Item = (&'a JobRecord, Instant)>) -> Self {
        let Amounts { kwh, cost, co2_kg, .. } = total.into();
        let (mut count, mut seconds, mut deadlines_met) = (0, 0.0, 0);
        for (job, end) in completed {
            count += 1;
            seconds += (end - job.submitted).secs();
            deadlines_met += usize::from(job.deadline.is_some_and(|deadline| end <= deadline));
        }
        let mean_completion_s = (count > 0).then(|| seconds / count as f64);
        Self { kwh, cost, co2_kg, completed: count, mean_completion_s, deadlines_met }
    }

    fn of(record: &Record) -> Self {
        Self::new(record.total(), record.completed())
    }
}

impl Comparison {
    pub(crate) fn between(this_run: &Record, baseline: Record) -> Self {
        let sides = (Side::of(this_run), Side::of(&baseline));
        Self {
            estimated: false,
            this_run: sides.0,
            baseline: sides.1,
            baseline_held: baseline.held,
        }
    }

    /// Nothing says how a real job would have done at another size, so this only moves work in
    /// time: each job keeps its energy and its mean size. `None` if no job ran.
    pub(crate) fn estimated(record: &Record) -> Option<Self> {
        let actual = held_by_job(record);
        let queued = queue_up(record, &actual);
        if queued.is_empty() {
            return None;
        }
        let accounts = record.accounts();
        let per_gpu = |account| {
            let usage = accounts.get(&account).filter(|usage| usage.gpu_seconds > 0.0);
            usage.map_or(0.0, |usage| usage.kwh() * 3600.0 / usage.gpu_seconds)
        };
        // A GPU draws its idle power wherever the work goes, so only the rest moves.
        let moving_kw = |job| (per_gpu(Account::Job(job)) - per_gpu(Account::Idle)).max(0.0);
        let shifted = |total: Option<f64>, signal: Option<&Signal>| {
            let changes = queued.iter().filter_map(|(job, moved)| {
                let before = actual[job].iter().map(|held| charge(signal?, held));
                Some(moving_kw(*job) * (charge(signal?, moved)? - before.sum::<Option<f64>>()?))
            });
            Some(total? + changes.reduce(|a, b| a + b)?)
        };

        let this_run = Side::of(record);
        let ends = record.completed().map(|(job, end)| match queued.get(&job.id) {
            Some(moved) => (job, moved.end),
            None => (job, end),
        });
        let baseline = Side {
            cost: shifted(this_run.cost, record.price.as_ref()),
            co2_kg: shifted(this_run.co2_kg, record.carbon.as_ref()),
            ..Side::new(record.total(), ends)
        };
        let baseline_held = queued.into_values().collect();
        Some(Self { estimated: true, this_run, baseline, baseline_held })
    }
}

/// What a kW on each GPU amounts to, if the signal covers all of the time. Both kinds of signal
/// count in thousandths of the unit that is reported.
fn charge(signal: &Signal, held: &Held) -> Option<f64> {
    Some(signal.integral(held.start, held.end)? / 1000.0 * held.gpus)
}

fn held_by_job(record: &Record) -> BTreeMap<JobId, Vec<Held>> {
    let mut by_job = BTreeMap::<_, Vec<_>>::new();
    for &held in &record.held {
        let held =
            Held { start: held.start.max(record.from), end: held.end.min(record.until), ..held };
        if held.start < held.end && held.gpus > 0.0 {
            by_job.entry(held.job).or_default().push(held);
        }
    }
    by_job
}

/// Runs each job unbroken, in the order in which they became eligible, as soon as there is room for it.
fn queue_up(record: &Record, actual: &BTreeMap<JobId, Vec<Held>>) -> BTreeMap<JobId, Held> {
    let milli = |gpus: f64| Gpus::from_milli((gpus * 1000.0).round() as i64);
    let mut free = milli(record.gpus.max(peak(actual.values().flatten())));
    let mut running = BinaryHeap::new();
    let mut start = record.from;
    let mut queued = BTreeMap::new();
    for job in record.jobs.iter().sorted_by_key(|job| (job.eligible, job.id)) {
        let Some(segments) = actual.get(&job.id) else { continue };
        let length = segments.iter().fold(Span::ZERO, |sum, held| sum + (held.end - held.start));
        let gpus = segments.iter().map(Held::gpu_hours).sum::<f64>() / length.hours();
        start = start.max(job.eligible);
        while free < milli(gpus)
            && let Some(Reverse((end, freed))) = running.pop()
        {
            start = start.max(end);
            free += freed;
        }
        free -= milli(gpus);
        running.push(Reverse((start + length, milli(gpus))));
        queued.insert(job.id, Held { job: job.id, start, end: start + length, gpus });
    }
    queued
}

/// The most GPUs that were held at once, which may be more than the cluster has today.
fn peak<'a>(held: impl Iterator<Item = &'a Held>) -> f64 {
    let mut changes = BTreeMap::<Instant, f64>::new();
    for held in held {
        *changes.entry(held.start).or_default() += held.gpus;
        *changes.entry(held.end).or_default() -= held.gpus;
    }
    let (mut level, mut peak) = (0.0, 0.0);
    for change in changes.into_values() {
        level += change;
        peak = f64::max(peak, level);
    }
    peak
}
