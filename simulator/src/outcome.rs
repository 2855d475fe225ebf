//! What became of each job.

use std::io;

use ebbtide_report::as_text;
use ebbtide_scheduler::Instant;
use ebbtide_scheduler::planning::Segment;

use crate::scenario::{Job, Scenario};
use crate::work::DrawInterval;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// One for each of the scenario's jobs, in the same order.
    pub jobs: Vec<JobOutcome>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobOutcome {
    pub declined: bool,
    /// Whether its deadline was promised at submission.
    pub promised: bool,
    /// `None` for a job that was declined or could not be finished.
    pub finish: Option<Instant>,
    pub segments: Vec<Segment>,
    pub draws: Vec<DrawInterval>,
}

impl JobOutcome {
    /// What `job` achieves and draws in these segments, which are in order.
    pub fn replayed(job: &Job, segments: Vec<Segment>) -> Self {
        let mut outcome = Self::default();
        let mut steps_done = 0.0;
        for segment in &segments {
            let advance = job.advance(steps_done, segment);
            steps_done = advance.steps_done;
            outcome.finish = outcome.finish.or(advance.finish);
            outcome.draws.extend(advance.draws);
        }
        Self { segments, ..outcome }
    }
}

impl Outcome {
    /// Writes a row for each segment, with times in seconds from the scenario's start.
    pub fn write_schedule(&self, scenario: &Scenario, out: impl io::Write) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        writer.write_record(["job", "start_s", "end_s", "gpu_type", "gpus"])?;
        let seconds = |when: Instant| (when - scenario.start).secs();
        for (job, outcome) in scenario.jobs.iter().zip(&self.jobs) {
            for Segment { start, end, allotment } in &outcome.segments {
                let (name, gpu_type) = (as_text(&job.name), as_text(allotment.gpu_type.as_str()));
                writer.serialize((
                    name,
                    seconds(*start),
                    seconds(*end),
                    gpu_type,
                    allotment.size,
                ))?;
            }
        }
        writer.flush()
    }
}
