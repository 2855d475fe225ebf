//! What the demo's day came to.

use std::fmt;
use std::path::Path;

use ebbtide_proto::v1::{GetUsageRequest, Job, Usage};
use serde::Serialize;

use super::Hour;
use super::day::{CURRENCY, Clock, TASKS};
use super::worker::Model;
use crate::client::Control;
use crate::job;
use crate::output::{Table, or_dash};

/// Energy and money are those of a day of full length.
#[derive(Serialize)]
pub struct Summary {
    simulated: bool,
    time_scale: f64,
    jobs: Vec<Outcome>,
    hours: Vec<Hour>,
    kwh: f64,
    cost: f64,
    idle_kwh: f64,
    idle_cost: f64,
    currency: &'static str,
}

#[derive(Serialize)]
struct Outcome {
    name: String,
    done: Option<String>,
    deadline: String,
    deadline_kept: bool,
    steps: u64,
    accuracy: f64,
    kwh: f64,
    cost: f64,
}

impl Summary {
    pub(super) async fn gather(
        control: &mut Control,
        clock: Clock,
        jobs: &[Job],
        hours: Vec<Hour>,
    ) -> anyhow::Result<Self> {
        let usage = control.get_usage(GetUsageRequest::default()).await?.into_inner().usage;
        let used_by = |job: Option<u64>| {
            let total = |part: fn(&Usage) -> f64| {
                clock.scale() * usage.iter().filter(|row| row.job == job).map(part).sum::<f64>()
            };
            (total(|row| row.measured_kwh + row.estimated_kwh), total(|row| row.cost))
        };
        let mut outcomes = Vec::new();
        for (job, task) in jobs.iter().zip(&TASKS) {
            let model = Model::load(Path::new(&job.checkpoint_dir))?;
            let (kwh, cost) = used_by(Some(job.id));
            outcomes.push(Outcome {
                name: job.name.clone(),
                done: job.ended_at.map(|end| clock.shows(end)),
                deadline: format!("{:02}:00", task.due),
                deadline_kept: job::promise(job) == Some("kept"),
                steps: model.step,
                accuracy: model.accuracy(),
                kwh,
                cost,
            });
        }
        let (idle_kwh, idle_cost) = used_by(None);
        Ok(Self {
            simulated: true,
            time_scale: clock.scale(),
            kwh: outcomes.iter().map(|job| job.kwh).sum(),
            cost: outcomes.iter().map(|job| job.cost).sum(),
            jobs: outcomes,
            hours,
            idle_kwh,
            idle_cost,
            currency: CURRENCY,
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { jobs, hours, kwh, cost, idle_kwh, idle_cost, time_scale, .. } = self;
        let header = ["JOB", "DONE", "DEADLINE", "STEPS", "ACCURACY", "KWH", CURRENCY];
        let mut table = Table::new(header).numeric(3..7);
        for job in jobs {
            table.row([
                job.name.clone(),
                or_dash(job.done.as_ref()),
                format!("{} {}", job.deadline, if job.deadline_kept { "kept" } else { "missed" }),
                job.steps.to_string(),
                format!("{:.1}%", job.accuracy * 100.0),
                format!("{:.1}", job.kwh),
                format!("{:.2}", job.cost),
            ]);
        }
        let kept = jobs.iter().filter(|job| job.deadline_kept).count();
        let paid = cost / kwh * 1000.0;
        let mean = hours.iter().map(|hour| hour.price).sum::<f64>() / hours.len() as f64;
        write!(
            f,
            "\n{table}\n\n\
             Deadlines kept: {kept} of {}. The jobs used {kwh:.1} kWh for {cost:.2} {CURRENCY}.\n\
             They paid {paid:.0} {CURRENCY}/MWh on a day whose mean price was {mean:.0}.\n\
             Idle GPUs used another {idle_kwh:.1} kWh for {idle_cost:.2} {CURRENCY}.\n\n\
             The GPUs and their watts are simulated. The day ran {time_scale:.0} times as fast as a \
             real\none, so kWh and cost are the manager's own figures times {time_scale:.0}.",
            jobs.len(),
        )
    }
}
