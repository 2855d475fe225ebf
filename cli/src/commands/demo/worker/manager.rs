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
use crate::client;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const REGROUP_TIMEOUT: prost_types::Duration = prost_types::Duration { seconds: 10, nanos: 0 };

type Client = TrainingClient<Connection>;

pub struct Manager {
    worker: u64,
    client: watch::Sender<Option<Client>>,
    generation: watch::Sender<Generation>,
    unsent: watch::Sender<ReportRequest>,
}

impl Manager {
    pub fn new(worker: u64) -> Self {
        Self {
            worker,
            client: Default::default(),
            generation: Default::default(),
            unsent: Default::default(),
        }
    }

    /// Joins the job, and does so again whenever the manager has been away. It ends if refused.
    pub async fn stay_joined(&self, dir: &StateDir, token: &Token) -> anyhow::Result<()> {
        let follow = async || {
            let mut client = TrainingClient::new(ebbtide_proto::connect(dir, token).await?);
            self.client.send_replace(Some(client.clone()));
            let request = JoinRequest { worker: self.worker, most_ranks: BATCH };
            let mut generations = client.join(request).await?.into_inner();
            while let Some(generation) = generations.message().await? {
                self.generation.send_replace(generation);
            }
            Err(tonic::Status::unavailable("the manager stopped").into())
        };
        tokio::select! {
            refusal = client::outlast_absence(Duration::MAX, follow) => refusal,
            () = self.forward_reports() => Ok(()),
        }
    }

    pub fn has_replaced(&self, generation: u64) -> bool {
        self.generation.borrow().number > generation
    }

    pub async fn generation_after(&self, number: u64) -> Generation {
        let mut generations = self.generation.subscribe();
        let newer = generations.wait_for(|generation| generation.number > number).await;
        newer.expect("the sender is part of self").clone()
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
                    Err(error) if client::is_absence(&error) => {}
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
            RegroupRequest { worker: self.worker, generation, patience: Some(REGROUP_TIMEOUT) };
        self.call(async |mut client| client.regroup(request).await).await.map(drop)
    }

    pub async fn report(&self, report: ReportRequest) -> anyhow::Result<()> {
        self.call(async |mut client| client.report(report.clone()).await).await.map(drop)
    }

    /// Returns at once, so that no step waits for a call. A newer report replaces an unsent one.
    pub fn report_later(&self, report: ReportRequest) {
        self.unsent.send_replace(report);
    }

    async fn forward_reports(&self) {
        let mut unsent = self.unsent.subscribe();
        while unsent.changed().await.is_ok() {
            let report = unsent.borrow_and_update().clone();
            // The next report repeats all that matters in one that is refused.
            self.report(report).await.ok();
        }
    }
}
