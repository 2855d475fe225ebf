//! Looks at the event loop on behalf of all viewers, at a pace that leaves it to its work.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::v1;
use ebbtide_scheduler::{Instant, JobId, SignalKind, Span};
use itertools::Itertools;
use tokio::sync::Mutex;
use tonic::Status;

use super::history::History;
use super::metrics::EventCounts;
use super::timeline::Timeline;
use crate::api::{History as StoredHistory, Links, Services, wire};
use crate::engine::{Context, Core, Handle, State};
use crate::model::{Sample, clock};
use crate::store::{Spending, Store};

const SAMPLES_A_DAY: f64 = 2880.0;
const SHORTEST_REST: Span = Span::from_millis(200);
const LONGEST_REST: Span = Span::from_secs(30);
const REST_PER_WORK: f64 = 5.0;
const ENDED_JOBS: usize = 100;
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
}

/// The whole cluster at one moment.
pub struct Picture {
    pub at: Instant,
    pub sample: Sample,
    pub status: v1::Status,
    /// Those that live, and the newest of the others.
    pub jobs: Vec<v1::Job>,
    pub planned: Vec<v1::Stretch>,
    pub nodes: Vec<v1::Node>,
    pub timeline: Timeline,
    pub currency: Option<String>,
    pub last_day: Spending,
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
        if history.samples().is_empty() {
            let stored = self.store.samples_since(clock::now() - day).await?;
            stored.into_iter().for_each(|sample| history.record(sample, day));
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

        let ended = self.store.newest_past_jobs(None, ENDED_JOBS, |it| self.stored().describe(it));
        let jobs = ended.await?.into_iter().chain(plan.jobs).unique_by(|job| job.id).collect();
        let last_day = self.store.spending_since(from).await?;
        Ok(Picture {
            at,
            sample,
            status,
            jobs,
            planned: plan.stretches,
            nodes,
            timeline,
            currency,
            last_day,
        })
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
