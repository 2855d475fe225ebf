//! The state machine's driver: event, decide, store, act.

use std::collections::BTreeMap;
use std::sync::Arc;

use ebbtide_scheduler::cluster::{
    Cluster, Event, Liveness, NodeState, Outcome, Refusal, Saved, Settings, WorkerId,
};
use ebbtide_scheduler::energy::Restriction;
use ebbtide_scheduler::planning::{CostSearch, Plan, Policy};
use ebbtide_scheduler::{Instant, JobId, NodeName, Span};

use crate::agent::GRACE;
use crate::network::{Message, Network, Orders};

const SILENCE: Span = Span::from_secs(12);
/// Some searches answer before they time out, and some after.
const SEARCH_TIMES_MS: [i64; 3] = [0, 100, 700];

/// All that outlives a manager.
#[derive(Default)]
pub struct Store {
    epoch: u64,
    records: Saved,
    pub restrictions: Vec<Restriction>,
    pub ended: BTreeMap<JobId, Outcome>,
}

pub struct Manager {
    pub cluster: Cluster,
    policy: Arc<CostSearch>,
    search: Option<(Instant, Plan)>,
    searches: usize,
    stamp: (u64, u64),
    /// The agents with a stream: their node's number, their incarnation and their latest report.
    attached: BTreeMap<NodeName, (usize, u64, u64)>,
    /// The workers with a stream, and their nodes.
    joined: BTreeMap<WorkerId, usize>,
}

impl Manager {
    pub fn start(now: Instant, store: &mut Store, network: &mut Network) -> Self {
        store.epoch += 1;
        let settings = Settings {
            liveness: Some(Liveness { silence: SILENCE, grace: GRACE }),
            in_place_cost: Span::from_secs(1),
            restart_cost: Span::from_secs(3),
            ..Settings::default()
        };
        let policy = Arc::new(CostSearch::default());
        let saved = store.records.clone();
        let mut manager = Self {
            cluster: Cluster::new(now, settings, policy.clone(), saved),
            policy,
            search: None,
            searches: 0,
            stamp: (store.epoch, 0),
            attached: BTreeMap::new(),
            joined: BTreeMap::new(),
        };
        let restrictions = Event::Restrictions(store.restrictions.clone());
        manager.handle(now, restrictions, store, network).expect("restrictions are never refused");
        manager
    }

    pub fn wake_at(&self) -> Instant {
        self.search.iter().fold(self.cluster.wake_at(), |wake, (done, _)| wake.min(*done))
    }

    pub fn wake(&mut self, now: Instant, store: &mut Store, network: &mut Network) {
        let answer = self.search.take_if(|(done, _)| *done <= now);
        let event = answer.map_or(Event::Tick, |(_, plan)| Event::Planned(plan));
        self.handle(now, event, store, network).expect("time is never refused");
    }

    pub fn has_stream(&self, name: &NodeName, incarnation: u64) -> bool {
        self.attached.get(name).is_some_and(|&(_, attached, _)| attached == incarnation)
    }

    /// A refusal goes nowhere: agents and scripts simply say the same again.
    pub fn hear(
        &mut self,
        now: Instant,
        node: usize,
        event: Event,
        store: &mut Store,
        network: &mut Network,
    ) {
        match &event {
            Event::Report(report) => {
                let stream = self.attached.entry(report.name.clone()).or_default();
                *stream = (node, report.incarnation, report.sequence).max(*stream);
            }
            Event::Join { worker, .. } => _ = self.joined.insert(*worker, node),
            _ => {}
        }
        self.handle(now, event, store, network).ok();
    }

    pub fn handle(
        &mut self,
        now: Instant,
        event: Event,
        store: &mut Store,
        network: &mut Network,
    ) -> Result<(), Refusal> {
        let effects = self.cluster.handle(now, event)?;
        let jobs = &mut store.records.jobs;
        jobs.retain(|job| !effects.jobs.contains(&job.id));
        jobs.extend(effects.jobs.iter().filter_map(|&id| self.cluster.job(id)).cloned());
        for retired in effects.retired {
            jobs.retain(|job| job.id != retired.id);
            store.ended.extend(retired.ended().map(|(_, outcome)| (retired.id, outcome.clone())));
        }
        if effects.nodes_changed {
            store.records.nodes = self.cluster.nodes().to_vec();
        }

        if let Some(snapshot) = effects.search {
            self.searches += 1;
            let took = Span::from_millis(SEARCH_TIMES_MS[self.searches % SEARCH_TIMES_MS.len()]);
            self.search = Some((now + took, self.policy.search(&snapshot)));
        }
        for name in &effects.orders {
            self.send_orders(now, name, network);
        }
        for job in effects.jobs.iter().filter_map(|&id| self.cluster.job(id)) {
            for worker in job.workers() {
                if let Some(&node) = self.joined.get(&worker.id) {
                    network.send(
                        now,
                        node,
                        Message::Generation(worker.id, job.generation().clone()),
                    );
                }
            }
        }
        Ok(())
    }

    fn send_orders(&mut self, now: Instant, name: &NodeName, network: &mut Network) {
        let node = self.cluster.node(name).filter(|node| node.state == NodeState::Up);
        let Some((node, &(number, incarnation, last_report))) = node.zip(self.attached.get(name))
        else {
            return;
        };
        let workers = node.workers().map(|(id, launched)| {
            let mut workers = self.cluster.job(id.job).into_iter().flat_map(|job| job.workers());
            (workers.find(|worker| worker.id == id).expect("a tenant has a job").clone(), launched)
        });
        self.stamp.1 += 1;
        let orders =
            Orders { incarnation, stamp: self.stamp, last_report, workers: workers.collect() };
        network.send(now, number, Message::Orders(orders));
    }
}
