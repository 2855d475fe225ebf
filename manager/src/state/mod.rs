//! All that the event loop owns: the state machine, and what surrounds it.

mod agents;
mod jobs;
mod launch;
mod leases;
mod news;
mod overview;
mod restrictions;
mod signals;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Cluster, Effects, Event, Saved};
use ebbtide_scheduler::planning::{CostSearch, Policy, Snapshot};
use ebbtide_scheduler::{Instant, JobId, NodeName, Resize, Span};
use tokio::sync::watch;
use tonic::Status;

pub use agents::Link;
pub use restrictions::MAX_RESTRICTIONS;
pub use signals::FileRecord;

use crate::access::Gate;
use crate::home::Home;
use crate::journal::{Journal, Kind};
use crate::leases::{Book, Lease};
use crate::program::Program;
use crate::rendezvous::Rendezvous;
use crate::store::{Document, Store, StoreError, Write};
use crate::{Config, clock, wire};

const USAGE_SAVE_INTERVAL: Span = Span::from_secs(30);
const HOUSEKEEPING_INTERVAL: Span = Span::from_hours(6);
/// Usage older than this is kept by the day.
const DETAILED_USAGE: Span = Span::from_hours(90 * 24);

/// What does not come from the store, and so outlasts a reload.
#[derive(Clone)]
pub struct Surroundings {
    pub configs: watch::Sender<Arc<Config>>,
    /// See [`State::post_status`].
    pub posted_status: watch::Sender<Option<v1::Status>>,
    pub journal: Journal,
    pub home: Home,
    pub gate: Gate,
    pub rendezvous: Rendezvous,
    pub epoch: u64,
    pub started_at: Instant,
}

impl Surroundings {
    /// As last loaded.
    pub fn config(&self) -> Arc<Config> {
        self.configs.borrow().clone()
    }

    /// What the names of this instance's Slurm jobs begin with.
    pub fn job_name_prefix(&self) -> String {
        format!("ebbtide-{}-", self.gate.instance_id())
    }

    pub fn signal_folder(&self) -> PathBuf {
        self.config().signals.folder.clone().unwrap_or_else(|| self.home.default_signal_folder())
    }
}

pub struct State {
    /// The same for a whole batch of requests.
    pub now: Instant,
    pub cluster: Cluster,
    pub leases: Book,
    /// As last written.
    stored_leases: BTreeMap<u32, Lease>,
    around: Surroundings,
    policy: Arc<dyn Policy>,
    programs: HashMap<JobId, Arc<Program>>,
    last_job_id: JobId,
    feed: signals::Feed,
    restrictions: restrictions::Book,
    agents: agents::Agents,
    /// The nodes that an admin has drained, also while they are away.
    drained: BTreeSet<NodeName>,
    /// Troubles that last, by their source, for `status` to show.
    troubles: BTreeMap<&'static str, String>,
    news: news::News,
    effects: Effects,
    writes: Vec<Write>,
    save_usage_at: Instant,
    keep_house_at: Instant,
    post_status_at: Option<Instant>,
}

impl State {
    pub async fn load(store: &Store, around: Surroundings) -> Result<Self, StoreError> {
        let (now, config) = (clock::now(), around.config());
        let (programs, jobs) = (store.live_jobs().await?.into_iter())
            .map(|stored| ((stored.job.id, Arc::new(stored.program)), stored.job))
            .unzip();
        let nodes = store.document(Document::Nodes).await?;
        let saved = Saved { jobs, nodes, arrivals: store.recent_arrivals().await? };
        let policy: Arc<dyn Policy> = Arc::new(CostSearch::new(config.scheduler.clone()));
        let mut leases = Book::new(
            around.job_name_prefix(),
            ebbtide_slurm::SlurmJobId::current().map(|id| id.0),
            store.document(Document::QueueWaits).await?,
            store.document(Document::Leases).await?,
        );
        leases.configure(&config.pools);
        let mut state = Self {
            now,
            stored_leases: leases.leases.clone(),
            leases,
            cluster: Cluster::new(now, config.cluster_settings(), policy.clone(), saved),
            around,
            policy,
            programs,
            last_job_id: store.last_job_id().await?,
            feed: signals::Feed::load(store).await?,
            restrictions: store.document(Document::Restrictions).await?,
            agents: agents::Agents::default(),
            drained: store.document(Document::Drained).await?,
            troubles: BTreeMap::new(),
            news: news::News::default(),
            effects: Effects::default(),
            writes: Vec::new(),
            save_usage_at: now + USAGE_SAVE_INTERVAL,
            keep_house_at: now + USAGE_SAVE_INTERVAL,
            post_status_at: None,
        };
        state.begin_replay();
        state.apply_signals();
        state.apply_restrictions();
        state.tell_supply();
        Ok(state)
    }

    /// Forgets all that was not committed.
    pub async fn reload(&mut self, store: &Store, cause: &str) -> Result<(), StoreError> {
        let (agents, closing) = (mem::take(&mut self.agents), self.cluster.closing());
        // What Slurm has done is not undone by a failed commit.
        let leases = mem::take(&mut self.leases);
        let (troubles, news) = (mem::take(&mut self.troubles), mem::take(&mut self.news).lasting());
        *self = Self {
            agents,
            leases,
            troubles,
            news,
            ..Self::load(store, self.around.clone()).await?
        };
        self.set_trouble("store", Some(cause.into()));
        self.tell_supply();
        if let Some(closing) = closing {
            self.notify(Event::Close(closing));
        }
        Ok(())
    }

    /// Puts a new config in force. No job is touched but by the plan that follows from it.
    pub fn reconfigure(&mut self, config: Config) {
        self.policy = Arc::new(CostSearch::new(config.scheduler.clone()));
        self.cluster.reconfigure(self.now, config.cluster_settings(), self.policy.clone());
        self.leases.configure(&config.pools);
        self.around.configs.send_replace(config.into());
        self.tell_supply();
        self.begin_replay();
        self.apply_signals();
        self.renew_orders();
        self.announce(Kind::ConfigReloaded, "the config was reloaded".into());
    }

    pub fn policy(&self) -> Arc<dyn Policy> {
        self.policy.clone()
    }

    pub fn handle(&mut self, event: Event) -> Result<(), Status> {
        let effects = self.cluster.handle(self.now, event).map_err(wire::refusal)?;
        self.effects.absorb(effects);
        Ok(())
    }

    /// For the events that are never refused.
    fn notify(&mut self, event: Event) {
        if let Err(refusal) = self.handle(event) {
            tracing::error!("an event was refused: {}", refusal.message());
        }
    }

    pub fn write(&mut self, write: Write) {
        self.writes.push(write);
    }

    pub fn set_trouble(&mut self, source: &'static str, trouble: Option<String>) {
        match trouble {
            Some(trouble) => self.troubles.insert(source, trouble),
            None => self.troubles.remove(source),
        };
    }

    /// Has the usage so far stored with this batch.
    pub fn save_usage(&mut self) {
        self.save_usage_at = self.now;
    }

    pub fn wake_at(&self) -> Instant {
        let chores = self.save_usage_at.min(self.post_status_at.unwrap_or(Instant::NEVER));
        self.cluster.wake_at().min(chores)
    }

    pub fn tick(&mut self) {
        if self.now >= self.keep_house_at {
            self.keep_house_at = self.now + HOUSEKEEPING_INTERVAL;
            self.write(Write::ThinUsage { before: self.now - DETAILED_USAGE });
            if self.around.config().signals.tariff.is_some() {
                self.apply_signals();
            }
        }
        if self.now >= self.cluster.wake_at() {
            self.notify(Event::Tick);
        }
    }

    /// All that must be stored before anything is acted on.
    pub fn take_writes(&mut self) -> Vec<Write> {
        let mut writes = mem::take(&mut self.writes);
        let changed = self.effects.jobs.iter().filter_map(|&id| self.cluster.job(id));
        writes.extend(changed.map(|job| Write::Job(job.clone().into())));
        for job in &self.effects.retired {
            writes.push(Write::Retire(job.clone().into()));
            writes.extend(self.lesson_of(job));
        }
        writes.extend(self.effects.size_changes.iter().cloned().map(Write::SizeChange));
        // The nodes' last readings and the usage up to them must be of one instant.
        let leases_changed = self.leases.differs_from(&self.stored_leases);
        if self.effects.nodes_changed || leases_changed || self.now >= self.save_usage_at {
            self.save_usage_at = self.now + USAGE_SAVE_INTERVAL;
            writes.push(Write::document(Document::Nodes, &self.cluster.nodes()));
            writes.extend(self.cluster.take_usage().into_iter().map(Write::Usage));
            self.leases.credit(self.cluster.take_metered());
            if self.leases.leases != self.stored_leases {
                self.stored_leases = self.leases.leases.clone();
                let leases: Vec<_> = self.stored_leases.values().collect();
                writes.push(Write::document(Document::Leases, &leases));
                writes.push(Write::document(Document::QueueWaits, &self.leases.waits));
            }
        }
        writes
    }

    /// Tells agents and workers what has been committed. Returns what to search, if anything.
    pub fn act(&mut self, has_committed: bool) -> Option<Snapshot> {
        let effects = mem::take(&mut self.effects);
        if has_committed {
            self.set_trouble("store", None);
        }
        for job in effects.jobs.iter().filter_map(|&id| self.cluster.job(id)) {
            if job.spec.resize == Resize::InPlace {
                self.around.rendezvous.publish(job.id, job.generation());
            }
        }
        self.publish_news(&effects);
        for job in &effects.retired {
            self.around.rendezvous.close(job.id);
            self.programs.remove(&job.id);
        }
        for node in &effects.orders {
            self.send_orders(node);
        }
        effects.search
    }
}
