//! A worker's first process, the root, and all that descend from it.

use std::collections::HashSet;
use std::io::PipeWriter;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use ebbtide_proto::v1::{self, WorkerExit};
use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;
use tokio::time::sleep;

use super::LaunchError;
use crate::processes::{SWEEP_INTERVAL, children, descendants};

pub struct ProcessTree {
    root: Pid,
    exit: Option<WorkerExit>,
    signalled: HashSet<Pid>,
}

impl ProcessTree {
    pub(super) fn spawn(command: &v1::Command, output: PipeWriter) -> Result<Self, LaunchError> {
        let (program, arguments) = command.argv.split_first().ok_or(LaunchError::NoCommand)?;
        let mut root = Command::new(program);
        root.args(arguments)
            .current_dir(&command.directory)
            .env_clear()
            .envs(&command.environment)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            // So that a script's `kill 0` spares the shim.
            .process_group(0);
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
        unsafe {
            root.pre_exec(|| {
                // A shell cannot trap what it inherits as ignored, as it would under `nohup`.
                for each in Signal::iterator() {
                    signal(each, SigHandler::SigDfl).ok();
                }
                Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
            });
        }
        let root = root.spawn();
        let root =
            root.map_err(|cause| LaunchError::Program { program: program.clone(), cause })?;
        let root = Pid::from_raw(root.id().cast_signed());
        Ok(Self { root, exit: None, signalled: HashSet::new() })
    }

    pub fn root_has_ended(&mut self) -> bool {
        self.reap();
        self.exit.is_some()
    }

    /// Sends the stop signal to those who should get it now, and returns whether to wait for them.
    ///
    /// Only the root gets it at first, since a trainer needs its data loaders in order to reach a
    /// checkpoint. A root that dies of it was a wrapper, such as a shell, so its orphans get it next.
    pub fn pass_on(&mut self, signal: Signal) -> bool {
        let any_left = self.reap();
        let receivers = match &self.exit {
            None => vec![self.root],
            Some(exit) if any_left && exit.signal == Some(signal as i32) => children(Pid::this()),
            Some(_) => return false,
        };
        for pid in receivers {
            if self.signalled.insert(pid) {
                kill(pid, signal).ok();
            }
        }
        true
    }

    /// Kills all that are left, waits until they are gone, and tells how the root ended.
    pub async fn end(mut self) -> WorkerExit {
        while self.reap() {
            for pid in descendants(Pid::this()) {
                kill(pid, Signal::SIGKILL).ok();
            }
            sleep(SWEEP_INTERVAL).await;
        }
        self.exit.unwrap_or_default()
    }

    /// Reaps the children that have ended, and returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait_for_any() {
                Ok(Some((pid, exit))) if pid == self.root => self.exit = Some(exit),
                Ok(Some(_)) | Err(Errno::EINTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }
}

// nix's `waitpid` loses a child that a real-time signal ended.
fn wait_for_any() -> nix::Result<Option<(Pid, WorkerExit)>> {
    let mut status = 0;
    #[allow(unsafe_code)]
    // SAFETY: the pointer is to a live integer.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) })?;
    let exit = WorkerExit {
        code: libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)),
        signal: libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)),
        ..WorkerExit::default()
    };
    Ok((pid != 0).then(|| (Pid::from_raw(pid), exit)))
}
