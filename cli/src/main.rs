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
mod source;
mod time;

use std::ffi::OsStr;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, Parser};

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
    let (cli, mut command) = (Cli::parse(), Cli::command());
    let matches = command.get_matches_mut();
    let outcome = match empty_option(&command, &matches) {
        Some(option) => {
            let cause = format!("--{option} is empty; give it a value, or leave it out");
            Err(failure::WrongCall(cause).into())
        }
        None => cli.command.run(&cli.global),
    };
    outcome.unwrap_or_else(|error| failure::report(&error))
}

/// It is most likely a shell variable that is not set, and would pass for the default.
fn empty_option<'a>(command: &'a clap::Command, matches: &ArgMatches) -> Option<&'a str> {
    let is_empty = |option: &&clap::Arg| {
        let id = option.get_id().as_str();
        matches.value_source(id) == Some(ValueSource::CommandLine)
            && matches.get_raw(id).is_some_and(|mut values| values.any(OsStr::is_empty))
    };
    let is_given = |option: &&clap::Arg| matches.try_contains_id(option.get_id().as_str()).is_ok();
    let own =
        command.get_arguments().filter(is_given).filter(is_empty).find_map(clap::Arg::get_long);
    own.or_else(|| {
        let (name, matches) = matches.subcommand()?;
        empty_option(command.find_subcommand(name)?, matches)
    })
}
