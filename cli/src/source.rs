//! Where results are read: from the manager, or without one from what it has stored.

use ebbtide_manager::{Replies, StoredState};
use ebbtide_proto::v1;
use ebbtide_scheduler::Instant;

use crate::client::{self, Control};
use crate::commands::Global;
use crate::{output, time};

pub enum Source {
    Manager(Box<Control>),
    Stored(StoredState),
}

impl From<Control> for Source {
    fn from(control: Control) -> Self {
        Self::Manager(control.into())
    }
}

impl Source {
    /// Says so if it is the stored state.
    pub async fn open(global: &Global) -> anyhow::Result<Self> {
        let absence = match global.control().await {
            Err(error) if client::is_absence(&error) => error,
            connected => return Ok(connected?.into()),
        };
        let Some(stored) = StoredState::open(&global.state_dir()?).await? else {
            return Err(absence);
        };
        let at = time::local(stored.stored_at());
        output::note(format_args!("No manager answers. This is the state stored on {at}."));
        Ok(Self::Stored(stored))
    }

    pub async fn jobs(&mut self, request: v1::ListJobsRequest) -> anyhow::Result<Vec<v1::Job>> {
        Ok(match self {
            Self::Manager(control) => control.list_jobs(request).await?.into_inner().jobs,
            Self::Stored(stored) => stored.list_jobs(request).await?,
        })
    }

    pub async fn explain(&mut self, id: u64) -> anyhow::Result<v1::ExplainJobResponse> {
        Ok(match self {
            Self::Manager(control) => {
                control.explain_job(v1::ExplainJobRequest { id }).await?.into_inner()
            }
            Self::Stored(stored) => stored.explain_job(id).await?,
        })
    }

    pub async fn usage(
        &mut self,
        request: v1::GetUsageRequest,
    ) -> anyhow::Result<v1::GetUsageResponse> {
        Ok(match self {
            Self::Manager(control) => control.get_usage(request).await?.into_inner(),
            Self::Stored(stored) => stored.get_usage(request).await?,
        })
    }

    pub async fn logs(
        &mut self,
        request: v1::ReadLogsRequest,
    ) -> anyhow::Result<Replies<v1::LogChunk>> {
        Ok(match self {
            Self::Manager(control) => Box::pin(control.read_logs(request).await?.into_inner()),
            Self::Stored(stored) => stored.read_logs(request).await?,
        })
    }

    pub async fn events(
        self,
        request: v1::WatchEventsRequest,
    ) -> anyhow::Result<Replies<v1::Event>> {
        Ok(match self {
            Self::Manager(mut control) => {
                Box::pin(control.watch_events(request).await?.into_inner())
            }
            Self::Stored(stored) => {
                stored.events(request.from.map_or(Instant::DAWN, time::from_wire))
            }
        })
    }

    /// The latest time of which it knows.
    pub fn now(&self) -> Instant {
        match self {
            Self::Manager(_) => time::now(),
            Self::Stored(stored) => stored.stored_at(),
        }
    }
}
