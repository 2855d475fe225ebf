//! The dashboard and the metrics: plain HTTP, for viewers' tokens only.

mod history;
mod metrics;
mod observer;
mod overview;
mod routes;
mod tables;
mod timeline;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::api::{PageTokens, Services};
use crate::config::Dashboard;
use observer::Observer;

/// Below the ports of jobs' workers and those that the kernel hands out.
const USUAL_PORTS: Range<u16> = 10_000..20_000;

/// Serves for as long as `tasks` lives. Returns where, or why not: a port that somebody else has
/// taken is no reason to keep jobs from running.
pub async fn start(
    services: &Services,
    host: &str,
    tasks: &mut JoinSet<()>,
) -> Result<PageTokens, Status> {
    let Dashboard { enabled, listen } = services.context.config().dashboard;
    if !enabled {
        return Err(Status::failed_precondition(
            "the dashboard is off; remove `dashboard.enabled` from the config and start again",
        ));
    }
    let listener = match bind(listen, &services.context.instance_id).await {
        Ok(listener) => listener,
        Err(cause) => {
            let place = listen.map_or("loopback".into(), |address| address.to_string());
            let trouble = format!(
                "the dashboard cannot listen on {place}: {cause}; change `dashboard.listen` and \
                 start again"
            );
            tracing::warn!("{trouble}");
            let refusal = Status::failed_precondition(&trouble);
            services
                .handle
                .apply(|state| state.core.set_trouble("dashboard", Some(trouble)))
                .await?;
            return Err(refusal);
        }
    };
    let address = listener.local_addr()?;
    let tokens = PageTokens::new(&services.gate, host, address, services.context.epoch);
    let port_released = CancellationToken::new();
    let observer = Arc::new(Observer::new(services));
    let server = Server::builder()
        .accept_http1(true)
        .add_routes(routes::router(observer.clone(), tokens.clone(), port_released.clone()).into())
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    tasks.spawn(async move {
        let _listening = port_released.drop_guard();
        let (served, (), ()) =
            tokio::join!(server, observer.keep_history(), observer.count_events());
        if let Err(error) = served {
            tracing::error!("the dashboard has stopped: {error}");
        }
    });
    Ok(tokens)
}

/// An instance prefers one port, so that tunnels and open pages outlast a restart.
async fn bind(asked: Option<SocketAddr>, instance_id: &str) -> io::Result<TcpListener> {
    if let Some(address) = asked {
        return TcpListener::bind(address).await;
    }
    let number = usize::from_str_radix(instance_id, 16).unwrap_or_default();
    let usual = USUAL_PORTS.start + (number % USUAL_PORTS.len()) as u16;
    let choices = [usual, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    TcpListener::bind(&choices[..]).await
}
