//! One file for each command.

mod down;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use ebbtide_proto::{StateDir, Token};

use crate::client::{self, Control};

/// Options that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command", next_display_order = 900)]
pub struct Global {
    /// The state folder [default: ~/.ebbtide]
    #[arg(long, global = true, env = "EBBTIDE_DIR", value_name = "FOLDER")]
    pub dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// A file that holds your token [default: admin.token in the state folder]
    #[arg(long, global = true, env = "EBBTIDE_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

impl Global {
    /// Absolute, so that it also holds for a program that runs in another folder.
    pub fn state_dir(&self) -> anyhow::Result<StateDir> {
        let dir = self.dir.clone().or_else(|| Some(std::env::home_dir()?.join(".ebbtide")));
        let dir = dir.context("there is no home folder; name the state folder with --dir")?;
        Ok(StateDir::new(std::path::absolute(dir).context("cannot locate the state folder")?))
    }

    /// Connects to the manager that runs at this moment.
    pub async fn control(&self) -> anyhow::Result<Control> {
        let dir = self.state_dir()?;
        let token = Token::File(self.token_file.clone().unwrap_or_else(|| dir.admin_token()));
        Ok(client::connect(&dir, &token).await?)
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    Down(down::Args),
}

impl Command {
    pub fn run(self, global: &Global) -> anyhow::Result<ExitCode> {
        match self {
            Self::Down(args) => down::run(args, global),
        }
    }
}
