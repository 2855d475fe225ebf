//! The energy work that the event loop does again and again.

use divan::Bencher;
use ebbtide_scheduler::energy::{ClusterTotals, Draw, Ledger, Outlook, Sample, Settings, Signals};
use ebbtide_scheduler::{Gpus, Instant, Interval, JobId, Signal, SignalUnit, Span, Watts};

const YEAR_S: i64 = 365 * 86_400;
const NOW: Instant = Instant::from_secs(5 * YEAR_S);

fn main() {
    divan::main();
}

fn ten_years_of_quarter_hours() -> Signals {
    let interval = |quarter: i64| Interval {
        start: Instant::from_secs(quarter * 900),
        end: Instant::from_secs((quarter + 1) * 900),
        value: (quarter % 97) as f64,
    };
    let signal = |unit| Signal::new(unit, (0..10 * YEAR_S / 900).map(interval).collect()).ok();
    Signals {
        price: signal(SignalUnit::PerMwh("EUR".into())),
        carbon: signal(SignalUnit::GramsPerKwh),
    }
}

#[divan::bench]
fn outlook_from_ten_years(bencher: Bencher) {
    let signals = ten_years_of_quarter_hours();
    let settings = Settings { carbon_price: 100.0, ..Settings::default() };
    bencher.bench(|| {
        Outlook::new(NOW, &signals, &settings, Span::from_hours(24), ClusterTotals::default())
    });
}

#[divan::bench]
fn book_8000_devices(bencher: Bencher) {
    let (signals, settings) = (ten_years_of_quarter_hours(), Settings::default());
    let tenants: Vec<_> = (0..8000).map(|device| [(JobId(device / 2), Gpus::ONE)]).collect();
    let mut ledger = Ledger::default();
    bencher.bench_local(|| {
        let draw = Draw::Measured(Watts(300.0));
        let samples = tenants.iter().map(|jobs| Sample { gpus: Gpus::ONE, draw, jobs });
        ledger.record(NOW, NOW + Span::from_secs(5), samples, &signals, &settings);
    });
}
