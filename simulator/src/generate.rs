//! Seeded scenarios, for the examples and the tests. Their models and prices are invented.

use std::f64::consts::TAU;
use std::path::Path;
use std::{fs, io};

use ebbtide_scheduler::{Instant, Span};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

/// A Monday.
const START: Instant = Instant::from_secs(1_772_409_600);
const GPUS_PER_NODE: u32 = 4;
const IDLE_W: u32 = 50;
/// Name, step time relative to the first, and watts under load.
const GPU_TYPES: [(&str, f64, f64); 2] = [("a100", 1.0, 330.0), ("v100", 1.9, 260.0)];
/// Name, step time on one GPU, and the part of it that more GPUs do not shorten.
const MODELS: [(&str, f64, f64); 4] = [
    ("vision", 0.4, 0.03),
    ("language", 1.2, 0.08),
    ("speech", 0.7, 0.2),
    ("large-batch", 1.6, 0.01),
];
const SIZES: [u32; 4] = [1, 2, 4, 8];
/// The price is known from this long before the start, and until this long after the last arrival.
const PRICE_MARGIN_DAYS: i64 = 7;

/// What to generate. Shares are from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub seed: u64,
    pub jobs: u32,
    pub nodes_per_type: u32,
    /// Jobs arrive evenly at random during this many hours.
    pub arrival_hours: u32,
    /// How long a typical job takes at the size that it asks for.
    pub typical_hours: f64,
    pub largest_size: u32,
    pub rigid_share: f64,
    pub deadline_share: f64,
    /// Whether a job whose deadline cannot be promised is declined.
    pub decline: bool,
    pub priced: bool,
    /// Whether the power is limited each evening, with a day's notice.
    pub restricted: bool,
}

impl Recipe {
    const MIXED: Self = Self {
        seed: 1,
        jobs: 90,
        nodes_per_type: 4,
        arrival_hours: 96,
        typical_hours: 4.0,
        largest_size: 4,
        rigid_share: 0.25,
        deadline_share: 0.6,
        decline: false,
        priced: true,
        restricted: true,
    };
    const DEADLINES: Self = Self {
        jobs: 120,
        arrival_hours: 24,
        typical_hours: 2.0,
        rigid_share: 0.0,
        deadline_share: 1.0,
        decline: true,
        priced: false,
        restricted: false,
        ..Self::MIXED
    };
    const BACKLOG: Self = Self {
        jobs: 100,
        nodes_per_type: 2,
        arrival_hours: 0,
        largest_size: 1,
        rigid_share: 1.0,
        deadline_share: 0.15,
        decline: false,
        ..Self::DEADLINES
    };
    /// The folders of `examples/scenarios`.
    pub const EXAMPLES: [(&str, Self); 3] =
        [("mixed", Self::MIXED), ("deadlines", Self::DEADLINES), ("backlog", Self::BACKLOG)];

    /// Writes `scenario.toml` and the files that it names.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        fs::create_dir_all(folder)?;
        fs::write(folder.join("scenario.toml"), self.settings())?;
        fs::write(folder.join("profiles.csv"), profiles())?;
        fs::write(folder.join("jobs.csv"), self.job_table(&mut random))?;
        if self.priced {
            fs::write(folder.join("signals.csv"), self.signals(&mut random))?;
        }
        Ok(())
    }

    fn settings(&self) -> String {
        let infeasible = if self.decline { "decline" } else { "run" };
        let mut text = format!(
            "start = {START}\njobs = \"jobs.csv\"\nprofiles = \"profiles.csv\"\n\
             infeasible = \"{infeasible}\"\n"
        );
        let count = self.nodes_per_type;
        for (name, ..) in GPU_TYPES {
            text += &format!(
                "\n[[nodes]]\ngpu_type = \"{name}\"\ncount = {count}\ngpus = {GPUS_PER_NODE}\n\
                 idle_w = {IDLE_W}\n"
            );
        }
        if self.priced {
            text += "\n[signals]\n\
                     price = { file = \"signals.csv\", series = \"price_eur_per_mwh\" }\n\
                     carbon = { file = \"signals.csv\", series = \"carbon_g_per_kwh\" }\n\
                     carbon_price = 80\nlookahead_h = 24\n";
        }
        let max_w = count * GPUS_PER_NODE * GPU_TYPES.len() as u32 * IDLE_W * 4;
        for day in (0..self.arrival_hours.div_ceil(24)).filter(|_| self.restricted) {
            let from = (day * 24 + 17) * 3600;
            text += &format!(
                "\n[[restrictions]]\nannounced_s = {}\nfrom_s = {from}\nto_s = {}\nmax_w = {max_w}\n",
                from.saturating_sub(24 * 3600),
                from + 3 * 3600,
            );
        }
        text
    }

    fn job_table(&self, random: &mut ChaCha8Rng) -> String {
        let mut submits: Vec<_> =
            (0..self.jobs).map(|_| random.random_range(0..=self.arrival_hours * 3600)).collect();
        submits.sort_unstable();
        let mut text = String::from("job,submit_s,deadline_s,profile,steps,gpus,mode\n");
        for (job, submit) in (1..).zip(submits) {
            let gpus = 1 << random.random_range(0..=self.largest_size.ilog2());
            let seconds = self.typical_hours * 3600.0 * 3_f64.powf(random.random_range(-1.0..1.0));
            let due = f64::from(submit) + seconds * random.random_range(1.2..5.0);
            let has_deadline = random.random_bool(self.deadline_share);
            let deadline = if has_deadline { format!("{due:.0}") } else { String::new() };
            let rigid = random.random_bool(self.rigid_share);
            let mode = if rigid { "rigid" } else { "malleable" };
            let first = MODELS[random.random_range(0..MODELS.len() - 1)];
            let evolves = !rigid && random.random_bool(0.2);
            let phases = &[first, MODELS[MODELS.len() - 1]][..=usize::from(evolves)];
            for &(model, step_s, serial) in phases {
                let steps = seconds / phases.len() as f64 / (step_s * amdahl(serial, gpus));
                text += &format!(
                    "{job},{submit},{deadline},{model},{:.0},{gpus},{mode}\n",
                    steps.ceil()
                );
            }
        }
        text
    }

    /// Dear mornings and evenings, sunny middays, and a wind that changes over days.
    fn signals(&self, random: &mut ChaCha8Rng) -> String {
        let mut text = String::from("start_utc,price_eur_per_mwh,carbon_g_per_kwh\n");
        let mut wind = 0.0;
        for hour in -24 * PRICE_MARGIN_DAYS..i64::from(self.arrival_hours) + 24 * PRICE_MARGIN_DAYS
        {
            wind = 0.96 * wind + random.random_range(-0.25..0.25);
            let day_angle = TAU * hour as f64 / 24.0;
            let (sun, peaks) = ((-day_angle.cos()).max(0.0), -(2.0 * day_angle - 0.5).cos());
            let price = 100.0 + 30.0 * peaks - 45.0 * sun - 45.0 * wind;
            let carbon = (380.0 + 30.0 * peaks - 150.0 * sun - 120.0 * wind).max(30.0);
            text += &format!("{},{price:.2},{carbon:.0}\n", START + Span::from_hours(hour));
        }
        text
    }
}

fn amdahl(serial: f64, size: u32) -> f64 {
    serial + (1.0 - serial) / f64::from(size)
}

fn profiles() -> String {
    let mut text = String::from("profile,gpu_type,gpus,step_s,watts,restart_s\n");
    for (model, gpu, size) in itertools::iproduct!(MODELS, GPU_TYPES, SIZES) {
        let ((model, step_s, serial), (gpu_type, slowdown, load_w)) = (model, gpu);
        let step_s = step_s * slowdown * amdahl(serial, size);
        // GPUs that wait for each other draw less.
        let efficiency = 1.0 / (f64::from(size) * amdahl(serial, size));
        let watts = f64::from(size) * load_w * (0.7 + 0.3 * efficiency);
        text += &format!("{model},{gpu_type},{size},{step_s:.4},{watts:.0},{}\n", 20 + 2 * size);
    }
    text
}
