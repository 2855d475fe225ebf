//! The components together: loading them, and the steps of one turn.

use std::mem;

use ebbtide_scheduler::cluster::{Effects, Event, NodeReport, Saved};
use ebbtide_scheduler::{Instant, Span};

use super::agents::Agents;
use super::jobs::Jobs;
use super::leases::Leases;
use super::monitor::Monitor;
use super::restrictions::Restrictions;
use super::signals::SignalFeed;
use super::{Connection, Context, Core, Error};
use crate::config::Config;
use crate::model::clock;
use crate::store::{Document, Store, StoreError, Write};

const USAGE_SAVE_INTERVAL: Span = Span::from_secs(30);
const HOUSEKEEPING_INTERVAL: Span = Span::from_hours(6);
/// Usage older than this is kept by the day.
const DETAILED_USAGE: Span = Span::from_hours(90 * 24);

pub struct State {
    pub core: Core,
    pub jobs: Jobs,
    pub agents: Agents,
    pub leases: Leases,
    pub signals: SignalFeed,
    pub restrictions: Restrictions,
    pub monitor: Monitor,
    keep_house_at: Instant,
}

impl State {
    pub async fn load(store: &Store, context: Context) -> Result<Self, StoreError> {
        let (jobs, live_jobs) = Jobs::load(store).await?;
        let nodes = store.document(Document::Nodes).await?;
        let saved = Saved { jobs: live_jobs, nodes, arrivals: store.recent_arrivals().await? };
        let now = clock::now();
        let mut core = Core::new(now, context, saved, now + USAGE_SAVE_INTERVAL);
        Ok(Self {
            jobs,
            agents: Agents::load(store).await?,
            signals: SignalFeed::load(store, &mut core).await?,
            restrictions: Restrictions::load(store, &mut core).await?,
            leases: Leases::load(store, &mut core).await?,
            monitor: Monitor::default(),
            keep_house_at: now + USAGE_SAVE_INTERVAL,
            core,
        })
    }

    /// Forgets all that was not committed, but not what agents and Slurm have done meanwhile.
    pub(super) async fn roll_back(
        &mut self,
        store: &Store,
        cause: &Error,
    ) -> Result<(), StoreError> {
        let loaded = Self::load(store, self.core.context.clone()).await?;
        let old = mem::replace(self, loaded);
        (self.monitor, self.core.troubles) = (old.monitor, old.core.troubles);
        self.core.set_trouble("store", Some(cause.to_string()));
        self.agents.keep_connections(old.agents);
        self.leases.keep_tracker(&mut self.core, old.leases);
        if let Some(closing) = old.core.cluster.closing() {
            self.core.notify(Event::Close(closing));
        }
        for event in old.core.events.into_iter().filter(|event| !event.kind.needs_commit()) {
            self.core.context.journal.record(event);
        }
        Ok(())
    }

    /// Puts a new config in force. No job is touched but by the plan that follows from it.
    pub fn reconfigure(&mut self, config: Config) {
        self.core.reconfigure(config);
        self.leases.reconfigure(&mut self.core);
        self.signals.reconfigure(&mut self.core);
    }

    /// `is_stopping` is whether Slurm has told the agent to stop.
    pub fn take_report(
        &mut self,
        mut report: NodeReport,
        is_stopping: bool,
        connection: Connection,
    ) -> Result<(), Error> {
        self.agents.admit(&mut self.core, &report, &connection)?;
        self.leases.take_report(&mut self.core, &mut report, is_stopping);
        self.agents.take_report(&mut self.core, report, is_stopping, connection)
    }

    pub(super) fn wake_at(&self) -> Instant {
        self.core.cluster.wake_at().min(self.core.save_usage_at)
    }

    /// Ends the deciding of a turn. Returns all that must be stored before anything is acted on.
    pub(super) fn decide(&mut self) -> Vec<Write> {
        let core = &mut self.core;
        if core.now >= self.keep_house_at {
            self.keep_house_at = core.now + HOUSEKEEPING_INTERVAL;
            core.write(Write::ThinUsage { before: core.now - DETAILED_USAGE });
            self.signals.extend_tariff(core);
        }
        core.tick();
        self.leases.announce(core);
        self.monitor.observe(core, &self.jobs);
        self.jobs.save(core);
        // The nodes' last readings and the usage up to them must be of one instant.
        if core.effects.nodes_changed || self.leases.must_save() || core.now >= core.save_usage_at {
            core.save_usage_at = core.now + USAGE_SAVE_INTERVAL;
            core.write(Write::document(Document::Nodes, &core.cluster.nodes()));
            core.writes.extend(core.cluster.take_usage().into_iter().map(Write::Usage));
            self.leases.save(core);
        }
        mem::take(&mut core.writes)
    }

    /// Follows a commit that has worked. Returns what is left to act on.
    pub(super) fn settle(&mut self) -> Effects {
        let effects = mem::take(&mut self.core.effects);
        self.jobs.forget(&effects.retired);
        for event in self.core.events.drain(..) {
            self.core.context.journal.record(event);
        }
        effects
    }
}
