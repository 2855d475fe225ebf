//! The `ebbtide` command.

mod chart;
mod client;
mod commands;
#[cfg(test)]
mod examples;
mod failure;
mod job;
mod lease;
mod output;
mod quantity;
mod random;
mod service;
mod time;

use std::process::ExitCode;

use clap::Parser;

/// Resizes training jobs on Slurm to follow the price and carbon of electricity.
#[derive(Parser)]
#[command(name = "ebbtide", version)]
#[command(after_help = "To see it work:
  ebbtide demo

On a Slurm cluster:
  ebbtide init
  sbatch ebbtide.sbatch
  ebbtide submit --gpus 1..8 --deadline 6h -- python train.py")]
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
