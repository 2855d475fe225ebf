//! Checks that the examples in the help and in the manual are commands that exist.

use clap::{CommandFactory, Parser};

use crate::Cli;

/// The words of each line that calls `ebbtide`, up to a pipe, a redirection or a comment.
fn calls(text: &str) -> Vec<Vec<String>> {
    let lines = text.replace("\\\n", " ");
    lines.lines().map(str::trim).filter(|line| line.starts_with("ebbtide ")).map(words).collect()
}

fn words(line: &str) -> Vec<String> {
    let mut quote = None;
    let at_gap = |character| {
        match (quote, character) {
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            _ => {}
        }
        quote.is_none() && character == ' '
    };
    line.split(at_gap)
        .filter(|word| !word.is_empty())
        .take_while(|word| !word.starts_with(['|', '>', '#', '&']))
        .map(|word| word.trim_matches(['\'', '"']).into())
        .collect()
}

fn assert_parses(call: &[String]) {
    if let Err(error) = Cli::try_parse_from(call) {
        panic!("{}\n{error}", call.join(" "));
    }
}

fn assert_has_examples(command: &clap::Command) {
    let name = command.get_name();
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples = calls(&help);
    assert!(
        examples.iter().any(|call| call.iter().any(|word| word == name)),
        "{name} has no example"
    );
    examples.iter().for_each(|call| assert_parses(call));
    command.get_subcommands().filter(|it| !it.is_hide_set()).for_each(assert_has_examples);
}

#[test]
fn every_command_has_help_with_an_example_that_parses() {
    Cli::command().debug_assert();
    assert_has_examples(&Cli::command());
}

#[test]
fn the_reference_names_every_command_and_its_examples_parse() {
    let reference = include_str!("../../docs/commands.md");
    calls(reference).iter().for_each(|call| assert_parses(call));
    for command in Cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
        assert!(reference.contains(&format!("`{}", command.get_name())), "{}", command.get_name());
    }
}
