//! The made-up day: its prices, its jobs and its clock.

use std::fmt::Write;
use std::time::Duration;

use ebbtide_proto::v1::{Command, JobSpec, Sizes};
use ebbtide_scheduler::{Instant, Span};

use crate::time;

/// Where the price file begins.
pub const MIDNIGHT: &str = "2030-06-01T00:00:00Z";
pub const HOURS: u32 = 24;
pub const CURRENCY: &str = "EUR";
const STEPS_PER_GPU_HOUR: u32 = 12;

/// A job of the demo. Its times are hours of the replayed day.
pub struct Task {
    pub name: &'static str,
    pub most_gpus: u32,
    pub gpu_hours: u32,
    pub arrives: u32,
    pub due: u32,
}

pub const TASKS: [Task; 4] = [
    Task { name: "language", most_gpus: 8, gpu_hours: 48, arrives: 0, due: 24 },
    Task { name: "vision", most_gpus: 4, gpu_hours: 30, arrives: 0, due: 18 },
    Task { name: "speech", most_gpus: 4, gpu_hours: 12, arrives: 0, due: 8 },
    Task { name: "urgent", most_gpus: 4, gpu_hours: 7, arrives: 17, due: 23 },
];

/// For a MWh, on a grid with much solar power: cheap at noon, and dear before and after.
pub fn price(hour: u32) -> f64 {
    let bump = |at: f64, width: f64| (-((f64::from(hour % HOURS) - at) / width).powi(2)).exp();
    let swing = -25.0 * bump(3.0, 2.0) + 110.0 * bump(7.5, 1.6) - 85.0 * bump(13.0, 3.0);
    (90.0 + swing + 170.0 * bump(19.5, 2.2)).round()
}

/// Two days, since a real market has published tomorrow's prices before today is over.
pub fn price_file() -> anyhow::Result<String> {
    let midnight = Instant::from(MIDNIGHT.parse::<jiff::Timestamp>()?);
    let mut file = format!("time,price ({CURRENCY}/MWh)\n");
    for hour in 0..2 * HOURS {
        writeln!(file, "{},{}", midnight + Span::from_hours(hour.into()), price(hour))?;
    }
    Ok(file)
}

/// Converts between real time and the hours of the replayed day.
#[derive(Clone, Copy)]
pub struct Clock {
    pub midnight: Instant,
    pub day: Span,
}

impl Clock {
    /// How many seconds of the replayed day pass in a real one.
    pub fn scale(self) -> f64 {
        Span::from_hours(HOURS.into()).secs() / self.day.secs()
    }

    pub fn hours_at(self, instant: Instant) -> f64 {
        (instant - self.midnight).hours() * self.scale()
    }

    fn real(self, hours: u32) -> Span {
        self.day * (f64::from(hours) / f64::from(HOURS))
    }

    /// `14:30`.
    pub fn shows(self, timestamp: prost_types::Timestamp) -> String {
        let minutes = (self.hours_at(time::from_wire(timestamp)) * 60.0).round() as u32;
        format!("{:02}:{:02}", minutes / 60, minutes % 60)
    }
}

impl Task {
    /// `program` is the path of this binary.
    pub fn spec(&self, clock: Clock, program: &str) -> JobSpec {
        let steps = self.gpu_hours * STEPS_PER_GPU_HOUR;
        let step_time = clock.real(1) * f64::from(STEPS_PER_GPU_HOUR).recip();
        let argv = [
            program,
            "demo-worker",
            &format!("--steps={steps}"),
            &format!("--step-time={step_time}"),
        ];
        JobSpec {
            name: self.name.into(),
            command: Some(Command {
                umask: None,
                argv: argv.map(String::from).into(),
                directory: "/".into(),
                ..Command::default()
            }),
            sizes: Some(Sizes { min: 1, max: self.most_gpus }),
            deadline: Some(time::to_wire(clock.midnight + clock.real(self.due))),
            run_if_late: true,
            duration: Duration::from(clock.real(self.gpu_hours)).try_into().ok(),
            // Far more than a step, and so little that Ctrl-C never has long to wait.
            stop_grace: Some(prost_types::Duration { seconds: 2, nanos: 0 }),
            ..JobSpec::default()
        }
    }
}
