//! `ebbtide logs`

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use ebbtide_proto::v1::{LogChunk, ReadLogsRequest};
use serde_json::json;

use super::Global;
use crate::client;
use crate::job::Selector;

/// Print what a job's workers wrote
///
/// On a terminal each line begins with its worker's number. In a pipe the bytes are unchanged.
/// Without a manager, read the files in logs/JOB in the state folder.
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
        let timeout = if args.follow { Duration::MAX } else { Duration::ZERO };
        let find = async || args.job.id(&mut global.control().await?).await;
        let id = client::outlast_absence(timeout, find).await?;
        let mut bookmarks = HashMap::<u64, Bookmark>::new();
        client::outlast_absence(timeout, async || {
            let request = ReadLogsRequest { id, follow: args.follow };
            let mut chunks = global.control().await?.read_logs(request).await?.into_inner();
            bookmarks.values_mut().for_each(|bookmark| bookmark.received = 0);
            while let Some(LogChunk { worker, text }) = chunks.message().await? {
                let text =
                    render(worker, bookmarks.entry(worker).or_default().unseen(&text), global.json);
                match io::stdout().write_all(&text).and_then(|()| io::stdout().flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                    written => written.context("cannot write the log")?,
                }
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
