//! `ebbtide signal`

mod manage;
mod show;

pub use manage::status_json;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ebbtide_signals::{
    Cause, DateOrder, Edge, IntervalLength, Limit, MAX_BYTES, Options, Unit, Zone,
};

use super::Global;

/// Check, add, remove and list files of electricity prices and carbon intensities
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide signal show prices.csv")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Say how a file is understood, and draw its curve; this needs no manager
    #[command(after_help = "Example:\n  ebbtide signal show prices.csv --series DE-LU")]
    Show(Source),
    /// Send a file to the manager; its values replace older ones where they overlap
    #[command(
        after_help = "Example:\n  ebbtide signal add prices.csv --timezone Europe/Berlin --unit ct/kWh"
    )]
    Add {
        #[command(flatten)]
        source: Source,
        /// Accept doubted values, and another zone than that of the last file
        #[arg(long)]
        confirm: bool,
    },
    /// Withdraw a file; the values that it replaced return, and the past is priced again
    #[command(after_help = "Example:\n  ebbtide signal remove prices.csv")]
    Remove(Known),
    /// Put in force the doubted values of a file, which are held back until then
    #[command(after_help = "Example:\n  ebbtide signal confirm prices.csv")]
    Confirm(Known),
    /// Show what is in force and from which file, what is held back, and what was refused
    #[command(after_help = "Example:\n  ebbtide signal list")]
    List,
}

#[derive(clap::Args)]
struct Known {
    /// The file's name, as `signal list` shows it
    file: PathBuf,
}

#[derive(clap::Args)]
struct Source {
    /// A provider's download or your own table, or - for standard input
    file: PathBuf,
    /// The zone, node or column to read, or a unique part of its name; may be repeated
    #[arg(long, value_name = "NAME")]
    series: Vec<String>,
    /// The time zone, if the file has none, such as Europe/Berlin or UTC
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<Zone>,
    /// The unit, if the file has none, such as EUR/MWh, ct/kWh or gCO2/kWh
    #[arg(long)]
    unit: Option<Unit>,
    /// dmy or mdy, if the file has only dates like 01/02/2026
    #[arg(long, value_name = "ORDER")]
    date_order: Option<DateOrder>,
    /// start or end: where a row's time lies in its interval, if the header does not say
    #[arg(long, value_name = "EDGE")]
    stamps: Option<Edge>,
    /// How long each value holds, such as 15m, if the file does not show it
    #[arg(long, value_name = "LENGTH")]
    interval: Option<IntervalLength>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    match args.action {
        Action::Show(source) => show::run(&source, global),
        Action::Add { source, confirm } => manage::add(&source, confirm, global),
        Action::Remove(Known { file }) => manage::remove(&file, global),
        Action::Confirm(Known { file }) => manage::confirm(&file, global),
        Action::List => manage::list(global),
    }?;
    Ok(ExitCode::SUCCESS)
}

impl Source {
    fn options(&self) -> Options {
        Options {
            series: self.series.clone(),
            timezone: self.timezone.clone(),
            unit: self.unit.clone(),
            date_order: self.date_order,
            stamps: self.stamps,
            interval: self.interval,
        }
    }

    fn name(&self) -> String {
        if self.is_stdin() { "standard input".into() } else { self.file.display().to_string() }
    }

    fn is_stdin(&self) -> bool {
        self.file.as_os_str() == "-"
    }

    /// Stops at the size limit, since a pipe or a device may never end.
    fn bytes(&self) -> anyhow::Result<Vec<u8>> {
        let read = || -> io::Result<Vec<u8>> {
            let reader: Box<dyn Read> = match self.is_stdin() {
                true => Box::new(io::stdin()),
                false => Box::new(File::open(&self.file)?),
            };
            let mut bytes = Vec::new();
            reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        let bytes = read().with_context(|| format!("cannot read {}", self.name()))?;
        if bytes.len() > MAX_BYTES {
            let too_large = Cause::TooLarge(Limit::Bytes);
            return Err(too_large).context(self.name());
        }
        ensure!(
            !ebbtide_signals::decode(&bytes)
                .is_ok_and(|text| text.lines().any(|line| line.trim() == "[[restrictions]]")),
            "{} holds restrictions, not a signal; put it in the watched folder, and see with \
             `ebbtide signal list` whether it was accepted",
            self.name()
        );
        Ok(bytes)
    }
}
