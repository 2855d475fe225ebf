//! One seeded run: the clock, the users and the faults.

use std::collections::BTreeSet;

use ebbtide_scheduler::cluster::{Event, Exit, JobSpec, Outcome, Submission};
use ebbtide_scheduler::energy::{Limit, Restriction};
use ebbtide_scheduler::profile::Declared;
use ebbtide_scheduler::{Instant, JobId, Resize, Sizes, Span};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::agent::{Agent, Flaw, STOP_GRACE};
use crate::manager::{Manager, Store};
use crate::network::{Message, Network};
use crate::training::{Surroundings, Training};

const NODES: usize = 3;
const BEAT: Span = Span::from_secs(1);
const STORM_BEATS: u64 = 80;
const MAX_BEATS: u64 = 1000;
const MAX_EVENTS_IN_A_BEAT: u32 = 2000;
const KINDS: [Resize; 4] = [Resize::InPlace, Resize::Restart, Resize::Never, Resize::InPlace];

pub struct World {
    now: Instant,
    flaw: Option<Flaw>,
    random: ChaCha8Rng,
    network: Network,
    store: Store,
    manager: Option<Manager>,
    manager_down_until: Instant,
    agents: Vec<Agent>,
    /// Job 1 is the first.
    jobs: Vec<Training>,
    cancelled: BTreeSet<JobId>,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let (now, mut random) = (Instant::EPOCH, ChaCha8Rng::seed_from_u64(seed));
        Self {
            now,
            network: Network::new(NODES, random.random()),
            flaw,
            random,
            store: Store::default(),
            manager: None,
            manager_down_until: now,
            agents: (0..NODES).map(|node| Agent::new(node, 1, now)).collect(),
            jobs: Vec::new(),
            cancelled: BTreeSet::new(),
        }
    }

    pub fn run(mut self) -> Result<(), String> {
        for beat in 0..MAX_BEATS {
            self.beat(beat).map_err(|fault| format!("at {beat} s, {fault}"))?;
            if self.store.ended.len() == KINDS.len() {
                return self.check_outcomes();
            }
        }
        let (now, manager) = (self.now, self.manager.ok_or("the manager is down")?);
        let left: Vec<_> = manager.cluster.jobs().map(|job| job.id).collect();
        let why: Vec<_> = left.iter().map(|&id| manager.cluster.why(now, id)).collect();
        Err(format!("{left:?} never end: {why:?}"))
    }

    fn beat(&mut self, beat: u64) -> Result<(), String> {
        let now = self.now;
        self.network.stormy = beat < STORM_BEATS;
        if self.manager.is_none() && now >= self.manager_down_until {
            self.manager = Some(Manager::start(now, &mut self.store, &mut self.network));
        }
        if self.jobs.len() < KINDS.len() && self.random.random_bool(0.15) {
            self.submit();
        }
        if self.network.stormy {
            self.disturb();
        }
        for (id, training) in (1..).map(JobId).zip(&mut self.jobs) {
            let processes = self.agents.iter_mut().flat_map(|agent| &mut agent.processes);
            let mut own: Vec<_> =
                processes.filter(|p| p.worker.id.job == id && p.is_alive()).collect();
            let manager_is_up = self.manager.is_some();
            let mut at = Surroundings { now, beat, manager_is_up, network: &mut self.network };
            training.beat(&mut own, &mut at).map_err(|fault| format!("of job {id} {fault}"))?;
        }
        for (node, agent) in self.agents.iter_mut().enumerate() {
            agent.receive(now, None)?;
            if let Some(report) = agent.watch(now, BEAT, self.flaw) {
                self.network.tell_manager(now, node, report);
            }
        }
        self.pass_time(now + BEAT)
    }

    fn pass_time(&mut self, until: Instant) -> Result<(), String> {
        for _ in 0..MAX_EVENTS_IN_A_BEAT {
            let wake_at = self.manager.as_ref().map_or(Instant::NEVER, Manager::wake_at);
            self.now = wake_at.min(self.network.next_arrival()).clamp(self.now, until);
            if self.now == until {
                return Ok(());
            } else if let Some((node, message)) = self.network.receive(self.now) {
                self.deliver(node, message)?;
            } else if let Some(manager) = &mut self.manager {
                manager.wake(self.now, &mut self.store, &mut self.network);
            }
        }
        Err("the manager does not come to rest".into())
    }

    fn deliver(&mut self, node: usize, message: Message) -> Result<(), String> {
        let agent = &mut self.agents[node];
        match (message, &mut self.manager) {
            (Message::Orders(orders), _) => agent.receive(self.now, Some(orders))?,
            (Message::Generation(id, generation), _) => {
                let process = agent.processes.iter_mut().find(|process| process.worker.id == id);
                if let Some(process) = process.filter(|p| p.generation.number < generation.number) {
                    process.generation = generation;
                }
            }
            (Message::ToManager(event), Some(manager)) => {
                // A dead agent's last words arrive only on a stream that it had opened.
                let unheard = matches!(&*event, Event::Report(report)
                    if report.incarnation < agent.incarnation
                        && !manager.has_stream(&report.name, report.incarnation));
                if !unheard {
                    manager.hear(self.now, node, *event, &mut self.store, &mut self.network);
                }
            }
            (Message::ToManager(_), None) => {}
        }
        Ok(())
    }

    /// Returns whether the manager was there and agreed.
    fn ask(&mut self, event: Event) -> bool {
        let (store, network) = (&mut self.store, &mut self.network);
        self.manager.as_mut().is_some_and(|it| it.handle(self.now, event, store, network).is_ok())
    }

    fn submit(&mut self) {
        let (resize, total_steps) = (KINDS[self.jobs.len()], self.random.random_range(20..120));
        let min = self.random.random_range(1..=3);
        let max = if resize == Resize::Never { min } else { self.random.random_range(min..=6) };
        let guess = Declared::Duration { length: self.some_seconds(200), size: min };
        let spec = JobSpec {
            declared: if self.random.random() { guess } else { Declared::Unknown },
            deadline: Some(self.now + self.some_seconds(300)).filter(|_| self.random.random()),
            run_if_late: true,
            retries: u32::MAX,
            stop_grace: STOP_GRACE,
            ..JobSpec::new(Sizes::new(min, max).expect("a range"), resize)
        };
        let id = JobId(self.jobs.len() as u64 + 1);
        if self.ask(Event::Submit(Box::new(Submission::new(id, spec)))) {
            let reports = resize == Resize::InPlace || self.random.random();
            self.jobs.push(Training {
                resize,
                total_steps,
                reports,
                checkpoint: 0,
                was_completed: false,
            });
        }
    }

    fn disturb(&mut self) {
        let node = self.random.random_range(0..NODES);
        let job = JobId(self.random.random_range(1..=KINDS.len() as u64));
        let later = self.now + self.some_seconds(45);
        match self.random.random_range(0..100) {
            0..3 => self.network.cut_until[node] = later,
            3..6 | 19..24 if self.agents[node].has_stall(self.now) => {}
            3..5 => self.agents[node] = Agent::new(node, self.agents[node].incarnation + 1, later),
            5 => self.agents[node] = Agent::new(node, self.agents[node].incarnation + 1, self.now),
            6 => (self.manager, self.manager_down_until) = (None, later),
            7..9 => self.manager = None,
            9..12 => {
                if let Some(victim) = self.agents[node].processes.iter_mut().find(|p| p.is_alive())
                {
                    victim.exit = Some(Exit::Failure { cause: "crashed".into(), code: Some(1) });
                }
            }
            12..14 if self.manager.is_some() => {
                let limit = Limit::Gpus(self.random.random_range(0..4));
                let restriction =
                    Restriction { limit, from: None, until: Some(later), every: None };
                self.store.restrictions.push(restriction);
                self.ask(Event::Restrictions(self.store.restrictions.clone()));
            }
            14..18 => {
                let size = self.random.random_range(1..=4);
                self.ask(Event::Resize { job, sizes: Sizes::new(size, size).expect("a size") });
            }
            18 if self.random.random() && self.ask(Event::Cancel(job)) => {
                self.cancelled.insert(job);
            }
            19..21 => self.agents[node].stalled_until = later,
            21..24 => {
                if let Some(victim) = self.agents[node].processes.iter_mut().find(|p| p.is_alive())
                {
                    victim.shim_stalled_until = later;
                    // Only then does the manager start the work elsewhere without a word of its end.
                    if self.random.random() {
                        self.network.cut_until[node] = later;
                    }
                }
            }
            _ => {}
        }
    }

    fn some_seconds(&mut self, max: i64) -> Span {
        Span::from_secs(self.random.random_range(1..=max))
    }

    fn check_outcomes(&self) -> Result<(), String> {
        for ((id, outcome), training) in self.store.ended.iter().zip(&self.jobs) {
            let is_right = match outcome {
                Outcome::Succeeded => training.was_completed && !self.cancelled.contains(id),
                Outcome::Cancelled => self.cancelled.contains(id),
                Outcome::Failed { .. } => false,
            };
            if !is_right {
                return Err(format!("job {id} wrongly ended as {outcome:?}"));
            }
        }
        Ok(())
    }
}
