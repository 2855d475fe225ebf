//! A training script in miniature. It resizes in place through the public Training service.

mod group;
mod manager;
mod model;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use ebbtide_proto::Token;
use ebbtide_proto::v1::{Generation, ReportRequest};
use ebbtide_scheduler::Span;
use group::Group;
use manager::Manager;
pub use model::Model;
use model::{BATCH, WEIGHTS};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::commands::Global;
use crate::{client, failure, output, service};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// The part of a step that more devices do not shorten.
const SERIAL_SHARE: f64 = 0.03;

/// Train the demo's model as one worker of a job whose workers all run on this machine
#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    steps: u64,
    /// How long a step takes on one simulated GPU
    #[arg(long)]
    step_time: Span,
    #[arg(long, env = "EBBTIDE_WORKER_ID")]
    worker: u64,
    #[arg(long, env = "EBBTIDE_CHECKPOINT_DIR")]
    checkpoint_dir: PathBuf,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let (dir, token) = (global.state_dir()?, Token::Secret(std::env::var("EBBTIDE_JOB_TOKEN")?));
    let manager = Manager::new(args.worker);
    client::block_on(async {
        let worker =
            Worker { args, manager: &manager, stop: service::stop_signals()?, model: None };
        tokio::select! {
            worked = worker.work() => worked,
            refusal = manager.stay_joined(&dir, &token) => refusal,
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

struct Worker<'a> {
    args: Args,
    manager: &'a Manager,
    stop: CancellationToken,
    /// Absent until a generation has formed with this worker.
    model: Option<Model>,
}

/// This worker's place in one generation.
#[derive(Clone, Copy)]
struct Membership {
    generation: u64,
    rank: usize,
    ranks: usize,
}

impl Worker<'_> {
    async fn work(mut self) -> anyhow::Result<()> {
        let (mut number, mut was_member) = (0, false);
        while let Some(generation) = self.generation_after(number).await {
            number = generation.number;
            let Some(rank) = generation.members.iter().position(|&id| id == self.args.worker)
            else {
                if was_member { break } else { continue }
            };
            was_member = true;
            let membership =
                Membership { generation: number, rank, ranks: generation.members.len() };
            let trained = self.train(membership).await;
            if let (0, Some(model)) = (rank, &self.model) {
                model.save(&self.args.checkpoint_dir)?;
            }
            if let Err(error) = trained {
                output::note(format_args!(
                    "generation {number} broke: {}",
                    failure::describe(&error)
                ));
                self.stop.run_until_cancelled(self.manager.regroup(number)).await.transpose()?;
            } else if let Some(model) = self.model.as_ref().filter(|it| it.step >= self.args.steps)
            {
                self.manager
                    .report(ReportRequest { finished: true, ..self.report(membership, model) })
                    .await?;
                return output::print(format_args!("finished with accuracy {}", model.accuracy()));
            }
        }
        Ok(())
    }

    /// Returns nothing if the worker is told to stop first.
    async fn generation_after(&self, number: u64) -> Option<Generation> {
        self.stop.run_until_cancelled(self.manager.generation_after(number)).await
    }

    /// Trains until all steps are done, or until any member has a reason to leave the generation.
    async fn train(&mut self, membership: Membership) -> anyhow::Result<()> {
        let began = Instant::now();
        let (mut group, model) = tokio::select! {
            formed = self.form(membership) => formed?,
            _ = self.generation_after(membership.generation) => return Ok(()),
        };
        output::print(format_args!(
            "step {}: rank {} of {}",
            model.step, membership.rank, membership.ranks
        ))?;
        let mut report = self.report(membership, &model);
        let model = self.model.insert(model);
        let publish = |report: &ReportRequest| {
            if membership.rank == 0 {
                self.manager.report_later(report.clone());
            }
        };
        publish(&ReportRequest { pause: began.elapsed().try_into().ok(), ..report.clone() });

        let speedup = 1.0 / (SERIAL_SHARE + (1.0 - SERIAL_SHARE) / membership.ranks as f64);
        let step_time = Duration::from(self.args.step_time).div_f64(speedup);
        let (mut due, mut reported_at) = (Instant::now(), Instant::now());
        let mut leaving = false;
        while !leaving && model.step < self.args.steps {
            // The simulated GPU keeps its pace however busy this machine's CPU is.
            due += step_time;
            sleep_until(due).await;
            let replaced = self.manager.has_replaced(membership.generation);
            let mut sums = model.gradient(membership.rank, membership.ranks);
            sums.push(f64::from(replaced || self.stop.is_cancelled()));
            group.sum(&mut sums).await?;
            model.descend(&sums[..WEIGHTS]);
            leaving = sums[WEIGHTS] > 0.0;
            if reported_at.elapsed() >= REPORT_INTERVAL {
                let mean = reported_at.elapsed().div_f64((model.step - report.step) as f64);
                (report.step, report.step_time) = (model.step, mean.try_into().ok());
                publish(&report);
                reported_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Everyone starts from the model of rank 0, which has trained longest.
    async fn form(&self, membership: Membership) -> anyhow::Result<(Group, Model)> {
        let mut group =
            Group::form(self.manager, membership.generation, membership.rank, membership.ranks)
                .await?;
        let own = self.model.clone().map_or_else(|| Model::load(&self.args.checkpoint_dir), Ok)?;
        let mut state = [own.weights, vec![own.step as f64]].concat();
        group.broadcast(&mut state).await?;
        Ok((group, Model { step: state[WEIGHTS] as u64, weights: state[..WEIGHTS].into() }))
    }

    fn report(&self, membership: Membership, model: &Model) -> ReportRequest {
        ReportRequest {
            worker: self.args.worker,
            generation: membership.generation,
            step: model.step,
            total_steps: self.args.steps,
            batch: BATCH,
            ..ReportRequest::default()
        }
    }
}
