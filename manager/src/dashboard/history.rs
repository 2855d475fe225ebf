//! The last day of the cluster's status, in bounded memory.

use ebbtide_proto::v1;
use ebbtide_scheduler::{Instant, Span};

/// Thinning leaves about this many samples, and happens at twice as many.
const KEPT: usize = 750;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub capacity: f64,
    pub in_use: f64,
    pub budget: f64,
    pub limit_gpus: Option<f64>,
    pub limit_watts: Option<f64>,
    pub measured_watts: Option<f64>,
    /// The measured draw with the estimate for the other devices, if there are any.
    pub estimated_watts: Option<f64>,
}

impl Sample {
    pub fn of(at: Instant, status: &v1::Status) -> Self {
        let (measured, assumed) = (status.measured_watts, status.estimated_watts);
        Self {
            at,
            capacity: status.gpus,
            in_use: status.gpus_in_use,
            budget: status.budget_gpus,
            limit_gpus: status.limit_gpus,
            limit_watts: status.limit_watts,
            measured_watts: (measured > 0.0).then_some(measured.round()),
            estimated_watts: (assumed > 0.0).then_some((measured + assumed).round()),
        }
    }
}

#[derive(Default)]
pub struct History(Vec<Sample>);

impl History {
    pub fn record(&mut self, at: Instant, status: &v1::Status, day: Span) {
        let samples = &mut self.0;
        samples.drain(..samples.partition_point(|sample| sample.at < at - day));
        if samples.len() >= 2 * KEPT {
            let grain = (at - samples[0].at) * (KEPT as f64).recip();
            samples.dedup_by(|later, earlier| later.at - earlier.at <= grain);
        }
        samples.push(Sample::of(at, status));
    }

    /// Oldest first.
    pub fn samples(&self) -> &[Sample] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_of_samples_each_second_leave_the_last_day_in_bounded_memory() {
        let (mut history, day) = (History::default(), Span::from_hours(24));
        let end = Instant::from_secs(200_000);
        for second in 0..=200_000 {
            history.record(Instant::from_secs(second), &v1::Status::default(), day);
            assert!(history.samples().len() <= 2 * KEPT);
        }
        let age = end - history.samples()[0].at;
        assert!(Span::from_hours(23) < age && age <= day, "{age}");
        let mut gaps = history.samples().windows(2).map(|pair| pair[1].at - pair[0].at);
        assert!(gaps.all(|gap| gap < Span::from_mins(5)));
    }
}
