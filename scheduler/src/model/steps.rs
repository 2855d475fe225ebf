//! A value that changes at instants and is constant between them.

use super::Instant;

/// A step function defined at every instant. No two neighbouring steps are equal.
#[derive(Clone, Debug, PartialEq)]
pub struct Steps<T> {
    /// Ascending; the first starts at [`Instant::DAWN`].
    steps: Vec<(Instant, T)>,
}

impl<T: Copy + PartialEq + Default> Default for Steps<T> {
    fn default() -> Self {
        Self::constant(T::default())
    }
}

impl<T: Copy + PartialEq> Steps<T> {
    pub fn constant(value: T) -> Self {
        Self { steps: vec![(Instant::DAWN, value)] }
    }

    pub fn at(&self, when: Instant) -> T {
        self.steps[self.index_at(when)].1
    }

    /// The first instant after `when` at which the value changes.
    pub fn next_change(&self, when: Instant) -> Option<Instant> {
        self.steps.get(self.index_at(when) + 1).map(|&(start, _)| start)
    }

    /// The constant pieces `(start, end, value)` that make up `from..until`.
    pub fn pieces(
        &self,
        from: Instant,
        until: Instant,
    ) -> impl Iterator<Item = (Instant, Instant, T)> {
        (self.index_at(from)..self.steps.len())
            .map(move |index| {
                let (start, value) = self.steps[index];
                let end = self.steps.get(index + 1).map_or(Instant::NEVER, |next| next.0);
                (start.max(from), end.min(until), value)
            })
            .take_while(|(start, end, _)| start < end)
    }

    /// Applies `change` to the value throughout `from..until`.
    pub fn update(&mut self, from: Instant, until: Instant, mut change: impl FnMut(T) -> T) {
        if from >= until {
            return;
        }
        let first = self.split_at(from);
        let end = if until == Instant::NEVER { self.steps.len() } else { self.split_at(until) };
        for (_, value) in &mut self.steps[first..end] {
            *value = change(*value);
        }
        self.steps.dedup_by(|later, earlier| later.1 == earlier.1);
    }

    fn index_at(&self, when: Instant) -> usize {
        self.steps.partition_point(|&(start, _)| start <= when).saturating_sub(1)
    }

    /// Makes a step start at `when` and returns its index.
    fn split_at(&mut self, when: Instant) -> usize {
        let index = self.index_at(when);
        let (start, value) = self.steps[index];
        if start == when {
            return index;
        }
        self.steps.insert(index + 1, (when, value));
        index + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: i64) -> Instant {
        Instant::from_secs(seconds)
    }

    #[test]
    fn overlapping_updates_combine() {
        let mut steps = Steps::constant(0);
        steps.update(at(10), at(30), |n| n + 1);
        steps.update(at(20), Instant::NEVER, |n| n + 1);
        let pieces: Vec<_> = steps.pieces(at(15), at(40)).collect();
        assert_eq!(pieces, [(at(15), at(20), 1), (at(20), at(30), 2), (at(30), at(40), 1)]);
    }

    #[test]
    fn undoing_an_update_leaves_no_change_behind() {
        let mut steps = Steps::constant(4);
        steps.update(at(10), at(30), |n| n - 1);
        assert_eq!(steps.next_change(at(0)), Some(at(10)));
        steps.update(at(10), at(30), |n| n + 1);
        assert_eq!(steps.next_change(at(0)), None);
    }
}
