//! Checks that the examples in the help and in the manual are ones that the program accepts.

use std::fs;
use std::path::Path;

use clap::{CommandFactory, Parser};
use ebbtide_manager::Config;
use ebbtide_scheduler::energy::RestrictionFile;

use crate::Cli;
use crate::commands::submit::options::Options as JobFile;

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
fn the_reference_names_every_command() {
    let reference = include_str!("../../docs/commands.md");
    for command in Cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
        assert!(reference.contains(&format!("`{}", command.get_name())), "{}", command.get_name());
    }
}

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The fenced blocks in `language`, of the README and of every page.
fn blocks(language: &str) -> Vec<String> {
    let pages = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let mut blocks = Vec::new();
    for page in pages.chain([root().join("README.md")]) {
        let text = fs::read_to_string(page).unwrap();
        let fenced = text.split("```").filter_map(|part| part.strip_prefix(language));
        blocks.extend(fenced.filter_map(|part| part.strip_prefix('\n')).map(String::from));
    }
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn every_command_in_the_manual_parses() {
    blocks("sh").iter().flat_map(|block| calls(block)).for_each(|call| assert_parses(&call));
}

#[test]
fn every_toml_file_in_the_manual_and_the_examples_loads() {
    Config::load(Some(&root().join("examples/ebbtide.toml"))).unwrap();
    for block in blocks("toml") {
        let refusal = if block.contains("[[nodes]]") {
            // A scenario needs its tables beside it, so those in examples/ stand for this one.
            continue;
        } else if block.starts_with("[[restrictions]]") {
            toml::from_str::<RestrictionFile>(&block).err().map(|error| error.to_string())
        } else if block.starts_with("name =") {
            toml::from_str::<JobFile>(&block).err().map(|error| error.to_string())
        } else {
            Config::parse(&block).err().map(|error| error.to_string())
        };
        assert_eq!(refusal, None, "{block}");
    }
}
