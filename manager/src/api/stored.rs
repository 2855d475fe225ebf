//! The calls that can be answered with no manager, from what the last one stored.

use ebbtide_proto::{StateDir, v1};
use ebbtide_scheduler::{Instant, JobId};
use tonic::Status;

use super::history::History;
use super::{Replies, stream, wire};
use crate::engine::{Pricing, off_the_loop};
use crate::state_folder::{Chunk, StateFolder, Tail};
use crate::store::{self, Backup, Cursor, Snapshot, StoreError};

const NO_MANAGER: &str = "no manager is running; it goes on after the next `ebbtide up`";

pub struct StoredState {
    snapshot: Snapshot,
    folder: StateFolder,
}

impl StoredState {
    /// `None` if the folder has never had a store, or is not this user's to read.
    pub async fn open(dir: &StateDir) -> Result<Option<Self>, StoreError> {
        let folder = StateFolder::existing(dir);
        // A published folder has a certificate too, but no token.
        let is_lost = dir.agent_token().exists() && folder.has_lost_its_store();
        if !folder.database().exists() && !is_lost {
            return Ok(None);
        }
        Ok(Some(Self { snapshot: Snapshot::open(&folder).await?, folder }))
    }

    pub fn stored_at(&self) -> Instant {
        self.snapshot.stored_at
    }

    /// Reads all of the store. Returns its newest backup.
    pub async fn check(&self) -> Result<Option<Backup>, StoreError> {
        let checked = self.snapshot.store.check().await;
        self.snapshot.confirm()?;
        checked.map_err(|error| error.in_folder(&self.folder))?;
        Ok(store::backups(&self.folder).into_iter().next())
    }

    pub async fn list_jobs(&self, request: v1::ListJobsRequest) -> Result<Vec<v1::Job>, Status> {
        self.confirmed(async { self.history().jobs(request, self.live_jobs().await?).await }).await
    }

    pub async fn explain_job(&self, id: u64) -> Result<v1::ExplainJobResponse, Status> {
        self.confirmed(async {
            let mut job = self.history().job(JobId(id)).await?;
            if job.ended_at.is_none() {
                job.reason = NO_MANAGER.into();
            }
            let past = self.history().segments_of(JobId(id), Instant::DAWN).await?;
            Ok(v1::ExplainJobResponse {
                job: Some(job),
                past: self.closed(past),
                planned: Vec::new(),
            })
        })
        .await
    }

    pub async fn get_usage(
        &self,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse, Status> {
        self.confirmed(async {
            let file = StateDir::new(self.folder.path()).config_in_force();
            // The first release kept none.
            let config =
                self.folder.kept_config().or_else(|| (!file.exists()).then(Default::default));
            let config = config.ok_or_else(|| {
                Status::failed_precondition(format!(
                    "cannot read the fees and the tariff from {}; start a manager to write it anew",
                    file.display()
                ))
            })?;
            let pricing = Pricing::stored(&self.snapshot.store, config).await?;
            let live = self.live_jobs().await?;
            let usage = self.history().usage(request, live, &pricing, self.stored_at()).await?;
            Ok(v1::GetUsageResponse { stretches: self.closed(usage.stretches), ..usage })
        })
        .await
    }

    pub async fn read_logs(
        &self,
        request: v1::ReadLogsRequest,
    ) -> Result<Replies<v1::LogChunk>, Status> {
        let v1::ReadLogsRequest { id, after, .. } = request;
        self.confirmed(self.history().stored(JobId(id))).await?;
        let mut tail =
            Tail::new(self.folder.path().join(StateFolder::log_folder(JobId(id))), after);
        Ok(stream(|sender| async move {
            let send = move |Chunk { worker, text, end }| {
                sender.blocking_send(Ok(v1::LogChunk { worker, text, end })).is_ok()
            };
            Ok(off_the_loop(move || tail.read(true, send)).await??)
        }))
    }

    pub fn events(self, from: Instant) -> Replies<v1::Event> {
        stream(|sender| async move {
            let mut cursor = Cursor::from(from);
            loop {
                let page = async { Ok(self.snapshot.store.events(&mut cursor).await?) };
                let events = self.confirmed(page).await?;
                if events.is_empty() || sender.is_closed() {
                    return Ok(());
                }
                for event in events {
                    sender.send(Ok(wire::event(event))).await.ok();
                }
            }
        })
    }

    fn history(&self) -> History<'_> {
        History { store: &self.snapshot.store, folder: &self.folder }
    }

    async fn live_jobs(&self) -> Result<Vec<v1::Job>, Status> {
        let live = self.snapshot.store.live_jobs().await?;
        Ok(live.into_iter().map(|it| self.history().describe(it)).collect())
    }

    /// Nothing is known of the time after the last commit.
    fn closed(&self, mut segments: Vec<v1::Stretch>) -> Vec<v1::Stretch> {
        for segment in &mut segments {
            segment.end = segment.end.or(wire::timestamp(self.stored_at()));
        }
        segments
    }

    async fn confirmed<T>(
        &self,
        read: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let answer = read.await;
        self.snapshot.confirm()?;
        answer
    }
}
