//! The demo as it happens: a line for each hour, and on a terminal the present below them.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use clap::builder::styling::{AnsiColor, Style};
use ebbtide_proto::v1::Job;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use itertools::Itertools;

use super::Hour;
use super::cluster::{GPUS, GPUS_PER_NODE, NODES};
use super::day::{self, CURRENCY, Clock, TASKS};
use crate::{job, output, time};

const JOB_COLOURS: [AnsiColor; TASKS.len()] =
    [AnsiColor::Blue, AnsiColor::Cyan, AnsiColor::Magenta, AnsiColor::BrightRed];
const PRICE_BAR: usize = 14;
const PROGRESS_BAR: usize = 24;
/// The clock, the price and its bar, and two columns for each GPU.
const NEWS_COLUMN: usize = 11 + PRICE_BAR + 2 + 2 * GPUS as usize + 1;

pub struct Screen {
    silent: bool,
    coloured: bool,
    /// Redrawn in place. It draws nothing in a pipe.
    present: ProgressBar,
}

impl Screen {
    pub fn new(silent: bool) -> anyhow::Result<Self> {
        let target =
            if silent { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stdout() };
        let present = ProgressBar::with_draw_target(None, target)
            .with_style(ProgressStyle::with_template("{msg}")?)
            .with_finish(ProgressFinish::AndClear);
        let coloured = io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        Ok(Self { silent, coloured, present })
    }

    pub fn introduce(&self, clock: Clock, link: &str) -> anyhow::Result<()> {
        let mut legend = TASKS
            .iter()
            .enumerate()
            .map(|(index, task)| format!("{} {}", self.mark(index), task.name));
        let header = format!(
            "{:<5} {:<width$}  GPUs in use",
            "Time",
            format!("{CURRENCY}/MWh"),
            width = PRICE_BAR + 5
        );
        self.print(format_args!(
            "{}\nA real manager, {NODES} agents with {GPUS_PER_NODE} simulated GPUs each, and jobs that \
             train a tiny\nnetwork and are resized in place: {}\n\nWatch it in a browser: {link}\n\n{}",
            self.paint(Style::new().bold(), format!("A day of made-up electricity prices, replayed in {}", time::rough(clock.day))),
            legend.join("  "),
            self.paint(Style::new().bold(), header),
        ))
    }

    pub fn show_past(&self, hour: &Hour) -> anyhow::Result<()> {
        self.present.set_message("");
        self.print(self.row(hour, hour.gpus))
    }

    pub fn show_present(&self, hour: &Hour, jobs: &[Job]) {
        let gpus = std::array::from_fn(|index| jobs.get(index).map_or(0.0, |job| job.gpus));
        let progress = jobs.iter().enumerate().map(|(index, job)| self.progress(index, job));
        self.present.set_message(format!("{}\n\n{}", self.row(hour, gpus), progress.format("\n")));
    }

    fn row(&self, Hour { hour, price, news, .. }: &Hour, gpus: [f64; TASKS.len()]) -> String {
        let dearest = (0..day::HOURS).map(day::price).fold(0.0, f64::max);
        let colour = match price / dearest {
            ..0.25 => AnsiColor::Green,
            ..0.5 => AnsiColor::Yellow,
            _ => AnsiColor::Red,
        };
        let bar = "━".repeat((price / dearest * PRICE_BAR as f64).ceil() as usize);
        let bar = self.paint(colour.on_default(), format!("{bar:PRICE_BAR$}"));
        let used = gpus
            .iter()
            .enumerate()
            .flat_map(|(index, gpus)| vec![self.mark(index); gpus.round() as usize]);
        let idle = std::iter::repeat(self.paint(Style::new().dimmed(), "·"));
        let devices = used.chain(idle).take(GPUS as usize).join(" ");
        let news = news.join(&format!("\n{:NEWS_COLUMN$}", ""));
        format!("{hour:02}:00 {price:4} {bar}  {devices}  {news}").trim_end().into()
    }

    fn progress(&self, index: usize, job: &Job) -> String {
        let done = job.fraction_done.unwrap_or(0.0).clamp(0.0, 1.0);
        let filled = (done * PROGRESS_BAR as f64) as usize;
        format!(
            "{:<10} {}{} {:3.0}%  {}",
            job.name,
            self.paint(JOB_COLOURS[index].on_default(), "━".repeat(filled)),
            self.paint(Style::new().dimmed(), "─".repeat(PROGRESS_BAR - filled)),
            done * 100.0,
            job::activity(job),
        )
    }

    /// What stands for one GPU of a job: a coloured square, or else the job's initial.
    fn mark(&self, index: usize) -> String {
        if self.coloured {
            self.paint(JOB_COLOURS[index].on_default(), "■")
        } else {
            TASKS[index].name[..1].to_uppercase()
        }
    }

    fn paint(&self, style: Style, text: impl Display) -> String {
        if self.coloured { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    fn print(&self, text: impl Display) -> anyhow::Result<()> {
        if self.silent { Ok(()) } else { self.present.suspend(|| output::print(text)) }
    }
}
