//! The Agents service.

use ebbtide_proto::v1::agents_server::Agents;
use ebbtide_proto::v1::{NodeReport, Orders};
use tokio::sync::{mpsc, watch};
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Reply, Services, stream};
use crate::access::{Right, require};
use crate::event_loop::Handle;
use crate::state::Link;

#[tonic::async_trait]
impl Agents for Services {
    type AttachStream = Replies<Orders>;

    async fn attach(&self, request: Request<Streaming<NodeReport>>) -> Reply<Replies<Orders>> {
        let (reports, handle) = (require(Right::Attach, request)?, self.handle.clone());
        let (link, orders) = watch::channel(Orders::default());
        Ok(Response::new(stream(|sender| async move {
            tokio::select! {
                ended = take_reports(reports, link, handle) => ended,
                () = pass_on(orders, &sender) => Ok(()),
            }
        })))
    }
}

async fn take_reports(
    mut reports: Streaming<NodeReport>,
    link: Link,
    handle: Handle,
) -> Result<(), Status> {
    while let Some(report) = reports.message().await? {
        let link = link.clone();
        handle.change(|state| state.take_report(report, link)).await?;
    }
    Ok(())
}

async fn pass_on(
    mut orders: watch::Receiver<Orders>,
    agent: &mpsc::Sender<Result<Orders, Status>>,
) {
    while orders.changed().await.is_ok() {
        let Ok(slot) = agent.reserve().await else { return };
        slot.send(Ok(orders.borrow_and_update().clone()));
    }
}
