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
        let id = args.job.id(&mut global.control().await?).await?;
        let patience = if args.follow { Duration::MAX } else { Duration::ZERO };
        let mut printed = Printed::default();
        client::outlast_absence(patience, async || {
            let request = ReadLogsRequest { id, follow: args.follow };
            let mut chunks = global.control().await?.read_logs(request).await?.into_inner();
            printed.rewind();
            while let Some(LogChunk { worker, text }) = chunks.message().await? {
                let text = render(worker, printed.unseen(worker, &text), global.json);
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
    if !as_json && !io::stdout().is_terminal() {
        return text.into();
    }
    let lines = String::from_utf8_lossy(text);
    let line = |line| match as_json {
        true => format!("{}\n", json!({ "worker": worker, "text": line })),
        false => format!("[{worker}] {line}\n"),
    };
    lines.lines().map(line).collect::<String>().into()
}

/// A new stream starts from the beginning, so this remembers how far each worker's log was shown.
#[derive(Default)]
struct Printed {
    shown: HashMap<u64, usize>,
    received: HashMap<u64, usize>,
}

impl Printed {
    fn rewind(&mut self) {
        self.received.clear();
    }

    fn unseen<'a>(&mut self, worker: u64, text: &'a [u8]) -> &'a [u8] {
        let shown = self.shown.entry(worker).or_default();
        let received = self.received.entry(worker).or_default();
        let repeated = (*shown - *received).min(text.len());
        *received += text.len();
        *shown = (*shown).max(*received);
        &text[repeated..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_stream_repeats_no_line() {
        let mut printed = Printed::default();
        assert_eq!(printed.unseen(1, b"a\nb\n"), b"a\nb\n");
        printed.rewind();
        assert_eq!(printed.unseen(1, b"a\n"), b"");
        assert_eq!(printed.unseen(2, b"x\n"), b"x\n");
        assert_eq!(printed.unseen(1, b"b\nc\n"), b"c\n");
    }
}
