//! `ebbtide logs`

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use ebbtide_proto::v1::{LogChunk, ReadLogsRequest};
use serde_json::json;
use tokio_stream::StreamExt;

use super::Global;
use crate::client;
use crate::job::Selector;
use crate::source::Source;

/// Print what a job's workers wrote
///
/// On a terminal each line begins with its worker's number. In a pipe the bytes are unchanged.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ebbtide logs 7\n  ebbtide logs -f last")]
pub struct Args {
    /// A job's id, its name or `last`
    job: Selector,
    /// Go on until the job has ended, also across a restart of the manager
    #[arg(long, short)]
    follow: bool,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        let mut first = Source::open(global).await?;
        let id = args.job.id(&mut first).await?;
        // A job that has not ended is followed through the next manager.
        let follow =
            args.follow && first.explain(id).await?.job.is_some_and(|job| job.ended_at.is_none());
        let (mut first, timeout) =
            (Some(first), if follow { Duration::MAX } else { Duration::ZERO });
        let mut request = ReadLogsRequest { id, follow: args.follow, after: Default::default() };
        client::outlast_absence(timeout, async || {
            let mut source = match first.take() {
                Some(source) => source,
                None => global.control().await?.into(),
            };
            let mut chunks = source.logs(request.clone()).await?;
            while let Some(LogChunk { worker, text, end }) = chunks.next().await.transpose()? {
                request.after.insert(worker, end);
                let text = render(worker, &text, global.json);
                match io::stdout().write_all(&text).and_then(|()| io::stdout().flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        return Ok(ExitCode::SUCCESS);
                    }
                    written => written.context("cannot write the log")?,
                }
            }
            if follow && matches!(source, Source::Stored(_)) {
                return Err(tonic::Status::unavailable("no manager is running").into());
            }
            Ok(ExitCode::SUCCESS)
        })
        .await
    })
}

fn render(worker: u64, text: &[u8], as_json: bool) -> Vec<u8> {
    if as_json {
        let object = |line| format!("{}\n", json!({ "worker": worker, "text": line }));
        String::from_utf8_lossy(text).lines().map(object).collect::<String>().into()
    } else if io::stdout().is_terminal() {
        // A progress bar draws itself again after a carriage return.
        let lines = text.split_inclusive(|byte| b"\n\r".contains(byte));
        lines.flat_map(|line| [format!("[{worker}] ").as_bytes(), line].concat()).collect()
    } else {
        text.into()
    }
}
