//! `ebbtide dashboard`

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::v1::{GetDashboardRequest, GetDashboardResponse};
use nix::unistd::{Uid, User};
use serde::Serialize;

use super::Global;
use crate::client::{self, Control};
use crate::output;

/// Print the link to the dashboard, and the ssh tunnel that reaches it
///
/// The link holds a token that can only look, and only until the manager stops. A page that is open
/// outlasts a restart. `ebbtide token revoke dashboard` shuts out all links and pages but those of
/// viewers, which end with their own tokens.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide dashboard\n  ebbtide dashboard --json | jq -r .url")]
pub struct Args {}

#[derive(Serialize)]
pub struct Directions {
    pub url: String,
    /// Needed only while the dashboard listens on loopback.
    tunnel: Option<String>,
    /// The manager's node.
    host: String,
}

pub fn run(_: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let directions = client::block_on(async { ask(&mut global.control().await?).await })?;
    if global.json {
        output::json(&directions)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::print(output::plain(&directions.url))?;
    if let Some(tunnel) = &directions.tunnel {
        output::print(format_args!(
            "\nThe link works on {}. On another computer, first open a tunnel and leave it open:\n  {}",
            output::plain(&directions.host),
            output::plain(tunnel),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn ask(control: &mut Control) -> anyhow::Result<Directions> {
    let dashboard = control.get_dashboard(GetDashboardRequest {}).await?.into_inner();
    let user = User::from_uid(Uid::current()).ok().flatten().map(|user| user.name);
    directions(dashboard, user.as_deref(), &ebbtide_manager::host_name())
}

/// `here` is where this command runs: as a rule a login node, which a user's computer can reach.
fn directions(
    GetDashboardResponse { host, listens_on, token }: GetDashboardResponse,
    user: Option<&str>,
    here: &str,
) -> anyhow::Result<Directions> {
    let address: SocketAddr = listens_on.parse().context("the manager gave no address")?;
    let (ip, port) = (address.ip(), address.port());
    let place = if ip.is_unspecified() { format!("{host}:{port}") } else { listens_on };
    let login = |host: &str| output::quoted(&user.map_or(host.into(), |it| format!("{it}@{host}")));
    let jump = if here == host { String::new() } else { format!("-J {} ", login(here)) };
    let forward = output::quoted(&format!("{address}:{address}"));
    let tunnel = ip.is_loopback().then(|| format!("ssh -N -L {forward} {jump}{}", login(&host)));
    Ok(Directions { url: format!("http://{place}/#token={token}"), tunnel, host })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(here: &str, listens_on: &str) -> Directions {
        let (host, listens_on, token) = ("gpu7".into(), listens_on.into(), "abc".into());
        directions(GetDashboardResponse { host, listens_on, token }, Some("me"), here).unwrap()
    }

    #[test]
    fn the_tunnel_jumps_through_this_host_unless_the_manager_runs_here() {
        let tunnel = |here| from(here, "127.0.0.1:80").tunnel.unwrap().replace('\'', "");
        assert_eq!(tunnel("login"), "ssh -N -L 127.0.0.1:80:127.0.0.1:80 -J me@login me@gpu7");
        assert_eq!(tunnel("gpu7"), "ssh -N -L 127.0.0.1:80:127.0.0.1:80 me@gpu7");
    }

    #[test]
    fn a_dashboard_on_all_interfaces_is_reached_by_its_hosts_name() {
        let Directions { url, tunnel, .. } = from("login", "0.0.0.0:80");
        assert_eq!((url.as_str(), tunnel), ("http://gpu7:80/#token=abc", None));
    }
}
