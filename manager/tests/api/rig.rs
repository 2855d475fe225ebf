//! A manager in this process, with one agent that runs nothing.

#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::time::Duration;

use ebbtide_manager::{Config, ServeError, serve};
use ebbtide_proto::v1::agents_client::AgentsClient;
use ebbtide_proto::v1::control_client::ControlClient;
use ebbtide_proto::{AGENT_PROTOCOL, Connection, StateDir, Token, connect, v1};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub struct Manager {
    pub dir: StateDir,
    pub admin: ControlClient<Connection>,
    stop: CancellationToken,
    serving: JoinHandle<Result<(), ServeError>>,
}

/// The first answer that `look` gives. Only a test that hangs reaches the limit.
pub async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(found) = look().await {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("the condition never held");
}

pub fn node_report() -> v1::NodeReport {
    let device =
        |id: &str| v1::Device { id: id.into(), gpu_type: "v100".into(), ..Default::default() };
    v1::NodeReport {
        protocol: AGENT_PROTOCOL,
        node: "n1".into(),
        incarnation: 1,
        devices: vec![device("0"), device("1")],
        ..Default::default()
    }
}

pub fn spec() -> v1::JobSpec {
    let environment = [("SECRET".into(), "swordfish".into())].into();
    let command =
        v1::Command { argv: vec!["true".into()], directory: "/".into(), environment, umask: None };
    v1::JobSpec { command: Some(command), ..Default::default() }
}

pub fn write_config(folder: &Path, config: &str) -> PathBuf {
    let file = folder.join("ebbtide.toml");
    std::fs::write(&file, format!("[network]\ninterface = \"127.0.0.1\"\n{config}")).unwrap();
    file
}

impl Manager {
    pub async fn start(folder: &Path, config: &str) -> Self {
        let (dir, stop) = (StateDir::new(folder), CancellationToken::new());
        std::fs::create_dir_all(folder).unwrap();
        let config = Config::load(Some(&write_config(folder, config))).unwrap();
        let serving = tokio::spawn(serve(dir.clone(), config, stop.clone()));
        let token = Token::File(dir.admin_token());
        let admin = eventually(async || connect(&dir, &token).await.ok()).await;
        let agent = connect(&dir, &Token::File(dir.agent_token())).await.unwrap();
        tokio::spawn(play_agent(agent));
        Self { dir, admin: ControlClient::new(admin), stop, serving }
    }

    pub async fn stop(self) {
        self.stop.cancel();
        drop(self.admin);
        self.serving.await.unwrap().unwrap();
    }

    pub async fn submit(&mut self, spec: v1::JobSpec) -> Result<v1::Job, Status> {
        let request = v1::SubmitRequest { spec: Some(spec), ..Default::default() };
        Ok(self.admin.submit(request).await?.into_inner().job.unwrap())
    }

    pub async fn issue(&mut self, name: &str, role: v1::Role) -> String {
        let request = v1::IssueTokenRequest { name: name.into(), role: role.into() };
        self.admin.issue_token(request).await.unwrap().into_inner().secret
    }
}

/// Says that every worker runs until it is told to stop, and writes its token to its `TOKEN_FILE`.
async fn play_agent(connection: Connection) {
    let (reports, stream) = mpsc::unbounded_channel();
    let mut report = v1::NodeReport { sequence: 1, ..node_report() };
    reports.send(report.clone()).unwrap();
    let attached = AgentsClient::new(connection).attach(UnboundedReceiverStream::new(stream)).await;
    let mut orders = attached.unwrap().into_inner();
    loop {
        match tokio::time::timeout(Duration::from_secs(1), orders.message()).await {
            Ok(Ok(Some(orders))) if !orders.leave => {
                let workers: Vec<_> = orders.workers.iter().map(obey).collect();
                if std::mem::replace(&mut report.workers, workers) == report.workers {
                    continue;
                }
            }
            Ok(_) => return,
            Err(_) => {}
        }
        report.sequence += 1;
        reports.send(report.clone()).ok();
    }
}

fn obey(order: &v1::WorkerOrder) -> v1::WorkerReport {
    if let Some(launch) = &order.launch
        && let Some(path) = launch.command.as_ref().and_then(|c| c.environment.get("TOKEN_FILE"))
    {
        std::fs::write(path, &launch.variables["EBBTIDE_JOB_TOKEN"]).unwrap();
    }
    let exit = order.stop.then(|| v1::WorkerExit { stopped: true, ..Default::default() });
    v1::WorkerReport { id: order.id, exit, gpu_memory_mib: None }
}
