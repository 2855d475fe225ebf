//! A simulation's outcome, booked by the same ledger as a real run.

use std::collections::BTreeMap;

use ebbtide_scheduler::energy::{Draw, Ledger, Sample, Settings, Signals, UsageRow};
use ebbtide_scheduler::{Gpus, Instant, JobId, Span, Watts};
use itertools::Itertools;
use jiff::tz::TimeZone;

use super::{Comparison, Held, JobRecord, JobState, Record, Report};
use crate::{Outcome, Scenario};

const MAX_YEARS: i64 = 10;

#[derive(Debug, thiserror::Error)]
#[error("the run lasts over {MAX_YEARS} years, too long for a report; check the jobs' lengths")]
pub struct TooLong;

impl Report {
    /// Both runs are charged for idle GPUs until the later of them ends. Times are in UTC.
    pub fn simulated(
        scenario: &Scenario,
        outcome: &Outcome,
        first_come_first_served: &Outcome,
    ) -> Result<Self, TooLong> {
        let jobs = outcome.jobs.iter().chain(&first_come_first_served.jobs);
        let ends = jobs.flat_map(|job| &job.stretches).map(|stretch| stretch.end);
        let until = ends.max().unwrap_or(scenario.start);
        if until - scenario.start > Span::from_hours(MAX_YEARS * 366 * 24) {
            return Err(TooLong);
        }
        let ours = record(scenario, outcome, until);
        let comparison =
            Comparison::simulated(&ours, record(scenario, first_come_first_served, until));
        Ok(Self::new(ours, Some(comparison), None, TimeZone::UTC))
    }
}

fn record(scenario: &Scenario, outcome: &Outcome, until: Instant) -> Record {
    let slice = |signal: &Option<_>| {
        signal
            .as_ref()
            .map(|signal| ebbtide_scheduler::Signal::slice(signal, scenario.start, until))
    };
    let signals =
        Signals { price: slice(&scenario.signals.price), carbon: slice(&scenario.signals.carbon) };
    let (mut jobs, mut held) = (Vec::new(), Vec::new());
    for (id, (job, outcome)) in (1..).map(JobId).zip(scenario.jobs.iter().zip(&outcome.jobs)) {
        jobs.push(JobRecord {
            id,
            name: job.name.clone(),
            state: match outcome.finish {
                Some(_) => JobState::Succeeded,
                None if outcome.declined => JobState::Declined,
                None => JobState::Queued,
            },
            submitted: job.submit,
            ended: outcome.finish,
            deadline: job.deadline,
        });
        held.extend(outcome.stretches.iter().map(|stretch| Held {
            job: id,
            start: stretch.start,
            end: stretch.end,
            gpus: stretch.allotment.size.into(),
        }));
    }
    Record {
        from: scenario.start,
        until,
        currency: signals.currency().map(Into::into),
        simulated: true,
        gpus: scenario.capacity().values().sum::<u32>().into(),
        usage: usage(scenario, outcome, until, &signals),
        jobs,
        held,
        price: signals.price,
        carbon: signals.carbon,
    }
}

fn usage(
    scenario: &Scenario,
    outcome: &Outcome,
    until: Instant,
    signals: &Signals,
) -> Vec<UsageRow> {
    let (mut ledger, settings) = (Ledger::default(), Settings::default());
    let mut book = |from, until, gpus, watts, jobs: &[_]| {
        let sample = Sample { gpus, draw: Draw::Estimated(watts), jobs };
        ledger.record(from, until, [sample], signals, &settings);
    };
    // For each type, how the number of its busy devices changes.
    let mut changes = BTreeMap::<_, BTreeMap<Instant, Gpus>>::new();
    for (id, job) in (1..).map(JobId).zip(&outcome.jobs) {
        for draw in &job.draws {
            let gpus = Gpus::whole(draw.allotment.size);
            book(draw.start, draw.end, gpus, draw.watts.unwrap_or(Watts(0.0)), &[(id, gpus)]);
            let changes = changes.entry(draw.allotment.gpu_type.clone()).or_default();
            *changes.entry(draw.start).or_default() += gpus;
            *changes.entry(draw.end).or_default() -= gpus;
        }
    }
    for (gpu_type, count) in scenario.capacity() {
        let changes = changes.remove(&gpu_type).unwrap_or_default();
        let edges = [(scenario.start, Gpus::ZERO)].into_iter().chain(changes);
        let mut idle = Gpus::whole(count);
        for ((start, taken), (end, _)) in edges.chain([(until, Gpus::ZERO)]).tuple_windows() {
            idle -= taken;
            book(start, end, idle, scenario.idle(&gpu_type) * idle.as_f64(), &[]);
        }
    }
    ledger.drain()
}
