//! Finding the processes that a test has caused, and no others.

use std::path::Path;

use nix::unistd::Pid;

pub struct Process {
    pub id: Pid,
    pub argv: Vec<String>,
}

/// Every living process whose environment names `folder`, as that of each one under test does.
pub fn under(folder: &Path) -> Vec<Process> {
    let folder = folder.to_str().unwrap();
    let examine = |process: procfs::process::Process| {
        process.environ().ok()?.values().find(|value| value.to_string_lossy().contains(folder))?;
        Some(Process { id: Pid::from_raw(process.pid), argv: process.cmdline().ok()? })
    };
    procfs::process::all_processes().unwrap().flatten().filter_map(examine).collect()
}
