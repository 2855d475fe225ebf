//! All workers of a node, kept in the state that the orders name.

use std::collections::BTreeMap;
use std::future;
use std::path::PathBuf;
use std::time::SystemTime;

use ebbtide_proto::StateDir;
use ebbtide_proto::v1::{WorkerExit, WorkerOrder, WorkerReport};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::devices::{CudaNames, Load, Survey};
use crate::worker::Worker;
use crate::{Options, environment};

enum State {
    Running(Worker),
    Ended(WorkerExit),
}

pub struct Workers {
    dir: StateDir,
    shim: PathBuf,
    is_under_slurm: bool,
    cuda_names: CudaNames,
    workers: BTreeMap<u64, State>,
    exits: JoinSet<(u64, WorkerExit)>,
    shutting_down: bool,
}

impl Workers {
    pub fn new(options: &Options, cuda_names: CudaNames) -> Self {
        Self {
            dir: options.dir.clone(),
            shim: options.shim.clone(),
            is_under_slurm: options.allocation.is_some(),
            cuda_names,
            workers: BTreeMap::new(),
            exits: JoinSet::new(),
            shutting_down: false,
        }
    }

    /// Returns whether the orders named a worker for the first time.
    pub fn apply(&mut self, orders: Vec<WorkerOrder>) -> bool {
        self.workers.retain(|id, state| {
            let named = orders.iter().any(|order| order.id == *id);
            if let (false, State::Running(worker)) = (named, &mut *state) {
                worker.kill();
            }
            named || matches!(state, State::Running(_))
        });
        let known = self.workers.len();
        for order in orders {
            if !self.workers.contains_key(&order.id) {
                let state = self.start(&order);
                self.workers.insert(order.id, state);
            }
            if let Some(State::Running(worker)) = self.workers.get_mut(&order.id) {
                worker.restricted_from = order.stop_if_alone_at.and_then(|at| at.try_into().ok());
                if order.stop {
                    worker.stop();
                }
            }
        }
        self.workers.len() > known
    }

    fn start(&mut self, order: &WorkerOrder) -> State {
        // An order without a launch is for a worker that died with an earlier agent.
        let Some(launch) = order.launch.as_ref().filter(|_| !order.stop && !self.shutting_down)
        else {
            return State::Ended(WorkerExit { stopped: true, ..WorkerExit::default() });
        };
        let id = order.id;
        let started = environment::complete(launch.clone(), &self.dir, &self.cuda_names)
            .and_then(|launch| Worker::start(&self.shim, self.is_under_slurm, launch));
        match started {
            Ok((worker, exit)) => {
                let devices = launch.own_devices.join(",");
                info!(worker = id, devices, log = launch.log_file, "started");
                self.exits.spawn(async move { (id, exit.await) });
                State::Running(worker)
            }
            Err(error) => {
                warn!(worker = id, "{error}");
                State::Ended(WorkerExit { fault: error.to_string(), ..WorkerExit::default() })
            }
        }
    }

    /// Waits until a worker has ended, and notes it. Safe to cancel.
    pub async fn next_exit(&mut self) {
        let Some(Ok((id, mut exit))) = self.exits.join_next().await else {
            return future::pending().await;
        };
        if let Some(State::Running(worker)) = self.workers.remove(&id) {
            exit = worker.explain(exit);
        }
        let fault = Some(&exit.fault).filter(|fault| !fault.is_empty());
        info!(worker = id, exit.code, exit.signal, exit.stopped, fault, "ended");
        self.workers.insert(id, State::Ended(exit));
    }

    /// Stops every worker and starts no more.
    pub fn shut_down(&mut self) {
        self.shutting_down = true;
        self.stop_all();
    }

    /// Returns whether any worker had not been told to stop before.
    pub fn stop_all(&mut self) -> bool {
        self.running_mut().fold(false, |any, worker| worker.stop() | any)
    }

    pub async fn kill_all(&mut self) {
        self.running_mut().for_each(Worker::kill);
        while self.any_running() {
            self.next_exit().await;
        }
    }

    pub fn let_run_until(&mut self, end: Option<Instant>) {
        self.running_mut().for_each(|worker| worker.let_run_until(end));
    }

    pub fn stop_ahead_of_restrictions(&mut self, now: SystemTime) {
        for worker in self.running_mut() {
            if worker.must_stop_for_restriction(now) && worker.stop() {
                warn!("no orders, and a restriction is near: stopping a worker");
            }
        }
    }

    pub fn enforce_gpu_memory(&mut self, survey: &Survey) {
        self.running_mut().for_each(|worker| worker.enforce_gpu_memory(survey));
    }

    pub fn any_running(&self) -> bool {
        !self.exits.is_empty()
    }

    pub fn load(&self) -> Load {
        let mut load = Load::new();
        for state in self.workers.values() {
            if let State::Running(worker) = state {
                for (device, share) in worker.bookings() {
                    *load.entry(device.into()).or_default() += share;
                }
            }
        }
        load
    }

    pub fn reports(&self) -> Vec<WorkerReport> {
        let report = |(&id, state): (&u64, &State)| match state {
            State::Running(worker) => {
                WorkerReport { id, exit: None, gpu_memory_mib: worker.gpu_memory_mib }
            }
            State::Ended(exit) => {
                WorkerReport { id, exit: Some(exit.clone()), gpu_memory_mib: None }
            }
        };
        self.workers.iter().map(report).collect()
    }

    fn running_mut(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.workers.values_mut().filter_map(|state| match state {
            State::Running(worker) => Some(worker),
            State::Ended(_) => None,
        })
    }
}
