//! One file for each command.

use std::path::PathBuf;
use std::process::ExitCode;

/// Options that every command takes.
#[derive(clap::Args)]
pub struct Global {
    /// The state folder [default: ~/.ebbtide]
    #[arg(long, global = true, env = "EBBTIDE_DIR", value_name = "FOLDER")]
    pub dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _global: &Global) -> anyhow::Result<ExitCode> {
        match self {}
    }
}
