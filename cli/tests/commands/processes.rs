//! Finding the processes that a test has caused, and no others.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::Pid;

pub struct Process {
    pub id: Pid,
    pub argv: Vec<String>,
}

/// Every living process whose environment names `folder`, as that of each one under test does.
pub fn under(folder: &Path) -> Vec<Process> {
    let folder = folder.as_os_str().as_bytes();
    let examine = |entry: fs::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let environment = fs::read(entry.path().join("environ")).ok()?;
        environment.windows(folder.len()).find(|&window| window == folder)?;
        let argv = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        Some(Process { id, argv: argv.split_terminator('\0').map(String::from).collect() })
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(examine).collect()
}
