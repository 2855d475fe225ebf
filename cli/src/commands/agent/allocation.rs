//! Keeping up with the Slurm job that holds an agent's node.

use std::time::{Duration, SystemTime};

use ebbtide_slurm::{Allocation, SlurmError, SlurmJobId};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};

/// Every agent asks, so a job of 200 nodes asks about once in three seconds.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(600);
/// While the agent is abandoned it waits this long before asking, and twice as long each time after.
const FIRST_INTERVAL: Duration = Duration::from_secs(5);

struct Follower {
    id: SlurmJobId,
    node: String,
    ends_at: watch::Sender<Option<SystemTime>>,
    stop: CancellationToken,
}

/// Keeps the job's end up to date, and cancels `stop` if the job no longer holds `node`. The
/// manager does the like for all leases in one query, so theirs do not ask.
pub fn follow(
    job: &Allocation,
    node: String,
    is_lease: bool,
    stop: CancellationToken,
) -> ebbtide_agent::Allocation {
    let (ends_at, latest_end) = watch::channel(job.ends_at);
    let (abandoned, is_abandoned) = watch::channel(false);
    if !is_lease {
        let follower = Follower { id: job.id, node, ends_at, stop };
        tokio::spawn(follower.run(is_abandoned).in_current_span());
    }
    ebbtide_agent::Allocation { id: job.id.to_string(), is_lease, ends_at: latest_end, abandoned }
}

impl Follower {
    async fn run(self, mut abandoned: watch::Receiver<bool>) {
        let mut interval = FIRST_INTERVAL;
        while abandoned.has_changed().is_ok() {
            if *abandoned.borrow() {
                let contact = timeout(interval, abandoned.wait_for(|abandoned| !abandoned));
                if contact.await.is_ok() {
                    continue;
                }
                interval = ROUTINE_INTERVAL.min(interval * 2);
            } else {
                interval = FIRST_INTERVAL;
                tokio::select! {
                    _ = abandoned.wait_for(|&abandoned| abandoned) => continue,
                    () = sleep(ROUTINE_INTERVAL) => {}
                }
            }
            let abandoned = *abandoned.borrow();
            if let Err(error) = self.check(abandoned).await {
                warn!("{error}");
            }
        }
    }

    async fn check(&self, abandoned: bool) -> Result<(), SlurmError> {
        let job = Allocation::query(self.id).await?;
        self.ends_at.send_replace(job.ends_at);
        if job.grant_on(&self.node).is_none() {
            warn!("job {} no longer holds this node", self.id);
            self.stop.cancel();
        } else if abandoned && job.has_lost_its_script() {
            warn!("the manager's host is gone: ending job {}", self.id);
            job.cancel().await?;
        }
        Ok(())
    }
}
