//! `ebbtide events`

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use ebbtide_proto::Word;
use ebbtide_proto::v1::{Event, WatchEventsRequest};
use serde_json::json;
use tokio_stream::StreamExt;

use super::Global;
use crate::source::Source;
use crate::time::{self, When};
use crate::{client, lease, output};

/// Print what has happened since the manager started
///
/// With --from or with no manager, it prints the stored events. With --json, each event is one line.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide events --from 7d\n  ebbtide events -f --json")]
pub struct Args {
    /// Go on with each new event, also across a restart of the manager
    #[arg(long, short)]
    follow: bool,
    /// Start here, such as 7d (ago), monday or 2030-01-01
    #[arg(long, value_name = "WHEN")]
    from: Option<When>,
}

pub fn run(Args { follow, from }: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let timeout = if follow { Duration::MAX } else { Duration::ZERO };
    // A new stream begins with the oldest event again, and a new manager with sequence 1.
    let mut shown = None;
    let from = from.map(|from| time::to_wire(from.past()));
    client::block_on(client::outlast_absence(timeout, async || {
        let source =
            if follow { global.control().await?.into() } else { Source::open(global).await? };
        let mut events = source.events(WatchEventsRequest { follow, from }).await?;
        while let Some(event) = events.next().await.transpose()? {
            let place = Some((event.at.map(time::from_wire), event.sequence));
            if place > shown {
                shown = place;
                match writeln!(io::stdout(), "{}", line(&event, global.json)) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                    written => written.context("cannot write the events")?,
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }))
}

fn line(event: &Event, as_json: bool) -> String {
    if !as_json {
        let at = event.at.map(|at| time::local(time::from_wire(at))).unwrap_or_default();
        return format!("{at}  {}", output::plain(&event.message));
    }
    let state = event.job_state().word();
    let job = event.job.map(|id| json!({ "id": id, "name": event.job_name, "state": state }));
    let at = time::rfc3339(event.at);
    let (Event { kind, message, .. }, lease) = (event, event.lease.as_ref().map(lease::json));
    json!({ "at": at, "kind": kind, "message": message, "job": job, "lease": lease }).to_string()
}
