//! What the long-running commands share: a log, and ways to be told to stop.

use std::io::{self, IsTerminal};
use std::thread;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::debug_fn;

/// Options of a command that `up` starts.
#[derive(clap::Args)]
#[group(id = "service")]
pub struct Args {
    /// Also stop when standard input closes
    //
    // A closed pipe passes through `srun`, cannot come too early, and also tells of a killed `up`.
    #[arg(long)]
    supervised: bool,
}

impl Args {
    pub fn stop_requests(&self) -> io::Result<CancellationToken> {
        let stop = stop_signals()?;
        if self.supervised {
            let at_end_of_input = stop.clone().drop_guard();
            thread::Builder::new().name("supervisor".into()).spawn(move || {
                io::copy(&mut io::stdin(), &mut io::sink()).ok();
                drop(at_end_of_input);
            })?;
        }
        Ok(stop)
    }
}

/// A token that TERM, INT and USR1 cancel.
pub fn stop_signals() -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::user_defined1()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// `EBBTIDE_LOG` chooses the detail, as in `debug` or `ebbtide_agent=debug,info`.
pub fn log_to_stderr(json: bool) {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("EBBTIDE_LOG")
        .from_env_lossy();
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        // The complaint about a closed stderr would go to stderr, and panic.
        .log_internal_errors(false);
    // A line break in a user's text must not pass for a line of the log.
    let fields = debug_fn(|line, field, value| {
        let text = crate::output::plain(&format!("{value:?}"));
        match field.name() {
            "message" => write!(line, "{text}"),
            name => write!(line, "{name}={text}"),
        }
    });
    if json { log.json().init() } else { log.fmt_fields(fields.delimited(" ")).init() }
}
