//! Looks at the event loop on behalf of all viewers, at a pace that leaves it to its work.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::v1;
use ebbtide_scheduler::energy::Usage;
use ebbtide_scheduler::{Instant, JobId, SignalKind, Span};
use itertools::Itertools;
use serde::Serialize;
use tokio::sync::Mutex;
use tonic::Status;

use super::history::History;
use super::metrics::EventCounts;
use super::timeline::Timeline;
use crate::api::{History as StoredHistory, Links, Services, wire};
use crate::engine::{Context, Core, Handle, Pricing, State};
use crate::model::{Sample, clock};
use crate::store::Store;

const SAMPLES_A_DAY: f64 = 2880.0;
const SHORTEST_REST: Span = Span::from_millis(200);
const LONGEST_REST: Span = Span::from_secs(30);
const REST_PER_WORK: f64 = 5.0;
const ENDED_JOBS: usize = 100;
const MAX_MATCHES: usize = 1000;
/// Each reason costs a snapshot of the cluster, so one round explains only so many jobs.
const EXPLAINING: Span = Span::from_millis(100);
const REASON_LIFETIME: Span = Span::from_mins(2);

pub struct Observer {
    pub context: Context,
    pub store: Store,
    pub events: EventCounts,
    handle: Handle,
    links: Links,
    history: Mutex<History>,
    /// With the time at which the next may be taken.
    latest: Mutex<Option<(Arc<Picture>, Instant)>>,
    reasons: Mutex<Reasons>,
    /// By their words.
    searches: Mutex<HashMap<Vec<String>, Search>>,
}

/// The whole cluster at one moment.
pub struct Picture {
    pub at: Instant,
    pub sample: Sample,
    pub status: v1::Status,
    pub first_seen: Instant,
    /// Those that live, and those that ended last.
    pub jobs: Vec<v1::Job>,
    /// Whether the store has others.
    pub omits_jobs: bool,
    pub planned: Vec<v1::Stretch>,
    pub nodes: Vec<v1::Node>,
    pub timeline: Timeline,
    pub currency: Option<String>,
    pub pricing: Pricing,
    pub last_day: Spending,
}

struct Search {
    found: Vec<JobId>,
    /// When it may be repeated.
    due: Instant,
}

#[derive(Serialize)]
pub struct Spending {
    kwh: f64,
    estimated_kwh: f64,
    priced_kwh: f64,
    cost: f64,
}

impl From<Usage> for Spending {
    fn from(usage: Usage) -> Self {
        let Usage { estimated_kwh, cost, kwh_without_price, .. } = usage;
        Self { kwh: usage.kwh(), estimated_kwh, priced_kwh: usage.kwh() - kwh_without_price, cost }
    }
}

struct Reasons {
    known: HashMap<u64, (v1::Job, Instant)>,
    due: Instant,
}

impl Observer {
    pub fn new(services: &Services) -> Self {
        let Services { context, store, handle, channels, .. } = services.clone();
        Self {
            context,
            store,
            handle,
            links: channels.links,
            events: EventCounts::default(),
            history: Mutex::default(),
            latest: Mutex::default(),
            searches: Mutex::default(),
            reasons: Mutex::new(Reasons { known: HashMap::new(), due: Instant::DAWN }),
        }
    }

    /// Samples the cluster whether or not anybody is looking.
    pub async fn keep_history(&self) {
        loop {
            let began = clock::now();
            if self.sample().await.is_err() {
                return;
            }
            let usual = self.context.config().day() * SAMPLES_A_DAY.recip();
            tokio::time::sleep(Duration::from(usual.max(rest_after(began)))).await;
        }
    }

    pub async fn count_events(&self) {
        let mut reader = self.context.journal.reader();
        loop {
            for event in reader.unread() {
                self.events.get_or_create(&[("kind", event.kind.name())]).inc();
            }
            if !reader.wait().await {
                return;
            }
        }
    }

    async fn sample(&self) -> Result<Sample, Status> {
        let (mut history, day) = (self.history.lock().await, self.context.config().day());
        let since = history.samples().last().map_or(clock::now() - day, |last| last.at);
        for stored in self.store.samples_since(since).await? {
            history.record(stored, day);
        }
        let sample = self.handle.ask(State::sample).await?;
        history.record(sample, day);
        Ok(sample)
    }

    pub fn stored(&self) -> StoredHistory<'_> {
        StoredHistory { store: &self.store, folder: &self.context.folder }
    }

    /// However many ask, they share one picture until the next is due.
    pub async fn picture(&self) -> Result<Arc<Picture>, Status> {
        let mut latest = self.latest.lock().await;
        let began = clock::now();
        if let Some((picture, _)) = latest.as_ref().filter(|(_, due)| began < *due) {
            return Ok(picture.clone());
        }
        let picture = Arc::new(self.take_picture().await?);
        *latest = Some((picture.clone(), clock::now() + rest_after(began)));
        Ok(picture)
    }

    /// In several requests, so that others get their turn in between.
    async fn take_picture(&self) -> Result<Picture, Status> {
        let config = self.context.config();
        if config.signals.replay.is_some() {
            // A replayed day may be over before usage would be saved anyway.
            self.handle.apply(|state| state.core.save_usage()).await.ok();
        }
        let sample = self.sample().await?;
        let mut status = self.handle.ask(wire::status).await?;
        status.warnings.extend(self.context.folder.lack_of_space(0));
        let from = clock::now() - config.day();
        let plan = self.handle.ask(move |state| {
            let mut plan = wire::plan(state, None);
            plan.price.splice(..0, past_signal(&state.core, SignalKind::Price, from));
            plan.carbon.splice(..0, past_signal(&state.core, SignalKind::Carbon, from));
            (state.core.now, plan, state.core.cluster.signals().currency().map(String::from))
        });
        let (at, plan, currency) = plan.await?;
        let links = self.links.clone();
        let nodes = self.handle.ask(move |state| wire::nodes(state, &links)).await?;
        let timeline = Timeline::new(&*self.history.lock().await, &plan, config.day());

        let ended = self.store.last_ended_jobs(ENDED_JOBS + 1).await?;
        let omits_jobs = ended.len() > ENDED_JOBS;
        let ended = self.store.jobs(&ended[..ended.len().min(ENDED_JOBS)]).await?;
        let ended = ended.into_iter().map(|job| self.stored().describe(job));
        let jobs = ended.chain(plan.jobs).unique_by(|job| job.id).collect();
        let first_seen = self.store.first_seen().await?.unwrap_or(self.context.started_at);
        let pricing = self.handle.ask(|state| state.signals.pricing(&state.core)).await?;
        let last_day = pricing.total(self.store.usage_since(from).await?).into();
        Ok(Picture {
            at,
            sample,
            status,
            first_seen,
            jobs,
            omits_jobs,
            planned: plan.stretches,
            nodes,
            timeline,
            currency,
            pricing,
            last_day,
        })
    }

    /// The retired jobs that match, highest id first, and whether there are more.
    pub async fn search(&self, words: &[String]) -> Result<(Vec<JobId>, bool), Status> {
        let mut searches = self.searches.lock().await;
        let began = clock::now();
        searches.retain(|_, search| began < search.due);
        if !searches.contains_key(words) {
            let found = self.store.search_past_jobs(words, MAX_MATCHES + 1).await?;
            searches.insert(words.into(), Search { found, due: clock::now() + rest_after(began) });
        }
        let found = &searches[words].found;
        Ok((found.iter().copied().take(MAX_MATCHES).collect(), found.len() > MAX_MATCHES))
    }

    /// Why each job is as it is. Those that have waited longest for a reason get one first.
    pub async fn reasons(&self, jobs: &[&v1::Job]) -> Result<Vec<Option<String>>, Status> {
        let mut reasons = self.reasons.lock().await;
        let began = clock::now();
        if began >= reasons.due {
            reasons.known.retain(|_, (_, at)| began - *at < REASON_LIFETIME);
            let live = jobs.iter().filter(|job| job.ended_at.is_none());
            let queue = live.sorted_by_key(|job| reasons.of(job).map(|(_, at)| at));
            for id in queue.map(|job| job.id).collect_vec() {
                let job =
                    self.handle.ask(move |state| wire::explained_job(state, JobId(id))).await?;
                reasons.known.extend(job.map(|job| (id, (job, began))));
                if clock::now() - began > EXPLAINING {
                    break;
                }
            }
            reasons.due = clock::now() + rest_after(began);
        }
        let reason = |job: &&v1::Job| match job.ended_at {
            Some(_) => Some(job.reason.clone()),
            None => reasons.of(job).map(|(reason, _)| reason.into()),
        };
        Ok(jobs.iter().map(reason).collect())
    }
}

impl Reasons {
    /// A reason for another state or size would mislead.
    fn of(&self, job: &v1::Job) -> Option<(&str, Instant)> {
        let (then, at) = self.known.get(&job.id)?;
        ((then.state, then.size) == (job.state, job.size)).then_some((&then.reason, *at))
    }
}

fn rest_after(began: Instant) -> Span {
    ((clock::now() - began) * REST_PER_WORK).clamp(SHORTEST_REST, LONGEST_REST)
}

fn past_signal(core: &Core, kind: SignalKind, from: Instant) -> Vec<v1::Interval> {
    let signal = core.cluster.signals().get(kind);
    let known = signal.into_iter().flat_map(|signal| signal.within(from, core.now));
    known.map(|known| wire::interval(known.start, known.end.min(core.now), known.value)).collect()
}
