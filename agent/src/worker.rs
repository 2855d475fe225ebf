//! The agent's handle on one running worker.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use ebbtide_proto::v1::{Launch, WorkerExit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::devices::Survey;
use crate::{keeper, process_tree};

/// How long after its time a keeper is taken to have stalled.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("this node has no device {0}")]
    UnknownDevice(String),
    #[error("cannot start a process: {0}")]
    Spawn(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Wish {
    Run,
    Stop,
    Kill,
}

/// Dropping it kills the worker.
pub struct Worker {
    /// Once it has told it.
    keeper: Arc<OnceLock<Pid>>,
    wish: watch::Sender<Wish>,
    /// The keeper stops it then, should the agent have stalled.
    runs_until: watch::Sender<Option<Instant>>,
    devices: Vec<String>,
    share: Option<f64>,
    stop_grace: Duration,
    /// Why the agent killed it, if the worker was to blame.
    fault: Option<String>,
    pub restricted_from: Option<SystemTime>,
    pub gpu_memory_mib: Option<u64>,
}

impl Worker {
    /// Also returns the future that drives the keeper, and ends when no process of the worker lives.
    pub fn start(
        keeper_program: &Path,
        detach: bool,
        launch: Launch,
    ) -> Result<(Self, impl Future<Output = WorkerExit> + use<>), StartError> {
        let child = Command::new(keeper_program)
            .arg0("ebbtide")
            .arg("keeper")
            .envs(detach.then_some((keeper::DETACH, "1")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (wish, wishes) = watch::channel(Wish::Run);
        let (runs_until, ends) = watch::channel(None);
        let worker = Self {
            runs_until,
            keeper: Arc::default(),
            wish,
            devices: launch.own_devices.clone(),
            share: launch.gpu_share,
            stop_grace: keeper::stop_grace(&launch),
            fault: None,
            restricted_from: None,
            gpu_memory_mib: None,
        };
        let exit = attend(child, worker.keeper.clone(), launch, wishes, ends);
        Ok((worker, exit))
    }

    pub fn let_run_until(&mut self, end: Option<Instant>) {
        self.runs_until.send_if_modified(|old| std::mem::replace(old, end) != end);
    }

    /// Returns whether this was news to the worker.
    pub fn stop(&mut self) -> bool {
        self.escalate(Wish::Stop)
    }

    pub fn kill(&mut self) {
        self.escalate(Wish::Kill);
    }

    fn escalate(&mut self, wish: Wish) -> bool {
        let stronger = wish > *self.wish.borrow();
        if stronger {
            self.wish.send_replace(wish);
        }
        stronger
    }

    /// Each device that it works on, with the part that it has booked.
    pub fn bookings(&self) -> impl Iterator<Item = (&str, f64)> {
        self.devices.iter().map(|device| (device.as_str(), self.share.unwrap_or(1.0)))
    }

    /// True once its grace would reach into the restriction.
    pub fn must_stop_for_restriction(&self, now: SystemTime) -> bool {
        self.restricted_from
            .is_some_and(|from| from.duration_since(now).unwrap_or_default() <= self.stop_grace)
    }

    /// Notes the GPU memory that it holds, and kills it if that is more than it booked.
    pub fn police_gpu_memory(&mut self, survey: &Survey) {
        let Some(&keeper) = self.keeper.get() else { return };
        let mut total = None;
        for device in &self.devices {
            let Some(held) = survey.memory_held_under(keeper, device) else { continue };
            *total.get_or_insert(0) += held;
            let booked = self.share.zip(survey.memory_total_mib(device));
            let booked = booked.map(|(share, mib)| (share * mib as f64).ceil() as u64);
            if let Some(booked) = booked.filter(|&booked| held > booked) {
                self.fault.get_or_insert(format!(
                    "it held {held} MiB of GPU memory but had booked {booked} MiB; \
                     ask for more with --gpu-memory"
                ));
            }
        }
        self.gpu_memory_mib = total;
        if self.fault.is_some() {
            self.kill();
        }
    }

    /// Adds what only the agent knows to the keeper's account of the end.
    pub fn explain(self, exit: WorkerExit) -> WorkerExit {
        match self.fault {
            Some(fault) => WorkerExit { fault, stopped: false, ..exit },
            None => exit,
        }
    }
}

async fn attend(
    mut child: Child,
    keeper: Arc<OnceLock<Pid>>,
    launch: Launch,
    wishes: watch::Receiver<Wish>,
    ends: watch::Receiver<Option<Instant>>,
) -> WorkerExit {
    let (input, grace) = (child.stdin.take(), keeper::stop_grace(&launch));
    let output = async {
        let (mut pipe, mut exit) = (child.stdout.take()?, Vec::new());
        keeper.set(Pid::from_raw(pipe.read_i32().await.ok()?)).ok();
        // A keeper that has detached is no child, so the end of its output is all that tells.
        let (read, _) = tokio::join!(pipe.read_to_end(&mut exit), child.wait());
        read.ok().and_then(|_| WorkerExit::decode_length_delimited(&*exit).ok())
    };
    let instructing = async {
        instruct(input, launch, wishes.clone(), ends).await.ok();
        std::future::pending().await
    };
    let fault = tokio::select! {
        exit = output => match exit {
            Some(exit) => return exit,
            None => "its keeper process was killed",
        },
        () = overdue(wishes.clone(), grace) => "",
        never = instructing => never,
    };
    if let Some(&keeper) = keeper.get() {
        if fault.is_empty() {
            for pid in process_tree::descendants(keeper) {
                kill(pid, Signal::SIGKILL).ok();
            }
        }
        process_tree::kill_session(keeper).await;
    }
    WorkerExit { fault: fault.into(), stopped: fault.is_empty(), ..WorkerExit::default() }
}

/// Returns when a keeper that has not stalled would have ended the worker.
async fn overdue(mut wishes: watch::Receiver<Wish>, grace: Duration) {
    wishes.wait_for(|&wish| wish != Wish::Run).await.ok();
    timeout(grace, wishes.wait_for(|&wish| wish == Wish::Kill)).await.ok();
    sleep(KEEPER_TIMEOUT).await;
}

/// Returns, and so closes the keeper's input, when the worker is to be killed.
async fn instruct(
    input: Option<ChildStdin>,
    launch: Launch,
    mut wishes: watch::Receiver<Wish>,
    mut ends: watch::Receiver<Option<Instant>>,
) -> io::Result<()> {
    let mut input = input.ok_or(io::ErrorKind::BrokenPipe)?;
    let launch = launch.encode_to_vec();
    input.write_u64(launch.len() as u64).await?;
    input.write_all(&launch).await?;
    loop {
        tokio::select! {
            changed = wishes.changed() => {
                if changed.is_err() || *wishes.borrow_and_update() != Wish::Stop {
                    return Ok(());
                }
                input.write_u64(keeper::STOP).await?;
            }
            Ok(()) = ends.changed() => {
                let end = *ends.borrow_and_update();
                input.write_u64(keeper::stop_at(end)).await?;
            }
        }
    }
}
