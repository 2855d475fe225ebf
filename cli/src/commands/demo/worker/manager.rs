//! A worker's side of the Training service.

use std::time::Duration;

use ebbtide_proto::v1::training_client::TrainingClient;
use ebbtide_proto::v1::{
    Generation, JoinRequest, RegroupRequest, ReportRequest, StoreGetRequest, StoreSetRequest,
};
use ebbtide_proto::{Connection, StateDir, Token};
use tokio::sync::watch;
use tokio::time::sleep;

use super::model::BATCH;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const REGROUP_PATIENCE: prost_types::Duration = prost_types::Duration { seconds: 10, nanos: 0 };

type Client = TrainingClient<Connection>;

#[derive(Clone)]
pub struct Manager {
    pub worker: u64,
    client: watch::Receiver<Option<Client>>,
}

impl Manager {
    /// Joins the job, and does so again whenever the manager has been away. The receiver holds the
    /// latest generation.
    pub fn join(dir: StateDir, token: Token, worker: u64) -> (Self, watch::Receiver<Generation>) {
        let (connected, client) = watch::channel(None);
        let (announced, generations) = watch::channel(Generation::default());
        let follow = async move || -> anyhow::Result<()> {
            let mut client = TrainingClient::new(ebbtide_proto::connect(&dir, &token).await?);
            connected.send_replace(Some(client.clone()));
            let mut stream =
                client.join(JoinRequest { worker, most_ranks: BATCH }).await?.into_inner();
            while let Some(generation) = stream.message().await? {
                announced.send_replace(generation);
            }
            Ok(())
        };
        tokio::spawn(async move {
            loop {
                follow().await.ok();
                sleep(RETRY_PAUSE).await;
            }
        });
        (Self { worker, client }, generations)
    }

    /// Repeats `request` on the latest connection until a manager answers.
    async fn call<T>(
        &self,
        request: impl AsyncFn(Client) -> tonic::Result<tonic::Response<T>>,
    ) -> anyhow::Result<T> {
        loop {
            let client = self.client.borrow().clone();
            if let Some(client) = client {
                match request(client).await.map_err(anyhow::Error::from) {
                    Err(error) if crate::client::is_absence(&error) => {}
                    answer => return Ok(answer?.into_inner()),
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    pub async fn set(&self, generation: u64, key: &str, value: Vec<u8>) -> anyhow::Result<()> {
        let request = StoreSetRequest { generation, key: key.into(), value };
        self.call(async |mut client| client.store_set(request.clone()).await).await.map(drop)
    }

    /// Waits until the key is set.
    pub async fn get(&self, generation: u64, key: &str) -> anyhow::Result<Vec<u8>> {
        let request = StoreGetRequest { generation, key: key.into(), wait: true };
        let answer = self.call(async |mut client| client.store_get(request.clone()).await).await?;
        Ok(answer.value.unwrap_or_default())
    }

    pub async fn regroup(&self, generation: u64) -> anyhow::Result<()> {
        let request =
            RegroupRequest { worker: self.worker, generation, patience: Some(REGROUP_PATIENCE) };
        self.call(async |mut client| client.regroup(request).await).await.map(drop)
    }

    pub async fn report(&self, report: ReportRequest) -> anyhow::Result<()> {
        self.call(async |mut client| client.report(report.clone()).await).await.map(drop)
    }

    /// Sends the latest of `reports` whenever there is a new one, so that no step waits for a call.
    pub async fn forward(&self, mut reports: watch::Receiver<ReportRequest>) {
        while reports.changed().await.is_ok() {
            let report = reports.borrow_and_update().clone();
            // A report on a generation that has been replaced is of no use to anyone.
            self.report(report).await.ok();
        }
    }
}
