//! Choosing the address to listen on, and the one to announce.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use itertools::Itertools;
use tokio::net::TcpListener;

use crate::config::Config;

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("`network.interface` is `{asked}`, but this host has only {}", offered.join(", "))]
    NoSuchInterface { asked: String, offered: Vec<String> },
    #[error("cannot listen on {ip}: {cause}; check `network.interface` and `network.ports`")]
    Bind { ip: IpAddr, cause: io::Error },
}

/// Returns the listener and the `host:port` that reaches it.
pub async fn listen(
    config: &Config,
    host: &str,
    last_port: Option<u16>,
) -> Result<(TcpListener, String), ListenError> {
    let network = &config.network;
    let has_remote_agents =
        ebbtide_slurm::SlurmJobId::current().is_some() || config.is_on_a_login_node();
    let ip = match &network.interface {
        Some(interface) => address_of(interface)?,
        None if has_remote_agents => Ipv4Addr::UNSPECIFIED.into(),
        None => Ipv4Addr::LOCALHOST.into(),
    };
    let allowed = network.ports.as_ref().map(|ports| ports.0.clone());
    // After a crash, the old port spares clients a failed call.
    let last_port = last_port.filter(|port| allowed.as_ref().is_none_or(|ok| ok.contains(port)));
    let mut cause = io::ErrorKind::AddrInUse.into();
    for port in last_port.into_iter().chain(allowed.unwrap_or(0..=0)) {
        match TcpListener::bind((ip, port)).await.and_then(|l| Ok((l.local_addr()?.port(), l))) {
            Ok((port, listener)) if ip.is_unspecified() => {
                return Ok((listener, format!("{host}:{port}")));
            }
            Ok((port, listener)) => return Ok((listener, SocketAddr::new(ip, port).to_string())),
            Err(error) => cause = error,
        }
    }
    Err(ListenError::Bind { ip, cause })
}

fn address_of(interface: &str) -> Result<IpAddr, ListenError> {
    if let Ok(ip) = interface.parse() {
        return Ok(ip);
    }
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let named = all.iter().filter(|one| one.name == interface && !one.is_link_local());
    named.map(|one| one.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let offered = all.iter().map(|one| one.name.clone()).unique().collect();
        ListenError::NoSuchInterface { asked: interface.into(), offered }
    })
}
