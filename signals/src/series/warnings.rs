//! What is odd about a signal, though no reason to refuse it.

use ebbtide_scheduler::Signal;
use itertools::Itertools;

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

pub fn gaps(signal: &Signal) -> Option<String> {
    let mut gaps = signal.intervals().iter().tuple_windows().filter(|(a, b)| a.end < b.start);
    let (before, after) = gaps.next()?;
    let gap = format!("the {} has a gap from {} to {}", signal.kind(), before.end, after.start);
    Some(match gaps.count() {
        0 => gap,
        more => format!("{gap}, and {more} more"),
    })
}
