//! The last day of samples, in bounded memory.

use ebbtide_scheduler::Span;

use crate::model::Sample;

/// Thinning leaves about this many samples, and happens at twice as many.
const KEPT: usize = 750;

/// `None` if no device has a reading.
pub fn measured_watts(sample: &Sample) -> Option<f64> {
    (sample.measured_watts > 0.0).then_some(sample.measured_watts.round())
}

/// The measured draw with the estimate for the other devices, if there are any.
pub fn estimated_watts(sample: &Sample) -> Option<f64> {
    (sample.estimated_watts > 0.0)
        .then_some((sample.measured_watts + sample.estimated_watts).round())
}

#[derive(Default)]
pub struct History(Vec<Sample>);

impl History {
    pub fn record(&mut self, sample: Sample, day: Span) {
        let (samples, at) = (&mut self.0, sample.at);
        samples.drain(..samples.partition_point(|sample| sample.at < at - day));
        if samples.len() >= 2 * KEPT {
            let grain = (at - samples[0].at) * (KEPT as f64).recip();
            samples.dedup_by(|later, earlier| {
                later.epoch == earlier.epoch && later.at - earlier.at <= grain
            });
        }
        samples.push(sample);
    }

    /// Oldest first.
    pub fn samples(&self) -> &[Sample] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_scheduler::Instant;

    use super::*;

    #[test]
    fn days_of_samples_each_second_leave_the_last_day_in_bounded_memory() {
        let (mut history, day) = (History::default(), Span::from_hours(24));
        let end = Instant::from_secs(200_000);
        for second in 0..=200_000 {
            history.record(Sample { at: Instant::from_secs(second), ..Sample::default() }, day);
            assert!(history.samples().len() <= 2 * KEPT);
        }
        let age = end - history.samples()[0].at;
        assert!(Span::from_hours(23) < age && age <= day, "{age}");
        let mut gaps = history.samples().windows(2).map(|pair| pair[1].at - pair[0].at);
        assert!(gaps.all(|gap| gap < Span::from_mins(5)));
    }
}
