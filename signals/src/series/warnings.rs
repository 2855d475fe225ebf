//! What is odd about a signal, though no reason to refuse it.

use ebbtide_scheduler::{Signal, SignalKind, Span};
use itertools::Itertools;

use crate::unit::Conversion;

const LONG_ZERO_TAIL: Span = Span::from_hours(4);

/// Counts the lines that have one oddity, so that it is mentioned once.
#[derive(Default)]
pub struct Tally {
    first_line: Option<usize>,
    count: usize,
}

impl Extend<usize> for Tally {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, lines: I) {
        for line in lines {
            self.first_line.get_or_insert(line);
            self.count += 1;
        }
    }
}

impl Tally {
    pub fn warning(self, oddity: &str) -> Option<String> {
        let line = self.first_line?;
        Some(match self.count - 1 {
            0 => format!("line {line}: {oddity}"),
            more => format!("line {line} and {more} more: {oddity}"),
        })
    }
}

pub fn about(signal: &Signal, conversion: &Conversion) -> impl Iterator<Item = String> {
    [gaps(signal), magnitude(signal, conversion), zero_tail(signal)].into_iter().flatten()
}

fn gaps(signal: &Signal) -> Option<String> {
    let mut gaps = signal.intervals().iter().tuple_windows().filter(|(a, b)| a.end < b.start);
    let (before, after) = gaps.next()?;
    let gap = format!("the {} has a gap from {} to {}", signal.kind(), before.end, after.start);
    Some(match gaps.count() {
        0 => gap,
        more => format!("{gap}, and {more} more"),
    })
}

fn magnitude(signal: &Signal, conversion: &Conversion) -> Option<String> {
    let values = || signal.intervals().iter().map(|interval| interval.value);
    let extreme = values().max_by(|a, b| a.abs().total_cmp(&b.abs()))?;
    let negative = values().find(|&value| value < 0.0 && signal.kind() == SignalKind::Carbon);
    let odd = negative.or(Some(extreme).filter(|e| !conversion.plausible().contains(&e.abs())));
    let (kind, unit) = (signal.kind(), signal.unit());
    odd.filter(|&odd| odd != 0.0)
        .map(|odd| format!("the {kind} reaches {odd} {unit}, which is implausible; check the unit"))
}

fn zero_tail(signal: &Signal) -> Option<String> {
    let (_, end) = signal.coverage()?;
    let first_zero = signal.intervals().iter().rev().take_while(|i| i.value == 0.0).last()?;
    (end - first_zero.start >= LONG_ZERO_TAIL).then(|| {
        let (kind, start) = (signal.kind(), first_zero.start);
        format!("the {kind} is zero from {start} to the end; it may not be published yet")
    })
}
