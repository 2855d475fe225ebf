//! The Training service.

use ebbtide_proto::v1::training_server::Training;
use ebbtide_proto::v1::*;
use ebbtide_scheduler::Span;
use ebbtide_scheduler::cluster::{self, Event};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response};

use super::access::require_job;
use super::{Replies, Reply, Services, wire};

const DEFAULT_TIMEOUT: Span = Span::from_secs(30);

#[tonic::async_trait]
impl Training for Services {
    type JoinStream = Replies<Generation>;

    async fn join(&self, request: Request<JoinRequest>) -> Reply<Replies<Generation>> {
        let (job, JoinRequest { worker, most_ranks }) = require_job(request)?;
        let max_ranks = Some(most_ranks).filter(|&most| most > 0);
        let join = Event::Join { worker: wire::worker_id(job, worker)?, max_ranks };
        self.handle.change(|state| state.core.handle(join)).await?;
        let generations = WatchStream::new(self.channels.rendezvous.generations(job)?);
        let generations = generations.map(|cluster::Generation { number, members, broken }| {
            Ok(Generation { number, members: members.into_iter().map(u64::from).collect(), broken })
        });
        Ok(Response::new(Box::pin(generations)))
    }

    async fn report(&self, request: Request<ReportRequest>) -> Reply<ReportResponse> {
        let (job, report) = require_job(request)?;
        let event = if report.out_of_memory {
            Event::OutOfMemory(wire::worker_id(job, report.worker)?)
        } else {
            Event::Progress(wire::training_report(job, report)?.into())
        };
        self.handle.change(|state| state.core.handle(event)).await?;
        Ok(Response::new(ReportResponse {}))
    }

    async fn request_resize(
        &self,
        request: Request<RequestResizeRequest>,
    ) -> Reply<RequestResizeResponse> {
        let (job, request) = require_job(request)?;
        let resize = Event::Resize { job, sizes: wire::sizes(request.sizes)? };
        self.handle.change(|state| state.core.handle(resize)).await?;
        Ok(Response::new(RequestResizeResponse {}))
    }

    async fn regroup(&self, request: Request<RegroupRequest>) -> Reply<RegroupResponse> {
        let (job, RegroupRequest { worker, generation, patience }) = require_job(request)?;
        let timeout = patience.map_or(DEFAULT_TIMEOUT, wire::span);
        let regroup = Event::Regroup { worker: wire::worker_id(job, worker)?, generation, timeout };
        self.handle.change(|state| state.core.handle(regroup)).await?;
        Ok(Response::new(RegroupResponse {}))
    }

    async fn store_set(&self, request: Request<StoreSetRequest>) -> Reply<StoreSetResponse> {
        let (job, StoreSetRequest { generation, key, value }) = require_job(request)?;
        self.channels.rendezvous.set(job, generation, key, value)?;
        Ok(Response::new(StoreSetResponse {}))
    }

    async fn store_get(&self, request: Request<StoreGetRequest>) -> Reply<StoreGetResponse> {
        let (job, StoreGetRequest { generation, key, wait }) = require_job(request)?;
        let value = self.channels.rendezvous.get(job, generation, &key, wait).await?;
        Ok(Response::new(StoreGetResponse { value }))
    }

    async fn store_add(&self, request: Request<StoreAddRequest>) -> Reply<StoreAddResponse> {
        let (job, StoreAddRequest { generation, key, amount }) = require_job(request)?;
        let sum = self.channels.rendezvous.add(job, generation, key, amount)?;
        Ok(Response::new(StoreAddResponse { sum }))
    }
}
