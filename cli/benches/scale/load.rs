//! A busy cluster: five jobs for each node, a price signal, and a new job each second.

use std::f64::consts::TAU;
use std::time::{Duration, Instant, SystemTime};

use ebbtide_proto::v1::control_client::ControlClient;
use ebbtide_proto::{Connection, StateDir, v1};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::program::{Program, control, submission};
use crate::{light_agent, percentile};

const JOBS_A_NODE: u32 = 5;
const SUBMITTERS: u32 = 10;
const STEADY: Duration = Duration::from_secs(30);
const HOUR: Duration = Duration::from_secs(3600);

pub async fn measure(nodes: u32) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let dir = StateDir::new(folder.path());
    let manager = Program::start(&dir, "manager")?;
    let mut client = control(&dir).await;
    let mut agents = JoinSet::new();
    for index in 0..nodes {
        agents.spawn(light_agent::run(dir.clone(), index));
        sleep(Duration::from_millis(2)).await;
    }
    while status(&mut client).await?.nodes < nodes {
        sleep(Duration::from_millis(100)).await;
    }
    client
        .add_signal(v1::AddSignalRequest { content: prices().into(), ..Default::default() })
        .await?;

    let (began, jobs) = (Instant::now(), nodes * JOBS_A_NODE);
    let submitters =
        (0..SUBMITTERS).map(|seed| submit(client.clone(), seed, jobs / SUBMITTERS, Duration::ZERO));
    JoinSet::from_iter(submitters).join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
    let (filling, filling_cpu) = (began.elapsed(), manager.cpu_seconds()?);

    let (earlier_searches, began) = (manager.search_times()?.len(), Instant::now());
    let earlier_resizes = manager.resizes()?;
    let mut trickle = JoinSet::new();
    trickle.spawn(submit(client.clone(), SUBMITTERS, u32::MAX, Duration::from_secs(1)));
    let mut answers = Vec::new();
    while began.elapsed() < STEADY {
        let asked = Instant::now();
        status(&mut client).await?;
        answers.push(asked.elapsed());
        sleep(Duration::from_millis(100)).await;
    }
    let steady_cpu = manager.cpu_seconds()? - filling_cpu;
    if let Some(ended) = agents.try_join_next().or(trickle.try_join_next()) {
        anyhow::bail!("an agent or a submitter has ended: {ended:?}");
    }

    let (searches, last) =
        (manager.search_times()?.split_off(earlier_searches), status(&mut client).await?);
    println!("{nodes} nodes of {} GPUs, {jobs} jobs ({} running)", light_agent::GPUS, last.running);
    println!("  filling the queue    {:.1} s, {filling_cpu:.1} CPU s", filling.as_secs_f64());
    let (seconds, resizes) = (STEADY.as_secs(), manager.resizes()? - earlier_resizes);
    println!("  the next {seconds} s        {steady_cpu:.1} CPU s, {resizes} starts and stops");
    let (median, longest) = (percentile(&searches, 50), percentile(&searches, 100));
    println!(
        "  a new plan           {median:.0} ms, at most {longest:.0} ms, of {}",
        searches.len()
    );
    let (median, slow) = (percentile(&answers, 50), percentile(&answers, 99));
    println!("  status               {median:.1} ms, {slow:.1} ms at the 99th percentile");
    println!("  the manager's peak   {:.0} MiB", manager.peak_mib()?);
    last.warnings.iter().for_each(|warning| println!("  warning: {warning}"));
    Ok(())
}

async fn status(client: &mut ControlClient<Connection>) -> anyhow::Result<v1::Status> {
    Ok(client.get_status(v1::GetStatusRequest {}).await?.into_inner())
}

/// Two days that swing between 40 and 160.
fn prices() -> String {
    let now = jiff::Timestamp::now();
    let row = |hour: i32| {
        let start = now + jiff::SignedDuration::from_hours(hour.into());
        format!("{start:.0},{:.2}\n", 100.0 - 60.0 * (f64::from(hour) / 24.0 * TAU).cos())
    };
    (-1..48).map(row).fold("time,price (EUR/MWh)\n".into(), |text, row| text + &row)
}

/// Jobs of 1 to 20 hours. A third are rigid, and half have a deadline.
async fn submit(
    mut client: ControlClient<Connection>,
    seed: u32,
    count: u32,
    gap: Duration,
) -> anyhow::Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(seed.into());
    for _ in 0..count {
        let (length, min) =
            (HOUR.mul_f64(random.random_range(1.0..20.0)), random.random_range(1..=2));
        let is_rigid = random.random_ratio(1, 3);
        let deadline = SystemTime::now() + length.mul_f64(random.random_range(2.0..4.0));
        let spec = v1::JobSpec {
            sizes: Some(v1::Sizes { min, max: if is_rigid { min } else { 8 } }),
            resize: if is_rigid { v1::ResizeMode::Never } else { v1::ResizeMode::Restart }.into(),
            duration: Some(length.try_into()?),
            deadline: random.random_bool(0.5).then(|| deadline.into()),
            run_if_late: true,
            ..Default::default()
        };
        client.submit(submission(&["train"], spec)).await?;
        sleep(gap).await;
    }
    Ok(())
}
