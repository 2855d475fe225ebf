//! The program under test, as a process whose CPU time and memory can be read.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use ebbtide_proto::v1::control_client::ControlClient;
use ebbtide_proto::{Connection, StateDir, Token, connect, v1};
use procfs::process::Process;
use tokio::process::{Child, Command};

pub struct Program {
    child: Child,
    log: PathBuf,
}

impl Program {
    pub fn start(dir: &StateDir, subcommand: &str) -> anyhow::Result<Self> {
        let log = dir.path().join(format!("{subcommand}.log"));
        let child = Command::new(env!("CARGO_BIN_EXE_ebbtide"))
            .args([subcommand, "--json"])
            .current_dir(dir.path())
            .env("EBBTIDE_DIR", dir.path())
            .env("EBBTIDE_LOG", "info,ebbtide_manager::engine::event_loop=debug")
            .env_remove("SLURM_JOB_ID")
            .stdin(Stdio::null())
            .stderr(File::create(&log)?)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { child, log })
    }

    fn process(&self) -> anyhow::Result<Process> {
        Ok(Process::new(self.child.id().context("the program has ended")?.cast_signed())?)
    }

    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        let stat = self.process()?.stat()?;
        Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    pub fn peak_mib(&self) -> anyhow::Result<f64> {
        Ok(self.process()?.status()?.vmhwm.context("the peak is not shown")? as f64 / 1024.0)
    }

    pub fn resizes(&self) -> anyhow::Result<usize> {
        Ok(fs::read_to_string(&self.log)?.matches("job_resized").count())
    }

    /// From asking for each search until its plan was in force.
    pub fn search_times(&self) -> anyhow::Result<Vec<Duration>> {
        let millis = |line| {
            let entry: serde_json::Value = serde_json::from_str(line).ok()?;
            entry.get("fields").unwrap_or(&entry)["millis"].as_u64()
        };
        Ok(fs::read_to_string(&self.log)?
            .lines()
            .filter_map(millis)
            .map(Duration::from_millis)
            .collect())
    }
}

/// Waits for the manager.
pub async fn control(dir: &StateDir) -> ControlClient<Connection> {
    loop {
        if let Ok(connection) = connect(dir, &Token::File(dir.admin_token())).await {
            return ControlClient::new(connection);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn submission(argv: &[&str], spec: v1::JobSpec) -> v1::SubmitRequest {
    let argv = argv.iter().map(ToString::to_string).collect();
    let environment = [("PATH".into(), "/usr/bin:/bin".into())].into();
    let command = Some(v1::Command { argv, directory: "/".into(), environment, umask: None });
    v1::SubmitRequest { spec: Some(v1::JobSpec { command, ..spec }), ..Default::default() }
}
