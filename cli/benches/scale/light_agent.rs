//! An agent that reports eight GPUs and obeys its orders, but starts no process.

use std::time::Duration;

use ebbtide_proto::v1::agents_client::AgentsClient;
use ebbtide_proto::{AGENT_PROTOCOL, StateDir, Token, connect, v1};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::UnboundedReceiverStream;

pub const GPUS: u32 = 8;
const INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(dir: StateDir, index: u32) -> anyhow::Result<()> {
    let device = |number: u32| v1::Device {
        id: format!("GPU-{index:08}-{number}"),
        gpu_type: ["a100", "h100"][index as usize % 2].into(),
        kind: v1::DeviceKind::Simulated.into(),
        memory_total_mib: Some(81_920),
        readings: Some(v1::Readings { watts: Some(250.0), ..Default::default() }),
        ..Default::default()
    };
    let mut report = v1::NodeReport {
        protocol: AGENT_PROTOCOL,
        node: format!("n{index}"),
        incarnation: 1,
        cpus: 64,
        memory_mib: 512 << 10,
        devices: (0..GPUS).map(device).collect(),
        ..Default::default()
    };
    let (reports, stream) = mpsc::unbounded_channel();
    let mut client = AgentsClient::new(connect(&dir, &Token::File(dir.agent_token())).await?);
    let mut orders = client.attach(UnboundedReceiverStream::new(stream)).await?.into_inner();
    // Real agents are not in step either.
    let mut due = Instant::now() + INTERVAL.mul_f64(f64::from(index % 100) / 100.0);
    loop {
        report.sequence += 1;
        reports.send(report.clone())?;
        loop {
            let Ok(received) = timeout_at(due, orders.message()).await else {
                due += INTERVAL;
                break;
            };
            let Some(orders) = received? else { return Ok(()) };
            let workers = orders.workers.iter().map(obey).collect();
            if std::mem::replace(&mut report.workers, workers) != report.workers {
                break;
            }
        }
    }
}

fn obey(order: &v1::WorkerOrder) -> v1::WorkerReport {
    let exit = order.stop.then(|| v1::WorkerExit { stopped: true, ..Default::default() });
    v1::WorkerReport { id: order.id, exit, gpu_memory_mib: None }
}
