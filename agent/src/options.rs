//! What an agent is told about its node.

use std::net::ToSocketAddrs;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, thread};

use ebbtide_proto::StateDir;
use nix::unistd::gethostname;
use tokio::sync::watch;

use crate::DeviceSource;

pub struct Options {
    /// Must be absolute, since workers are given it and run in other folders.
    pub dir: StateDir,
    pub node: String,
    /// The name under which other nodes reach this one.
    pub host: String,
    pub cpus: u32,
    pub memory_mib: u64,
    pub devices: DeviceSource,
    pub allocation: Option<Allocation>,
    /// A program that calls [`keep`](crate::keep) when given the argument `keeper`.
    pub keeper: PathBuf,
}

/// The batch job that holds the node.
pub struct Allocation {
    pub id: String,
    /// The manager has submitted it, and it ends with this agent.
    pub is_lease: bool,
    /// A time limit can be changed while the job runs.
    pub ends_at: watch::Receiver<Option<SystemTime>>,
    /// The agent sets this while it has neither a manager nor a running worker.
    pub abandoned: watch::Sender<bool>,
}

impl Options {
    /// This whole machine under its host name, with the running program as the keeper.
    pub fn new(dir: StateDir, devices: DeviceSource) -> Self {
        let name = gethostname().ok().and_then(|name| name.into_string().ok());
        // A laptop or a container may not know its own name.
        let host = name.clone().filter(|name| (name.as_str(), 0).to_socket_addrs().is_ok());
        let host = host.unwrap_or_else(|| "localhost".into());
        Self {
            dir,
            node: name.unwrap_or_else(|| host.clone()),
            host,
            cpus: thread::available_parallelism().map_or(1, NonZero::get) as u32,
            memory_mib: installed_memory_mib().unwrap_or(0),
            devices,
            allocation: None,
            // Unlike the program's path, this stays the same release through an upgrade.
            keeper: "/proc/self/exe".into(),
        }
    }
}

fn installed_memory_mib() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}
