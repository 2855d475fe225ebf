//! Who competes for capacity: the present jobs, and those that past arrivals lead one to expect.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Tariff;
use crate::planning::search::job::Job;
use crate::planning::search::timeline::Need;
use crate::planning::{Settings, Snapshot};
use crate::{Gpus, Instant, Span};

/// Beyond this many, a sample of the present jobs stands for all.
const MAX_PRESENT: usize = 300;
/// Expected jobs are grouped by the length of their windows, in classes this many times apart.
const CLASS_RATIO: f64 = 3.0;
/// In how many batches a class arrives during one of its windows.
const BATCHES_PER_WINDOW: f64 = 6.0;
/// Expected jobs take at most this share of the cluster. A higher mean comes from rare bursts, and
/// to plan as if those came evenly would leave no cheap hour worth waiting for.
const MAX_EXPECTED: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The share of the work that a second does.
    pub speed: f64,
    pub watts: f64,
    pub need: Need,
}

/// Jobs that are alike, each of which can split its time between its offers for free.
#[derive(Clone, Debug)]
pub struct Buyer {
    pub offers: Vec<Offer>,
    /// The slots of its window, each with the seconds of it that count and its impatience by then.
    pub slots: Vec<(usize, f64, f64)>,
    /// The share of its work that is to be done before the horizon.
    pub share: f64,
    pub count: f64,
    pub is_expected: bool,
}

pub fn gather(
    tariff: &Tariff,
    snapshot: &Snapshot,
    settings: &Settings,
    jobs: &[Job],
) -> Vec<Buyer> {
    let open: Vec<_> = jobs.iter().filter(|job| job.is_open()).collect();
    let stride = open.len().div_ceil(MAX_PRESENT).max(1);
    let mut buyers: Vec<_> = (open.into_iter().step_by(stride))
        .filter_map(|job| {
            let offers = offers(job);
            let fastest_s = 1.0 / offers.iter().map(|offer| offer.speed).reduce(f64::max)?;
            let end = job.aim.max(job.release + Span::from_secs_f64(fastest_s));
            let count = stride as f64;
            Some(Buyer {
                count,
                ..Buyer::new(tariff, offers, job.release..end, Tariff::impatience(job))
            })
        })
        .filter(|buyer| buyer.share > 0.0)
        .collect();
    buyers.extend(expected(tariff, snapshot, settings, &buyers));
    buyers
}

impl Buyer {
    fn new(tariff: &Tariff, offers: Vec<Offer>, window: Range<Instant>, impatience: f64) -> Self {
        let (now, within) = (tariff.starts[0], window.start..window.end.min(tariff.horizon()));
        let share = (within.end - within.start).secs() / (window.end - window.start).secs();
        let slots = tariff.slots_in(within).map(|(slot, part)| {
            let seconds = (part.end - part.start).secs();
            (slot, seconds, impatience * ((part.start - now).secs() + seconds / 2.0))
        });
        Self { offers, slots: slots.collect(), share, count: 1.0, is_expected: false }
    }

    fn least_gpu_s(&self) -> f64 {
        self.offers
            .iter()
            .map(|offer| offer.need.gpus() / offer.speed)
            .fold(f64::INFINITY, f64::min)
    }

    pub fn top_speed(&self) -> f64 {
        self.offers.iter().map(|offer| offer.speed).fold(0.0, f64::max)
    }
}

fn offers(job: &Job) -> Vec<Offer> {
    let mut stage = job.work.blended(&job.origin);
    if stage.paces.is_empty() {
        stage = job.work.stages[job.origin.stage].clone();
    }
    let offers = stage.paces.iter().map(|pace| Offer {
        speed: 1.0 / (stage.steps * pace.step_s).max(1e-3),
        watts: pace.watts,
        need: job.work.need(pace.shape),
    });
    offers.collect()
}

/// Past arrivals with windows of about the same length. The sums are weighted by work.
#[derive(Default)]
struct Class {
    gpu_s: f64,
    sizes: f64,
    windows: f64,
}

impl Class {
    fn window_s(&self) -> f64 {
        self.windows / self.gpu_s
    }
}

/// Work goes on arriving at the past rate. How it will run is unknown, so it borrows the present
/// jobs' offers in turn.
fn expected(
    tariff: &Tariff,
    snapshot: &Snapshot,
    settings: &Settings,
    present: &[Buyer],
) -> Vec<Buyer> {
    let models: Vec<_> = present.iter().filter(|buyer| buyer.least_gpu_s() > 0.0).collect();
    let (Some(first), false) = (snapshot.arrivals.first(), models.is_empty()) else {
        return Vec::new();
    };
    let (now, horizon_s) = (snapshot.now, (tariff.horizon() - snapshot.now).secs());
    let widths = models.iter().map(|model| model.least_gpu_s() * model.top_speed());
    let width = widths.sum::<f64>() / models.len() as f64;

    let mut classes = BTreeMap::<i32, Class>::new();
    // A single arrival, or a single batch, says nothing about how often they come.
    let repeats = snapshot.arrivals.iter().filter(|arrival| arrival.at > first.at);
    for arrival in repeats.filter(|arrival| arrival.gpu_hours > 0.0) {
        let gpu_s = arrival.gpu_hours * 3600.0;
        let window_s = arrival.window.map_or(settings.max_slowdown * gpu_s / width, Span::secs);
        let window_s = window_s.clamp(horizon_s / 32.0, horizon_s * 4.0);
        let class = classes.entry(window_s.log(CLASS_RATIO).floor() as i32).or_default();
        class.gpu_s += gpu_s;
        class.sizes += gpu_s * gpu_s;
        class.windows += gpu_s * window_s;
    }

    let mean_gpus = |class: &Class| class.gpu_s / (now - first.at).secs().max(class.window_s());
    let capacity: Gpus = snapshot.gpu_groups.iter().map(|pool| pool.capacity.at(now)).sum();
    let most = MAX_EXPECTED * capacity.as_f64();
    let restraint = (most / classes.values().map(mean_gpus).sum::<f64>()).min(1.0);

    let mut buyers = Vec::new();
    for class in classes.values() {
        let (size, window_s) = (class.sizes / class.gpu_s, class.window_s());
        let spacing_s = (window_s.min(horizon_s) / BATCHES_PER_WINDOW).max(horizon_s / 64.0);
        let batch_gpu_s = restraint * mean_gpus(class) * spacing_s;
        for batch in 0..(horizon_s / spacing_s) as usize {
            let model = models[buyers.len() % models.len()];
            // No job is so large that it needs more than half of its window at full speed.
            let scale = (size / model.least_gpu_s()).min(window_s * model.top_speed() / 2.0);
            let offers =
                model.offers.iter().map(|offer| Offer { speed: offer.speed / scale, ..*offer });
            let start = now + Span::from_secs_f64((batch as f64 + 0.5) * spacing_s);
            let window = start..start + Span::from_secs_f64(window_s);
            let buyer = Buyer::new(tariff, offers.collect(), window, super::IMPATIENCE / window_s);
            let count = batch_gpu_s / buyer.least_gpu_s();
            buyers.push(Buyer { count, is_expected: true, ..buyer });
        }
    }
    buyers.retain(|buyer| buyer.share > 0.0);
    buyers
}
