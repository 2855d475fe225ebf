use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::energy::{
    Account, Draw, Ledger, PERIOD, Rates, Sample, Settings, Signals, Usage, UsageRow,
};
use crate::{Gpus, JobId, Watts};

fn sum(rows: &[UsageRow], account: Account) -> Usage {
    rows.iter().filter(|row| row.account == account).map(|row| row.usage).sum()
}

fn book(hours: i64, samples: &[Sample], signals: &Signals, settings: &Settings) -> Vec<UsageRow> {
    let mut ledger = Ledger::default();
    ledger.record(hour(0), hour(hours), samples.iter().copied(), signals, settings);
    ledger.drain()
}

#[test]
fn jobs_that_share_a_device_split_its_energy_and_the_rest_of_it_is_idle_time() {
    let jobs = [(JobId(1), Gpus::from_milli(600)), (JobId(2), Gpus::from_milli(200))];
    let samples = [
        Sample { gpus: Gpus::ONE, draw: Draw::Measured(Watts(400.0)), jobs: &jobs },
        Sample { gpus: Gpus::ONE, draw: Draw::Estimated(Watts(50.0)), jobs: &[] },
    ];
    let rows = book(1, &samples, &Signals::default(), &Settings::default());
    let (first, idle) = (sum(&rows, Account::Job(JobId(1))), sum(&rows, Account::Idle));
    assert_close(first.measured_kwh, 0.3);
    assert_close(first.gpu_seconds, 0.6 * 3600.0);
    assert_eq!((first.estimated_kwh, idle.measured_kwh), (0.0, 0.0));
    assert_close(idle.estimated_kwh, 0.05);
    assert_close(idle.gpu_seconds, 1.2 * 3600.0);
}

#[test]
fn energy_at_a_time_without_a_price_is_kept_apart_and_not_free() {
    let signals =
        Signals { price: prices(&[100.0, f64::NAN, -40.0]), carbon: intensities(&[500.0]) };
    let settings = Settings { fees: 10.0, pue: 1.5, carbon_price: 999.0, ..Settings::default() };
    let sample = Sample { gpus: Gpus::ONE, draw: Draw::Measured(Watts(2000.0)), jobs: &[] };
    let usage = sum(&book(3, &[sample], &signals, &settings), Account::Idle);
    assert_close(usage.cost, 2.0 * 1.5 * (0.110 - 0.030));
    assert_close(usage.co2_kg, 2.0 * 1.5 * 0.5);
    assert_close(usage.kwh_without_price, 2.0);
    assert_close(usage.kwh_without_carbon, 4.0);
}

#[test]
fn jobs_and_idle_add_up_to_what_the_devices_drew_however_often_the_ledger_is_replaced() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let signals = Signals { price: prices(&[80.0; 200]), carbon: None };
    let (mut ledger, mut stored) = (Ledger::default(), Vec::new());
    let (mut now, mut drawn_kwh) = (hour(0), 0.0);
    for _ in 0..300 {
        let length = Span::from_millis(random.random_range(0..2_000_000));
        let mut job = || (JobId(random.random_range(1..6)), Gpus::from_milli(333));
        let jobs = [job(), job(), job()];
        let samples = [0, 1, 2, 3].map(|tenants| {
            let watts = Watts(random.random_range(20.0..400.0));
            drawn_kwh += watts.0 * length.hours() / 1000.0;
            let draw = if random.random() { Draw::Measured(watts) } else { Draw::Estimated(watts) };
            Sample { gpus: Gpus::ONE, draw, jobs: &jobs[..tenants] }
        });
        ledger.record(now, now + length, samples, &signals, &Settings::default());
        now = now + length;
        if random.random_bool(0.2) {
            stored.extend(std::mem::take(&mut ledger).drain());
        }
    }
    stored.extend(ledger.drain());

    let total: Usage = stored.iter().map(|row| row.usage).sum();
    assert_close(total.kwh(), drawn_kwh);
    assert_close(total.cost, drawn_kwh * 0.08);
    assert_close(total.gpu_seconds, 4.0 * (now - hour(0)).secs());
    assert!(stored.iter().all(|row| row.period == row.period.floor(PERIOD)));
}

#[test]
fn a_clock_that_steps_back_books_nothing() {
    let sample = Sample { gpus: Gpus::ONE, draw: Draw::Measured(Watts(100.0)), jobs: &[] };
    assert_eq!(book(-1, &[sample], &Signals::default(), &Settings::default()), []);
}

#[test]
fn energy_is_kept_apart_for_each_price_within_a_quarter_of_an_hour() {
    let minute = |minutes| hour(0) + Span::from_mins(minutes);
    let prices = |values: [f64; 3]| {
        let interval = |(step, value): (i64, f64)| crate::Interval {
            start: minute(5 * step),
            end: minute(5 * step + 5),
            value,
        };
        let intervals = (0..).zip(values).map(interval).collect();
        let price = crate::Signal::new(crate::SignalUnit::PerMwh("EUR".into()), intervals).ok();
        Signals { price, carbon: None }
    };
    let (mut ledger, settings) = (Ledger::default(), Settings::default());
    for (from, until, watts) in [(2, 5, 20_000.0), (5, 20, 60_000.0)] {
        let sample = Sample { gpus: Gpus::ONE, draw: Draw::Measured(Watts(watts)), jobs: &[] };
        ledger.record(minute(from), minute(until), [sample], &prices([1.0; 3]), &settings);
    }
    let corrected = prices([100.0, 200.0, 400.0]);
    let repriced = ledger.drain().into_iter().map(|row| {
        let (from, until) = row.during.unwrap();
        row.usage.priced(Rates::over(from, until, &corrected, &settings))
    });
    let total: Usage = repriced.sum();
    assert_close(total.cost, 1.0 * 0.1 + 5.0 * 0.2 + 5.0 * 0.4);
    assert_close(total.kwh_without_price, 5.0);
}
