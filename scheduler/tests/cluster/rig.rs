//! A cluster whose agents, workers and clock do only what a test tells them to.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ebbtide_scheduler::cluster::*;
use ebbtide_scheduler::energy::{Limit, Restriction, Signals};
use ebbtide_scheduler::planning::{self, CostSearch, Policy, Scope};
use ebbtide_scheduler::profile::{Declared, Progress};
use ebbtide_scheduler::{ArraySpec, Cpus, Instant, Interval, JobId, Mib, NodeName, Resize};
use ebbtide_scheduler::{Signal, SignalUnit, Span};

pub const SILENCE: Span = Span::from_secs(15);
pub const GRACE: Span = Span::from_secs(60);

pub struct Rig {
    pub cluster: Cluster,
    pub now: Instant,
    /// Each node's next report, but for its workers.
    pub agents: BTreeMap<NodeName, NodeReport>,
    pub unplugged: BTreeSet<NodeName>,
    /// That of each search so far.
    pub scopes: Vec<Scope>,
    pub search_takes: Span,
    policy: Arc<dyn Policy>,
    retired: BTreeMap<JobId, Job>,
    last_id: u64,
}

fn settings() -> Settings {
    Settings {
        liveness: Some(Liveness { silence: SILENCE, grace: GRACE }),
        batch_pause: Span::from_millis(100),
        ..Settings::default()
    }
}

/// A job that takes ten hours at its smallest size.
pub fn job(sizes: &str, resize: Resize) -> JobSpec {
    let sizes: ebbtide_scheduler::Sizes = sizes.parse().unwrap();
    let declared = Declared::Duration { length: Span::from_hours(10), size: sizes.min() };
    JobSpec { declared, ..JobSpec::new(sizes, resize) }
}

pub fn crash() -> Exit {
    Exit::Failure { cause: "exited with code 1".into(), code: Some(1) }
}

impl Rig {
    /// Nodes n1, n2 and so on, with this many GPUs each.
    pub fn new(gpus: &[u32]) -> Self {
        let policy: Arc<dyn Policy> = Arc::new(CostSearch::new(planning::Settings::default()));
        let now = Instant::from_secs(1_800_000_000);
        let cluster = Cluster::new(now, settings(), policy.clone(), Saved::default());
        let (agents, unplugged, scopes, search_takes, retired, last_id) = Default::default();
        let mut rig = Self {
            cluster,
            now,
            agents,
            unplugged,
            scopes,
            search_takes,
            policy,
            retired,
            last_id,
        };
        gpus.iter().for_each(|&gpus| rig.add_node(gpus));
        rig
    }

    pub fn add_node(&mut self, gpus: u32) {
        self.add_node_with(gpus, |_| {});
    }

    pub fn add_node_with(&mut self, gpus: u32, change: impl FnOnce(&mut Inventory)) {
        let name = NodeName::from(format!("n{}", self.agents.len() + 1).as_str());
        let device = |index: u32| Device::new(index.to_string().as_str().into(), "v100".into());
        let mut inventory = Inventory {
            cpus: Cpus::whole(8),
            memory: Mib(8192),
            devices: (0..gpus).map(device).collect(),
            ..Inventory::default()
        };
        change(&mut inventory);
        let (readings, workers, changes) = Default::default();
        let report = NodeReport {
            name: name.clone(),
            incarnation: 1,
            sequence: 0,
            inventory,
            readings,
            workers,
            changes,
        };
        self.agents.insert(name.clone(), report);
        self.report(&name, None);
    }

    pub fn restart_manager(&mut self) {
        let (jobs, nodes) = (self.cluster.jobs().cloned().collect(), self.cluster.nodes().to_vec());
        let saved = Saved { jobs, nodes, ..Saved::default() };
        self.cluster = Cluster::new(self.now, settings(), self.policy.clone(), saved);
        self.send(Event::Tick);
    }

    pub fn try_send(&mut self, event: Event) -> Result<Option<Admission>, Refusal> {
        let admission = self.handle(event)?;
        for _ in 0..100 {
            if self.cluster.wake_at() > self.now {
                return Ok(admission);
            }
            self.handle(Event::Tick)?;
        }
        panic!("the cluster does not come to rest");
    }

    fn handle(&mut self, event: Event) -> Result<Option<Admission>, Refusal> {
        let effects = self.cluster.handle(self.now, event)?;
        self.retired.extend(effects.retired.into_iter().map(|job| (job.id, job)));
        if let Some(snapshot) = effects.search {
            self.scopes.push(snapshot.scope);
            self.now = self.now + self.search_takes;
            self.handle(Event::Planned(self.policy.search(&snapshot)))?;
        }
        Ok(effects.admission)
    }

    pub fn send(&mut self, event: Event) {
        self.try_send(event).unwrap();
    }

    pub fn try_submit(&mut self, spec: JobSpec) -> Result<Admission, Refusal> {
        self.last_id += 1;
        let submission = Submission::new(JobId(self.last_id), spec);
        Ok(self.try_send(Event::Submit(submission.into()))?.unwrap())
    }

    pub fn submit_array(&mut self, indices: &str, spec: JobSpec) -> Result<Admission, Refusal> {
        let (id, array) = (JobId(self.last_id + 1), indices.parse::<ArraySpec>().unwrap());
        self.last_id += 1 + array.indices().len() as u64;
        let submission = Submission { array: Some(array), ..Submission::new(id, spec) };
        Ok(self.try_send(Event::Submit(submission.into()))?.unwrap())
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        assert_eq!(self.try_submit(spec), Ok(Admission::Accepted));
        JobId(self.last_id)
    }

    /// A job of 100,000 steps whose workers have joined and found each other.
    pub fn train(&mut self, sizes: &str) -> JobId {
        let id = self.submit(job(sizes, Resize::InPlace));
        self.join_all(id);
        self.progress(id, 0, false);
        id
    }

    pub fn report(&mut self, name: &NodeName, exit: Option<(WorkerId, Exit)>) {
        let running = self.cluster.node(name).into_iter().flat_map(Node::workers);
        let exit_of = |id| exit.clone().filter(|(ended, _)| *ended == id).map(|(_, exit)| exit);
        let workers = running.map(|(id, _)| WorkerReport { id, exit: exit_of(id) }).collect();
        let agent = self.agents.get_mut(name).unwrap();
        agent.sequence += 1;
        let report = NodeReport { workers, ..agent.clone() };
        self.send(Event::Report(report.into()));
    }

    /// Lets time pass, with a report each second from every node that is plugged in.
    pub fn wait(&mut self, span: Span) {
        for _ in 0..span.millis() / 1000 {
            self.now = self.now + Span::from_secs(1);
            self.report_all();
        }
    }

    pub fn report_all(&mut self) {
        let names = self.agents.keys().filter(|name| !self.unplugged.contains(name));
        names.cloned().collect::<Vec<_>>().iter().for_each(|name| self.report(name, None));
        self.send(Event::Tick);
    }

    pub fn exit(&mut self, job: JobId, serial: u32, exit: Exit) {
        let node = self.worker(job, serial).node.clone();
        self.report(&node, Some((WorkerId { job, serial }, exit)));
    }

    pub fn exit_all(&mut self, job: JobId, exit: &Exit) {
        self.serials(job).into_iter().for_each(|serial| self.exit(job, serial, exit.clone()));
    }

    /// Ends each worker that has been told to stop.
    pub fn obey_stop_orders(&mut self) {
        let stopping = |rig: &Self| {
            rig.cluster.jobs().flat_map(Job::workers).find(|it| it.must_stop()).map(|it| it.id)
        };
        while let Some(WorkerId { job, serial }) = stopping(self) {
            self.exit(job, serial, Exit::Interrupted);
        }
    }

    /// Follows the plan, with a report from each node every 10 s, until one of `jobs` is about to
    /// outrun its forecast. That one then succeeds.
    pub fn run_until_a_job_ends(&mut self, jobs: &[JobId]) {
        for _ in 0..100_000 {
            self.now = self.now + Span::from_secs(9);
            self.wait(Span::from_secs(1));
            self.obey_stop_orders();
            let soon = Some(self.now + Span::from_secs(10));
            let ends = |id: &&JobId| {
                self.job(**id).workload.overruns_at().is_some_and(|it| Some(it) <= soon)
            };
            if let Some(&id) = jobs.iter().find(ends) {
                return self.exit_all(id, &Exit::Success);
            }
        }
        panic!("none of {jobs:?} ends");
    }

    pub fn join_all(&mut self, job: JobId) {
        for serial in self.serials(job) {
            self.send(Event::Join { worker: WorkerId { job, serial }, max_ranks: None });
        }
    }

    /// From rank 0, in the current generation.
    pub fn progress(&mut self, job: JobId, step: u64, finished: bool) {
        let generation = self.job(job).generation().clone();
        self.progress_in(&generation, job, step, finished);
    }

    pub fn progress_in(&mut self, generation: &Generation, job: JobId, step: u64, finished: bool) {
        self.send(Event::Progress(Box::new(TrainingReport {
            worker: WorkerId { job, serial: generation.members[0] },
            generation: generation.number,
            progress: Progress { step, total_steps: Some(100_000), ..Progress::default() },
            pause: None,
            max_ranks: None,
            finished,
        })));
    }

    /// Trains at each size in turn, for long enough to time a step at all but the last.
    pub fn train_through(&mut self, sizes: &[&str]) -> JobId {
        let id = self.train(sizes[0]);
        for sizes in &sizes[1..] {
            let generation = self.job(id).generation().clone();
            self.send(Event::Progress(Box::new(TrainingReport {
                worker: WorkerId { job: id, serial: generation.members[0] },
                generation: generation.number,
                progress: Progress { step: 1, step_s: Some(1.0), ..Progress::default() },
                pause: None,
                max_ranks: None,
                finished: false,
            })));
            self.resize(id, sizes);
            self.progress(id, 1, false);
        }
        id
    }

    pub fn resize(&mut self, job: JobId, sizes: &str) {
        self.send(Event::Resize { job, sizes: sizes.parse().unwrap() });
    }

    pub fn restrict(&mut self, limit: Option<Limit>) {
        let restriction = |limit| Restriction { limit, from: None, until: None, every: None };
        self.send(Event::Restrictions(limit.into_iter().map(restriction).collect()));
    }

    pub fn restrict_until(&mut self, limit: Limit, until: Instant) {
        let until = Some(until);
        self.send(Event::Restrictions(vec![Restriction { limit, from: None, until, every: None }]));
    }

    /// One for each hour from now. The last holds for a week.
    pub fn set_prices(&mut self, prices: &[f64]) {
        let interval = |hour: usize| Interval {
            start: self.now + Span::from_hours(hour as i64),
            end: self.now + Span::from_hours(hour as i64 + 1),
            value: prices[hour.min(prices.len() - 1)],
        };
        let price =
            Signal::new(SignalUnit::PerMwh("EUR".into()), (0..7 * 24).map(interval).collect());
        self.send(Event::Signals(Signals { price: Some(price.unwrap()), carbon: None }));
    }

    pub fn job(&self, id: JobId) -> &Job {
        self.cluster.job(id).unwrap_or_else(|| &self.retired[&id])
    }

    pub fn worker(&self, job: JobId, serial: u32) -> &Worker {
        self.job(job).workers().iter().find(|worker| worker.id.serial == serial).unwrap()
    }

    pub fn serials(&self, job: JobId) -> Vec<u32> {
        self.job(job).workers().iter().map(|worker| worker.id.serial).collect()
    }

    pub fn members(&self, job: JobId) -> Vec<u32> {
        self.job(job).generation().members.clone()
    }

    pub fn size(&self, job: JobId) -> u32 {
        self.job(job).working().map_or(0, |working| working.size)
    }

    pub fn is_stopping(&self, job: JobId) -> bool {
        let workers = self.job(job).workers();
        !workers.is_empty() && workers.iter().all(Worker::must_stop)
    }
}
