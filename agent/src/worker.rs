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
use crate::{processes, shim};

/// How long after its time a shim is taken to have stalled.
const SHIM_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("this node has no device {0}")]
    UnknownDevice(String),
    #[error("cannot start a process: {0}")]
    Spawn(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum DesiredState {
    Run,
    Stop,
    Kill,
}

/// Dropping it kills the worker.
pub struct Worker {
    /// Its process id, once it has reported that.
    shim: Arc<OnceLock<Pid>>,
    desired: watch::Sender<DesiredState>,
    /// The shim stops it then, should the agent have stalled.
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
    /// Also returns the future that drives the shim, and ends when no process of the worker lives.
    pub fn start(
        shim_program: &Path,
        detach: bool,
        launch: Launch,
    ) -> Result<(Self, impl Future<Output = WorkerExit> + use<>), StartError> {
        let child = Command::new(shim_program)
            .arg0("ebbtide")
            .arg("shim")
            .envs(detach.then_some((shim::DETACH, "1")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (desired, receiver) = watch::channel(DesiredState::Run);
        let (runs_until, ends) = watch::channel(None);
        let worker = Self {
            runs_until,
            shim: Arc::default(),
            desired,
            devices: launch.own_devices.clone(),
            share: launch.gpu_share,
            stop_grace: shim::stop_grace(&launch),
            fault: None,
            restricted_from: None,
            gpu_memory_mib: None,
        };
        let exit = supervise(child, worker.shim.clone(), launch, receiver, ends);
        Ok((worker, exit))
    }

    pub fn let_run_until(&mut self, end: Option<Instant>) {
        self.runs_until.send_if_modified(|old| std::mem::replace(old, end) != end);
    }

    /// Returns whether it had not been told to stop before.
    pub fn stop(&mut self) -> bool {
        self.escalate(DesiredState::Stop)
    }

    pub fn kill(&mut self) {
        self.escalate(DesiredState::Kill);
    }

    fn escalate(&mut self, desired: DesiredState) -> bool {
        let stronger = desired > *self.desired.borrow();
        if stronger {
            self.desired.send_replace(desired);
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
    pub fn enforce_gpu_memory(&mut self, survey: &Survey) {
        let Some(&shim) = self.shim.get() else { return };
        let mut total = None;
        for device in &self.devices {
            let Some(held) = survey.memory_held_under(shim, device) else { continue };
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

    /// Adds what only the agent knows to the shim's account of the end.
    pub fn explain(self, exit: WorkerExit) -> WorkerExit {
        match self.fault {
            Some(fault) => WorkerExit { fault, stopped: false, ..exit },
            None => exit,
        }
    }
}

async fn supervise(
    mut child: Child,
    shim: Arc<OnceLock<Pid>>,
    launch: Launch,
    desired: watch::Receiver<DesiredState>,
    ends: watch::Receiver<Option<Instant>>,
) -> WorkerExit {
    let (input, grace) = (child.stdin.take(), shim::stop_grace(&launch));
    let output = async {
        let (mut pipe, mut exit) = (child.stdout.take()?, Vec::new());
        shim.set(Pid::from_raw(pipe.read_i32().await.ok()?)).ok();
        // A shim that has detached is no child, so the end of its output is all that tells.
        let (read, _) = tokio::join!(pipe.read_to_end(&mut exit), child.wait());
        read.ok().and_then(|_| WorkerExit::decode_length_delimited(&*exit).ok())
    };
    let sending = async {
        send_input(input, launch, desired.clone(), ends).await.ok();
        std::future::pending().await
    };
    let fault = tokio::select! {
        exit = output => match exit {
            Some(exit) => return exit,
            None => "its shim process was killed",
        },
        () = overdue(desired.clone(), grace) => "",
        never = sending => never,
    };
    if let Some(&shim) = shim.get() {
        if fault.is_empty() {
            for pid in processes::descendants(shim) {
                kill(pid, Signal::SIGKILL).ok();
            }
        }
        processes::kill_session(shim).await;
    }
    WorkerExit { fault: fault.into(), stopped: fault.is_empty(), ..WorkerExit::default() }
}

/// Returns when a shim that has not stalled would have ended the worker.
async fn overdue(mut desired: watch::Receiver<DesiredState>, grace: Duration) {
    desired.wait_for(|&state| state != DesiredState::Run).await.ok();
    timeout(grace, desired.wait_for(|&state| state == DesiredState::Kill)).await.ok();
    sleep(SHIM_TIMEOUT).await;
}

/// Returns, and so closes the shim's input, when the worker is to be killed.
async fn send_input(
    input: Option<ChildStdin>,
    launch: Launch,
    mut desired: watch::Receiver<DesiredState>,
    mut ends: watch::Receiver<Option<Instant>>,
) -> io::Result<()> {
    let mut input = input.ok_or(io::ErrorKind::BrokenPipe)?;
    let launch = launch.encode_to_vec();
    input.write_u64(launch.len() as u64).await?;
    input.write_all(&launch).await?;
    loop {
        tokio::select! {
            changed = desired.changed() => {
                if changed.is_err() || *desired.borrow_and_update() != DesiredState::Stop {
                    return Ok(());
                }
                input.write_u64(shim::STOP).await?;
            }
            Ok(()) = ends.changed() => {
                let end = *ends.borrow_and_update();
                input.write_u64(shim::stop_at(end)).await?;
            }
        }
    }
}
