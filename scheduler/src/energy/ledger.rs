//! Who used each kWh, and what it cost.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::AddAssign;

use super::{Settings, Signals};
use crate::{Gpus, Instant, JobId, Signal, Span, Watts};

/// The length of a row. Every time zone's day is a whole number of these.
pub const PERIOD: Span = Span::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Account {
    Job(JobId),
    Idle,
}

/// Amounts that add up. Energy is at the GPUs; cost and CO2 include the fees and the PUE.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub measured_kwh: f64,
    pub estimated_kwh: f64,
    pub gpu_seconds: f64,
    pub cost: f64,
    pub co2_kg: f64,
    /// The part of the energy that `cost` leaves out, because no price was published for it.
    pub kwh_without_price: f64,
    /// The part of the energy that `co2_kg` leaves out.
    pub kwh_without_carbon: f64,
}

impl Usage {
    pub fn kwh(&self) -> f64 {
        self.measured_kwh + self.estimated_kwh
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.measured_kwh += other.measured_kwh;
        self.estimated_kwh += other.estimated_kwh;
        self.gpu_seconds += other.gpu_seconds;
        self.cost += other.cost;
        self.co2_kg += other.co2_kg;
        self.kwh_without_price += other.kwh_without_price;
        self.kwh_without_carbon += other.kwh_without_carbon;
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

/// One account's usage in the [`PERIOD`] that starts at `period`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UsageRow {
    pub period: Instant,
    pub account: Account,
    pub usage: Usage,
}

/// Mean power over an interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draw {
    Measured(Watts),
    Estimated(Watts),
}

/// One device over an interval, or several that are treated alike.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub gpus: Gpus,
    pub draw: Draw,
    /// What each job holds of `gpus`. The jobs bear all of the draw, in proportion.
    pub jobs: &'a [(JobId, Gpus)],
}

/// Usage that has yet to be stored. Rows for the same period and account are to be added.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    rows: BTreeMap<(Instant, Account), Usage>,
}

impl Ledger {
    /// Books `samples` for `from..until`. Only published values are used, never estimates.
    pub fn record<'a>(
        &mut self,
        from: Instant,
        until: Instant,
        samples: impl IntoIterator<Item = Sample<'a>>,
        signals: &Signals,
        settings: &Settings,
    ) {
        let loads = loads(samples);
        let mut start = from;
        while start < until {
            let period = start.floor(PERIOD);
            let end = (period + PERIOD).min(until);
            let length = end - start;
            let cost = integral(signals.price.as_ref(), start, end, |v| settings.cost_per_kwh(v));
            let co2 = integral(signals.carbon.as_ref(), start, end, |v| settings.kg_per_kwh(v));
            for (&account, load) in &loads {
                let kw = load.measured_kw + load.estimated_kw;
                *self.rows.entry((period, account)).or_default() += Usage {
                    measured_kwh: load.measured_kw * length.hours(),
                    estimated_kwh: load.estimated_kw * length.hours(),
                    gpu_seconds: load.gpus.as_f64() * length.secs(),
                    cost: kw * cost.per_kw,
                    co2_kg: kw * co2.per_kw,
                    kwh_without_price: kw * cost.unknown.hours(),
                    kwh_without_carbon: kw * co2.unknown.hours(),
                };
            }
            start = end;
        }
    }

    /// Takes all rows out, in order of time.
    pub fn drain(&mut self) -> Vec<UsageRow> {
        let rows = std::mem::take(&mut self.rows).into_iter();
        rows.map(|((period, account), usage)| UsageRow { period, account, usage }).collect()
    }
}

#[derive(Default)]
struct Load {
    measured_kw: f64,
    estimated_kw: f64,
    gpus: Gpus,
}

impl Load {
    fn add(&mut self, gpus: Gpus, draw: Draw, share: f64) {
        self.gpus += gpus;
        match draw {
            Draw::Measured(Watts(watts)) => self.measured_kw += share * watts / 1000.0,
            Draw::Estimated(Watts(watts)) => self.estimated_kw += share * watts / 1000.0,
        }
    }
}

fn loads<'a>(samples: impl IntoIterator<Item = Sample<'a>>) -> BTreeMap<Account, Load> {
    let mut loads = BTreeMap::<Account, Load>::new();
    for Sample { gpus, draw, jobs } in samples {
        let held: Gpus = jobs.iter().map(|job| job.1).sum();
        for &(job, part) in jobs.iter().filter(|job| job.1 > Gpus::ZERO) {
            let share = part.as_f64() / held.as_f64();
            loads.entry(Account::Job(job)).or_default().add(part, draw, share);
        }
        if held == Gpus::ZERO {
            loads.entry(Account::Idle).or_default().add(gpus, draw, 1.0);
        } else if held < gpus {
            loads.entry(Account::Idle).or_default().add(gpus - held, draw, 0.0);
        }
    }
    loads
}

/// What a steady kW amounts to over a time, and for how much of it the signal has no value.
struct Integral {
    per_kw: f64,
    unknown: Span,
}

fn integral(
    signal: Option<&Signal>,
    from: Instant,
    until: Instant,
    per_kwh: impl Fn(f64) -> f64,
) -> Integral {
    let mut integral = Integral { per_kw: 0.0, unknown: until - from };
    for interval in signal.into_iter().flat_map(|signal| signal.within(from, until)) {
        let length = interval.end - interval.start;
        integral.per_kw += per_kwh(interval.value) * length.hours();
        integral.unknown = integral.unknown - length;
    }
    integral
}
