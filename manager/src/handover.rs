//! Stopping an instance between two managers.

use std::time::Duration;

use ebbtide_proto::StateDir;
use ebbtide_slurm::Phase;
use itertools::Itertools;

use crate::api::Gate;
use crate::model::job_name_prefix;
use crate::serve::ServeError;
use crate::state_folder::StateFolder;

const QUERY_INTERVAL: Duration = Duration::from_secs(5);

/// Cancels the successor and the leases, whose jobs get their stop signal and save. Returns once
/// all have ended, with `false` if a manager has taken over first.
pub async fn call_off_handover(dir: &StateDir) -> Result<bool, ServeError> {
    let folder = StateFolder::existing(dir);
    let prefix = job_name_prefix(&Gate::new(&folder.job_key()?).instance_id());
    while dir.handover().exists() {
        let mut queue = ebbtide_slurm::queue().await?;
        queue.retain(|job| job.name.starts_with(&prefix) && Phase::of(&job.state) != Phase::Ended);
        if queue.is_empty() {
            folder.end_handover()?;
            return Ok(true);
        }
        let live = queue.iter().filter(|job| Phase::of(&job.state) != Phase::Completing);
        for (name, ids) in live.map(|job| (&job.name, job.id)).into_group_map() {
            ebbtide_slurm::cancel(name, &ids).await?;
        }
        tokio::time::sleep(QUERY_INTERVAL).await;
    }
    Ok(false)
}
