//! The `ebbtide` command.

mod commands;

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
    match cli.command.run(&cli.global) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
