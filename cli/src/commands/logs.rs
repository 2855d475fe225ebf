//! `ebbtide logs`

use std::collections::HashMap;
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
        let mut bookmarks = HashMap::<u64, Bookmark>::new();
        client::outlast_absence(timeout, async || {
            let mut source = match first.take() {
                Some(source) => source,
                None => global.control().await?.into(),
            };
            let mut chunks = source.logs(ReadLogsRequest { id, follow: args.follow }).await?;
            bookmarks.values_mut().for_each(|bookmark| bookmark.received = 0);
            while let Some(LogChunk { worker, text }) = chunks.next().await.transpose()? {
                let text =
                    render(worker, bookmarks.entry(worker).or_default().unseen(&text), global.json);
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

/// How far one worker's log has been shown. A new stream starts from the beginning.
#[derive(Default)]
struct Bookmark {
    first_line: Vec<u8>,
    shown: usize,
    received: usize,
}

impl Bookmark {
    fn unseen<'a>(&mut self, text: &'a [u8]) -> &'a [u8] {
        // A log that outgrew its limit has a new beginning. Repeating lines beats losing them.
        let first_line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
        if self.received == 0 && first_line != self.first_line {
            *self = Self { first_line: first_line.into(), ..Self::default() };
        }
        let repeated = (self.shown - self.received).min(text.len());
        self.received += text.len();
        self.shown = self.shown.max(self.received);
        &text[repeated..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_stream_repeats_no_line_and_loses_none() {
        let mut bookmark = Bookmark::default();
        assert_eq!(bookmark.unseen(b"a\nb\n"), b"a\nb\n");
        bookmark.received = 0;
        assert_eq!(bookmark.unseen(b"a\n"), b"");
        assert_eq!(bookmark.unseen(b"b\nc\n"), b"c\n");
        bookmark.received = 0;
        assert_eq!(bookmark.unseen(b"y\nz\n"), b"y\nz\n");
    }
}
