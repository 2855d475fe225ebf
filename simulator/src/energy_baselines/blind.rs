//! Hiding the signal, to tell what it saves from what frugal sizes and GPU types save.

use ebbtide_scheduler::{Interval, Signal};

use crate::Scenario;

/// The scenario with each signal level at its mean. The outcome of simulating it is meant to be
/// scored against the original.
pub fn signal_blind(scenario: &Scenario) -> Scenario {
    let mut blind = scenario.clone();
    for signal in [&mut blind.signals.price, &mut blind.signals.carbon] {
        *signal = signal.as_ref().and_then(level);
    }
    blind
}

fn level(signal: &Signal) -> Option<Signal> {
    let (start, end) = signal.coverage()?;
    let hours = |interval: &Interval| (interval.end - interval.start).hours();
    let intervals = || signal.intervals().iter();
    // Magnitudes, since a negative level would reward waste.
    let sum: f64 = intervals().map(|interval| interval.value.abs() * hours(interval)).sum();
    let value = sum / intervals().map(hours).sum::<f64>();
    Signal::new(signal.unit().clone(), vec![Interval { start, end, value }]).ok()
}
