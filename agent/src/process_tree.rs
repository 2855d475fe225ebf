//! Who descends from whom, as `/proc` tells.

use std::time::Duration;
use std::{fs, iter};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

/// How long killed processes get to die before the tree is searched again.
pub const SWEEP_INTERVAL: Duration = Duration::from_millis(10);
/// Ends a walk that reused process ids have turned into a circle.
const DEEPEST_TREE: usize = 256;

struct Process {
    pid: Pid,
    zombie: bool,
    parent: Pid,
    session: Pid,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before these fields may hold any byte, brackets too.
        let fields = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(fields).ok()?.split_whitespace().take(4).collect();
        let [state, parent, _group, session] = fields[..] else { return None };
        Some(Self {
            pid,
            zombie: state == "Z",
            parent: Pid::from_raw(parent.parse().ok()?),
            session: Pid::from_raw(session.parse().ok()?),
        })
    }

    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            Self::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        })
    }
}

pub fn children(parent: Pid) -> Vec<Pid> {
    Process::all().filter(|process| process.parent == parent).map(|process| process.pid).collect()
}

pub fn descendants(root: Pid) -> Vec<Pid> {
    let mut others: Vec<_> = Process::all().collect();
    let mut family = vec![root];
    let mut searched = 0;
    while let Some(&parent) = family.get(searched) {
        family.extend(others.extract_if(.., |other| other.parent == parent).map(|child| child.pid));
        searched += 1;
    }
    family.split_off(1)
}

pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    iter::successors(Some(pid), |&pid| Some(Process::read(pid)?.parent)).skip(1).take(DEEPEST_TREE)
}

/// Kills what a dead session leader left in its session, and returns when that is gone.
pub async fn kill_session(leader: Pid) {
    loop {
        let members = Process::all().filter(|process| process.session == leader && !process.zombie);
        let doomed: Vec<_> = members
            .flat_map(|member| descendants(member.pid).into_iter().chain([member.pid]))
            .collect();
        if doomed.into_iter().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).count() == 0 {
            return;
        }
        sleep(SWEEP_INTERVAL).await;
    }
}
