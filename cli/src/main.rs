//! The `ebbtide` command.

mod chart;
mod client;
mod commands;
mod failure;
mod job;
mod output;
mod quantity;
mod random;
mod service;
#[allow(dead_code, unused_imports)]
mod time;

use std::process::ExitCode;

use clap::Parser;

/// Resizes training jobs on Slurm to follow the price and carbon of electricity.
#[derive(Parser)]
#[command(name = "ebbtide", version)]
struct Cli {
    #[command(flatten)]
    global: commands::Global,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.command.run(&cli.global).unwrap_or_else(|error| failure::report(&error))
}
