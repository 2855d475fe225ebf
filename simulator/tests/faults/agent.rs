//! An agent that keeps to the contract, and its workers' processes, each under a shim.

use std::mem;

use ebbtide_scheduler::cluster::{
    Device, Event, Exit, Generation, Inventory, NodeReport, Worker, WorkerReport,
};
use ebbtide_scheduler::{Instant, NodeName, Span};

use crate::network::Orders;

pub const GRACE: Span = Span::from_secs(15);
pub const STOP_GRACE: Span = Span::from_secs(4);
const REPORT_INTERVAL: Span = Span::from_secs(4);
/// How long after the stop grace an agent kills a worker itself.
const SHIM_TIMEOUT: Span = Span::from_secs(1);

/// A safeguard that is left out, to show that the storms would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    ShimIgnoresGrace,
    AgentTrustsShim,
}

pub struct Process {
    pub worker: Worker,
    pub node: usize,
    pub loaded_at: Instant,
    pub shim_stalled_until: Instant,
    /// When the agent told the shim to stop it.
    told_at: Option<Instant>,
    /// Set once the shim has signalled it, or the agent has killed it.
    stops_at: Option<Instant>,
    pub exit: Option<Exit>,
    /// The latest that it has heard of.
    pub generation: Generation,
    /// The one that it last trained in, and how far that got.
    pub trained: Option<(Generation, u64)>,
}

impl Process {
    pub fn is_alive(&self) -> bool {
        self.exit.is_none()
    }

    pub fn can_train(&self, now: Instant) -> bool {
        self.is_alive() && self.loaded_at <= now
    }

    /// Some stop at once, and some use up their grace.
    fn signal(&mut self, now: Instant) {
        let delay = if self.worker.id.serial.is_multiple_of(3) { STOP_GRACE } else { Span::ZERO };
        self.stops_at.get_or_insert(now + delay);
    }

    fn report(&self, now: Instant) -> WorkerReport {
        let stopped = self.stops_at.and(self.exit.as_ref()).map(|_| Exit::Interrupted);
        let exit = stopped.or(self.exit.clone()).filter(|_| self.shim_stalled_until <= now);
        WorkerReport { id: self.worker.id, exit }
    }
}

pub struct Agent {
    pub name: NodeName,
    pub incarnation: u64,
    pub processes: Vec<Process>,
    pub down_until: Instant,
    pub stalled_until: Instant,
    /// What has arrived during a stall.
    unread: Vec<Orders>,
    number: usize,
    /// When each report was sent.
    sent: Vec<Instant>,
    stamp: (u64, u64),
    grace_until: Instant,
    reported: (Instant, Vec<WorkerReport>),
}

impl Agent {
    pub fn new(number: usize, incarnation: u64, up_at: Instant) -> Self {
        Self {
            name: format!("node{number}").as_str().into(),
            incarnation,
            processes: Vec::new(),
            down_until: up_at,
            stalled_until: Instant::DAWN,
            unread: Vec::new(),
            number,
            sent: Vec::new(),
            stamp: (0, 0),
            grace_until: up_at,
            reported: (Instant::DAWN, Vec::new()),
        }
    }

    /// Nothing ends a worker whose shim has stalled, if its agent stalls or dies too.
    pub fn has_stall(&self, now: Instant) -> bool {
        now < self.stalled_until || self.processes.iter().any(|it| now < it.shim_stalled_until)
    }

    pub fn receive(&mut self, now: Instant, orders: Option<Orders>) -> Result<(), String> {
        self.unread.extend(orders);
        let read = if now < self.stalled_until { Vec::new() } else { mem::take(&mut self.unread) };
        read.into_iter().try_for_each(|orders| self.obey(now, orders))
    }

    fn obey(&mut self, now: Instant, orders: Orders) -> Result<(), String> {
        if orders.incarnation != self.incarnation || orders.stamp <= self.stamp {
            return Ok(());
        }
        self.stamp = orders.stamp;
        self.grace_until = self.sent[orders.last_report as usize - 1] + GRACE;
        self.processes
            .retain(|process| orders.workers.iter().any(|(w, _)| w.id == process.worker.id));
        for (worker, launched) in orders.workers {
            match self.processes.iter_mut().find(|process| process.worker.id == worker.id) {
                Some(process) if worker.must_stop() => _ = process.told_at.get_or_insert(now),
                Some(_) => {}
                None if launched => {
                    return Err(format!("{:?} is said to run, but does not", worker.id));
                }
                None => self.launch(now, worker)?,
            }
        }
        Ok(())
    }

    fn launch(&mut self, now: Instant, worker: Worker) -> Result<(), String> {
        let starts = !worker.must_stop() && now < self.grace_until;
        let mut alive = self.processes.iter().filter(|process| process.is_alive());
        let shares = |other: &&Process| other.worker.slots.iter().any(|s| worker.slots.contains(s));
        if let Some(other) = alive.find(shares).filter(|_| starts) {
            return Err(format!("{:?} and {:?} have the same device", worker.id, other.worker.id));
        }
        self.processes.push(Process {
            node: self.number,
            loaded_at: now + Span::from_secs((worker.id.serial % 4).into()),
            shim_stalled_until: Instant::DAWN,
            told_at: None,
            stops_at: None,
            exit: (!starts).then_some(Exit::Interrupted),
            generation: Generation::default(),
            trained: None,
            worker,
        });
        Ok(())
    }

    /// Looks after the processes, and returns a report if one is due.
    pub fn watch(&mut self, now: Instant, beat: Span, flaw: Option<Flaw>) -> Option<Event> {
        // It looks only once a beat, so it acts a beat early rather than late.
        let (alone, is_stalled) = (now + beat >= self.grace_until, now < self.stalled_until);
        for process in &mut self.processes {
            if alone && !is_stalled {
                process.told_at.get_or_insert(now);
            }
            let is_overdue =
                process.told_at.is_some_and(|at| at + STOP_GRACE + SHIM_TIMEOUT <= now);
            if is_overdue && !is_stalled && flaw != Some(Flaw::AgentTrustsShim) {
                let is_unreported = process.is_alive() || now < process.shim_stalled_until;
                process.stops_at = if is_unreported { Some(now) } else { process.stops_at };
                process.shim_stalled_until = now;
            }
            let is_over =
                process.told_at.is_some() || alone && flaw != Some(Flaw::ShimIgnoresGrace);
            if process.is_alive() && process.shim_stalled_until <= now {
                if is_over {
                    process.signal(now);
                }
                if process.stops_at.is_some_and(|stop| stop <= now) {
                    process.exit = Some(Exit::Interrupted);
                }
            }
        }
        let workers: Vec<_> = self.processes.iter().map(|process| process.report(now)).collect();
        let is_due = workers != self.reported.1 || now >= self.reported.0 + REPORT_INTERVAL;
        if now < self.down_until || is_stalled || !is_due {
            return None;
        }
        self.reported = (now, workers.clone());
        self.sent.push(now);
        let devices = ["gpu0", "gpu1"].map(|id| Device::new(id.into(), "a100".into()));
        Some(Event::Report(Box::new(NodeReport {
            name: self.name.clone(),
            incarnation: self.incarnation,
            sequence: self.sent.len() as u64,
            inventory: Inventory { devices: devices.into(), ..Inventory::default() },
            readings: Vec::new(),
            workers,
            changes: Vec::new(),
        })))
    }
}
