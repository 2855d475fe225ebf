//! `ebbtide completions`

use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::Global;
use crate::{Cli, output};

/// Print a script that makes your shell complete commands and options
#[derive(clap::Args)]
#[command(after_help = "Example:
  ebbtide completions bash > ~/.local/share/bash-completion/completions/ebbtide")]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "ebbtide", &mut script);
    let script = String::from_utf8(script)?;
    if global.json {
        output::json(&json!({ "script": script }))?;
    } else {
        output::print(script.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}
