//! Parents, children and sessions of the machine's processes, from `/proc`.

use std::iter;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, all_processes};
use tokio::time::sleep;

/// How long killed processes get to die before the tree is searched again.
pub const SWEEP_INTERVAL: Duration = Duration::from_millis(10);
/// Ends a walk that reused process ids have turned into a cycle.
const MAX_DEPTH: usize = 256;

/// Skips the processes that end meanwhile.
fn all() -> impl Iterator<Item = Stat> {
    all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok())
}

pub fn children(parent: Pid) -> Vec<Pid> {
    all().filter(|it| it.ppid == parent.as_raw()).map(|it| Pid::from_raw(it.pid)).collect()
}

/// Breadth first, over one reading of `/proc`.
pub fn descendants(root: Pid) -> Vec<Pid> {
    let mut others: Vec<_> = all().map(|it| [it.pid, it.ppid].map(Pid::from_raw)).collect();
    let mut tree = vec![root];
    let mut searched = 0;
    while let Some(&next) = tree.get(searched) {
        tree.extend(others.extract_if(.., |[_, parent]| *parent == next).map(|[pid, _]| pid));
        searched += 1;
    }
    tree.split_off(1)
}

pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    let parent = |&pid: &i32| Some(Process::new(pid).ok()?.stat().ok()?.ppid);
    iter::successors(Some(pid.as_raw()), parent).skip(1).take(MAX_DEPTH).map(Pid::from_raw)
}

/// Kills what a dead session leader left in its session, and returns when that is gone.
pub async fn kill_session(leader: Pid) {
    loop {
        let members = all().filter(|it| it.session == leader.as_raw() && it.state != 'Z');
        let members = members.map(|member| Pid::from_raw(member.pid));
        let left: Vec<_> =
            members.flat_map(|pid| descendants(pid).into_iter().chain([pid])).collect();
        if left.into_iter().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).count() == 0 {
            return;
        }
        sleep(SWEEP_INTERVAL).await;
    }
}
