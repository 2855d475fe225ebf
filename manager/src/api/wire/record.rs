//! What has happened: events, usage and the sizes that jobs have had.

use std::collections::BTreeMap;

use ebbtide_proto::v1;
use ebbtide_scheduler::Instant;
use ebbtide_scheduler::energy::{Account, PERIOD, Usage, UsageRow};

use super::lease::lease;
use super::{job_state, timestamp};
use crate::model::{Event, Subject};
use crate::store::Segment;

pub fn event(Event { sequence, at, kind, message, subject }: Event) -> v1::Event {
    let event = v1::Event {
        sequence,
        at: timestamp(at),
        kind: kind.name(),
        message,
        ..v1::Event::default()
    };
    match subject {
        Subject::Instance => event,
        Subject::Job { id, name, state } => v1::Event {
            job: Some(id.0),
            job_name: name,
            job_state: job_state(state).into(),
            ..event
        },
        Subject::Lease(then) => v1::Event { lease: Some(lease(&then, at)), ..event },
    }
}

pub fn segment(Segment { job, start, end, gpu_type, size, gpus }: Segment) -> v1::Stretch {
    let (start, end) = (timestamp(start), end.and_then(timestamp));
    v1::Stretch { job: job.0, start, end, gpu_type, size, gpus }
}

/// One row for each account and quarter of an hour, from rows in order of time.
pub fn usage(rows: &[UsageRow]) -> Vec<v1::Usage> {
    let quarters = rows.chunk_by(|a, b| a.period.floor(PERIOD) == b.period.floor(PERIOD));
    let sums = quarters.flat_map(|rows| {
        let mut sums = BTreeMap::<Account, Usage>::new();
        rows.iter().for_each(|row| *sums.entry(row.account).or_default() += row.usage);
        sums.into_iter().map(|(account, sum)| quarter(rows[0].period.floor(PERIOD), account, sum))
    });
    sums.collect()
}

fn quarter(period: Instant, account: Account, usage: Usage) -> v1::Usage {
    v1::Usage {
        start: timestamp(period),
        job: if let Account::Job(job) = account { Some(job.0) } else { None },
        measured_kwh: usage.measured_kwh,
        estimated_kwh: usage.estimated_kwh,
        gpu_seconds: usage.gpu_seconds,
        cost: usage.cost,
        co2_kg: usage.co2_kg,
        unpriced_kwh: usage.kwh_without_price,
        kwh_without_carbon: usage.kwh_without_carbon,
    }
}
