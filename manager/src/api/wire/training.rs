//! A training script's report.

use ebbtide_proto::v1;
use ebbtide_scheduler::JobId;
use ebbtide_scheduler::cluster::{TrainingReport, WorkerId};
use ebbtide_scheduler::profile::{AnnouncedPhase, Progress};
use tonic::Status;

use super::{invalid, sizes, span};

pub fn worker_id(job: JobId, serial: u64) -> Result<WorkerId, Status> {
    let serial = serial.try_into().map_err(|_| invalid("`worker` must be EBBTIDE_WORKER_ID"))?;
    Ok(WorkerId { job, serial })
}

pub fn training_report(job: JobId, report: v1::ReportRequest) -> Result<TrainingReport, Status> {
    let given = |number: u64| Some(number).filter(|&number| number > 0);
    let phases = report.phases.iter().map(|phase| {
        Ok(AnnouncedPhase {
            from_step: phase.from_step,
            batch: given(phase.batch.into()),
            sizes: phase.sizes.map(|range| sizes(Some(range))).transpose()?,
        })
    });
    let phases = phases.collect::<Result<Vec<_>, Status>>()?;
    Ok(TrainingReport {
        worker: worker_id(job, report.worker)?,
        generation: report.generation,
        progress: Progress {
            step: report.step,
            total_steps: given(report.total_steps),
            // Steps can be shorter than a span's millisecond.
            step_s: report.step_time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9),
            batch: given(report.batch.into()),
            announced: Some(phases).filter(|phases| !phases.is_empty()),
        },
        pause: report.pause.map(span),
        max_ranks: Some(report.most_ranks).filter(|&most| most > 0),
        finished: report.finished,
    })
}
