//! One Ebbtide instance in a temporary folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::processes;

pub const EBBTIDE: &str = env!("CARGO_BIN_EXE_ebbtide");
/// Only a test that is about to fail waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);
const CONFIG: &str = "[network]\ninterface = 'lo'\n[agent]\ncpu_slots = 4\n";

pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

pub struct Instance {
    folder: TempDir,
    supervisor: Option<Child>,
    /// For each command.
    pub variables: Vec<(&'static str, OsString)>,
}

impl Instance {
    /// With a configuration, and nothing running.
    pub fn new() -> Self {
        let instance =
            Self { folder: TempDir::new().unwrap(), supervisor: None, variables: Vec::new() };
        instance.write("ebbtide.toml", CONFIG);
        instance
    }

    /// With one node of four CPU slots.
    pub fn running() -> Self {
        let mut instance = Self::new();
        instance.up();
        instance
    }

    pub fn up(&mut self) {
        self.supervisor = Some(self.background("up --config ebbtide.toml", "up.log"));
        eventually("the agent has joined", || {
            let nodes = serde_json::from_slice::<Value>(&self.run("nodes --json").stdout).ok()?;
            (nodes[0]["state"] == "up").then_some(())
        });
    }

    pub fn down(&mut self) {
        self.ok("down");
        let mut supervisor = self.supervisor.take().unwrap();
        assert!(eventually("`up` has exited", || supervisor.try_wait().unwrap()).success());
    }

    /// Kills the manager, which `up` then replaces.
    pub fn kill_manager(&self) {
        let manager = eventually("a manager runs", || self.running_as("manager").pop());
        kill(manager, Signal::SIGKILL).unwrap();
    }

    /// The processes of this instance that have `word` among their arguments.
    pub fn running_as(&self, word: &str) -> Vec<Pid> {
        let all = processes::under(self.folder.path()).into_iter();
        all.filter(|process| process.argv.iter().any(|it| it == word)).map(|it| it.id).collect()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Empty if there is no such file yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// `ebbtide` with the arguments that a shell makes of `line`, away from Slurm and from GPUs.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("exec \"$0\" {line}"), EBBTIDE])
            .current_dir(self.folder())
            .env_clear()
            .env(
                "PATH",
                format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap()),
            )
            .env("TMPDIR", self.folder())
            .env("EBBTIDE_DIR", self.path("state"))
            .envs([("TZ", "Europe/Berlin"), ("CUDA_VISIBLE_DEVICES", "")])
            .envs(self.variables.clone())
            .stdin(Stdio::null());
        command
    }

    /// Starts a command whose stdout and stderr go to the file `log`.
    pub fn background(&self, line: &str, log: &str) -> Child {
        let log = File::options().create(true).append(true).open(self.path(log)).unwrap();
        self.command(line).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
    }

    pub fn run(&self, line: &str) -> Output {
        let mut command = self.command(line);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (done, output) = std::sync::mpsc::channel();
        thread::spawn(move || done.send(child.wait_with_output().unwrap()));
        output.recv_timeout(TIMEOUT).unwrap_or_else(|_| panic!("`{line}` hangs"))
    }

    /// The stdout of a command that must succeed.
    pub fn ok(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "`{line}`: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    /// Checks that a command exits with `code`, and that its stderr says each of `phrases`.
    pub fn fails(&self, line: &str, code: i32, phrases: &[&str]) -> Output {
        let output = self.run(line);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "`{line}`: {stderr}");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "`{line}` does not say {phrase:?}: {stderr}");
        }
        output
    }

    /// Submits a shell script, and returns the job's id.
    pub fn submit(&self, options: &str, script: &str) -> u64 {
        self.json(&format!("submit {options} -- sh -c '{script}'"))["id"].as_u64().unwrap()
    }

    pub fn job_once(&self, id: u64, field: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        eventually(&format!("job {id} has {field} {value}"), || {
            let job =
                serde_json::from_slice::<Value>(&self.run(&format!("explain {id} --json")).stdout);
            job.ok().filter(|job| job[field] == value)
        })
    }

    pub fn logs_once(&self, id: u64, phrase: &str) -> String {
        eventually(&format!("job {id} has written {phrase:?}"), || {
            Some(self.ok(&format!("logs {id}"))).filter(|logs| logs.contains(phrase))
        })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.read("up.log"));
        }
        if let Some(mut supervisor) = self.supervisor.take() {
            supervisor.kill().ok();
            supervisor.wait().ok();
        }
        while let Some(process) = processes::under(self.folder()).pop() {
            if kill(process.id, Signal::SIGKILL).is_err() {
                thread::yield_now();
            }
        }
    }
}
