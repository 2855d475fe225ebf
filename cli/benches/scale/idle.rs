//! One real agent with nothing to do: what it costs, and how soon it starts a job.

use std::fs;
use std::time::{Duration, SystemTime};

use ebbtide_proto::{StateDir, v1};
use tokio::time::sleep;

use crate::percentile;
use crate::program::{Program, control, submission};

const JOBS: u32 = 21;
const REST: Duration = Duration::from_secs(20);

pub async fn measure() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let dir = StateDir::new(folder.path());
    let _manager = Program::start(&dir, "manager")?;
    let mut client = control(&dir).await;
    let agent = Program::start(&dir, "agent")?;

    let mut delays = Vec::new();
    for job in 0..=JOBS {
        let (mark, asked) = (folder.path().join(format!("started-{job}")), SystemTime::now());
        let touch = submission(&["touch", &mark.to_string_lossy()], v1::JobSpec::default());
        let id = client.submit(touch).await?.into_inner().job.map_or(0, |job| job.id);
        let mut changes = client.watch_job(v1::WatchJobRequest { id }).await?.into_inner();
        while changes.message().await?.is_some() {}
        // The first one waits for the agent.
        if job > 0 {
            delays.push(fs::metadata(mark)?.modified()?.duration_since(asked).unwrap_or_default());
        }
    }
    let before = agent.cpu_seconds()?;
    sleep(REST).await;
    let load = (agent.cpu_seconds()? - before) / REST.as_secs_f64();
    println!("An idle cluster");
    println!("  submission to start  {:.0} ms, the median of {JOBS}", percentile(&delays, 50));
    println!("  the agent            {:.1} MiB, {:.2}% of a core", agent.peak_mib()?, load * 100.0);
    Ok(())
}
