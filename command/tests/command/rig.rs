//! A user's folder, and as much of a manager and an agent as it takes to run a prepared command.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::RwLock;

use ebbtide_command::{Prepared, Start, prepare};
use ebbtide_proto::v1::{self, JobSpec, Launch};
use tempfile::TempDir;

/// A test that forks while another writes `srun` inherits the open file, which then cannot be run.
static WRITING: RwLock<()> = RwLock::new(());

pub struct Rig {
    folder: TempDir,
    state: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), state: TempDir::new().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// A `~` in `line` is a space inside a word. Without `gpus` the size is left open.
    pub fn spec(&self, gpus: Option<u32>, line: &str) -> JobSpec {
        let command = v1::Command {
            argv: line.split(' ').map(|word| word.replace('~', " ")).collect(),
            directory: self.folder.path().to_str().unwrap().into(),
            environment: [("PATH".into(), "/usr/bin:/bin".into())].into(),
            umask: None,
        };
        let sizes = gpus.map(|gpus| v1::Sizes { min: gpus, max: gpus });
        JobSpec { command: Some(command), sizes, ..JobSpec::default() }
    }

    pub fn prepare(&self, gpus: Option<u32>, line: &str) -> Prepared {
        prepare(self.spec(gpus, line)).unwrap()
    }

    pub fn refusal(&self, gpus: Option<u32>, line: &str) -> String {
        prepare(self.spec(gpus, line)).err().unwrap_or_else(|| panic!("{line}")).to_string()
    }

    pub fn save(&self, prepared: &Prepared) -> PathBuf {
        let _alone = WRITING.write();
        prepared.bundle.save(self.state.path()).unwrap();
        self.state.path().join(prepared.setup.bundle.as_ref().unwrap())
    }

    /// Runs the worker of `node`, where each node has as many of the job's GPUs as `gpus` says.
    pub fn run(&self, prepared: &Prepared, gpus: &[u32], node: usize) -> Output {
        let start = Start {
            member: None,
            job: 7,
            name: &prepared.spec.name,
            is_rigid: true,
            restart_count: 0,
            size: gpus.iter().sum(),
            rank: gpus[..node].iter().sum(),
            local_rank: 0,
            ranks: gpus[node],
            node: node as u32,
            nodes: gpus.len() as u32,
            node_name: "here",
            master: "first",
            cpus_per_rank: 1.0,
        };
        let own_devices: Vec<_> = (0..start.ranks).map(|index| format!("g{index}")).collect();
        let variables = [
            ("RANK", start.rank.to_string()),
            ("WORLD_SIZE", start.size.to_string()),
            ("CUDA_VISIBLE_DEVICES", own_devices.join(",")),
        ];
        let mut launch = Launch {
            command: prepared.spec.command.clone(),
            variables: variables.map(|(name, value)| (name.into(), value)).into(),
            own_devices,
            ..Launch::default()
        };
        prepared.setup.apply(&mut launch, &start);
        let command = launch.command.unwrap();
        let bundle = self.save(prepared);
        let forking = WRITING.read();
        let child = Command::new("env")
            .arg("--default-signal")
            .args(&command.argv)
            .current_dir(command.directory)
            .env_clear()
            .envs(command.environment)
            .envs(launch.variables)
            .env("EBBTIDE_BUNDLE", bundle)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        drop(forking);
        child.unwrap().wait_with_output().unwrap()
    }

    /// The sorted lines of a run that must succeed.
    pub fn lines(&self, prepared: &Prepared, gpus: &[u32], node: usize) -> Vec<String> {
        let output = self.run(prepared, gpus, node);
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8_lossy(&output.stdout);
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }
}
