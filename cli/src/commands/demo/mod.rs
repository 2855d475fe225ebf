//! `ebbtide demo`

mod cluster;
mod day;
mod screen;
mod summary;
pub mod worker;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use day::{Clock, TASKS};
use ebbtide_proto::v1::{Job, JobState, ListJobsRequest, Promise, SubmitRequest};
use ebbtide_scheduler::Span;
use screen::Screen;
use serde::Serialize;
use summary::Summary;
use tokio::time::{MissedTickBehavior, interval};

use super::{Global, dashboard};
use crate::client::{self, Control};
use crate::failure::WrongCall;
use crate::time;
use crate::{job, output};

const SHORTEST_DAY: Span = Span::from_secs(10);
const LOOKS_PER_HOUR: u32 = 20;
const INTERRUPTED: u8 = 130;

/// Watch jobs follow a day's electricity price, on simulated GPUs, in about a minute
///
/// A real manager, three agents and small training workers run on this machine. They listen on
/// loopback only, touch no state folder of yours, and leave nothing behind.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide demo\n  ebbtide demo --day 2m")]
pub struct Args {
    /// How long the replayed day lasts
    #[arg(long, value_name = "LENGTH", default_value = "60s")]
    day: Span,
}

/// What happened in one hour of the replayed day.
#[derive(Serialize)]
struct Hour {
    hour: u32,
    price: f64,
    /// The mean for each job, in the order of [`TASKS`].
    gpus: [f64; TASKS.len()],
    #[serde(skip)]
    looks: u32,
    #[serde(skip)]
    news: Vec<String>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let day = args.day;
    ensure!(
        day >= SHORTEST_DAY,
        WrongCall(format!("workers need time to start; give --day at least {SHORTEST_DAY}"))
    );
    let screen = Screen::new(global.json)?;
    let show = async |control, clock| replay(control, clock, screen).await;
    let Some(summary) = client::block_on(cluster::host(day, show))? else {
        output::note("Stopped. Nothing is left behind.");
        return Ok(INTERRUPTED.into());
    };
    if global.json {
        output::json(&summary)?;
    } else {
        output::print(&summary)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Submits each job at its hour and watches until the day is over and all have ended.
async fn replay(mut control: Control, clock: Clock, screen: Screen) -> anyhow::Result<Summary> {
    screen.introduce(clock, &dashboard::ask(&mut control).await?.url)?;
    let mut looks = interval(Duration::from(clock.day) / day::HOURS / LOOKS_PER_HOUR);
    looks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let (mut jobs, mut past) = (Vec::<Job>::new(), Vec::new());
    let mut current = Hour::new(0);
    loop {
        while let Some(task) = TASKS.get(jobs.len()).filter(|task| task.arrives <= current.hour) {
            let job = submit(&mut control, task, clock).await?;
            let promised = matches!(job.promise(), Promise::Firm | Promise::Provisional);
            let answer = if promised { "promised" } else { "wanted" };
            current.news.push(format!("{} {answer} by {:02}:00", task.name, task.due));
            jobs.push(job);
        }
        let listed = control.list_jobs(ListJobsRequest::default()).await?.into_inner().jobs;
        for (before, job) in jobs.iter().zip(&listed) {
            ensure!(job.state() != JobState::Failed, "{} failed: {}", job::title(job), job.reason);
            if let (None, Some(end)) = (before.ended_at, job.ended_at) {
                current.news.push(format!("{} done at {}", job.name, clock.shows(end)));
            }
        }
        jobs = listed;
        current.observe(&jobs);
        screen.show_present(&current, &jobs);

        looks.tick().await;
        if clock.hours_at(time::now()) >= f64::from(current.hour + 1) {
            screen.show_past(&current)?;
            let next = Hour::new(current.hour + 1);
            past.push(std::mem::replace(&mut current, next));
            if current.hour >= day::HOURS && jobs.iter().all(job::has_ended) {
                return Summary::gather(&mut control, clock, &jobs, past).await;
            }
        }
    }
}

async fn submit(control: &mut Control, task: &day::Task, clock: Clock) -> anyhow::Result<Job> {
    let program = env::current_exe()?;
    let program = program.to_str().context("this program's path is not UTF-8; move it")?;
    let mut spec = task.spec(clock, program);
    loop {
        let request = SubmitRequest { spec: Some(spec.clone()), ..SubmitRequest::default() };
        match control.submit(request).await {
            // On a very busy machine a short day outruns its own submissions.
            Err(_)
                if spec.deadline.take_if(|due| time::from_wire(*due) <= time::now()).is_some() => {}
            answer => return answer?.into_inner().job.context("the manager declined a job"),
        }
    }
}

impl Hour {
    fn new(hour: u32) -> Self {
        Self { hour, price: day::price(hour), gpus: Default::default(), looks: 0, news: Vec::new() }
    }

    fn observe(&mut self, jobs: &[Job]) {
        self.looks += 1;
        for (mean, job) in self.gpus.iter_mut().zip(jobs) {
            *mean += (job.gpus - *mean) / f64::from(self.looks);
        }
    }
}
