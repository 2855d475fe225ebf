//! The words of a command line, and the commands of a shell script.
//!
//! Scripts are read only to see what they run. A shell runs them, as they were written.

use std::iter::Peekable;
use std::str::Chars;

/// Words that may precede a command without being one.
const KEYWORDS: [&str; 9] = ["if", "then", "elif", "else", "fi", "do", "!", "{", "}"];

pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or_default()
}

pub fn is_python(word: &str) -> bool {
    let version = program_name(word).strip_prefix("python");
    version.is_some_and(|it| it.chars().all(|it| it.is_ascii_digit() || ".t".contains(it)))
}

pub fn is_shell(word: &str) -> bool {
    ["sh", "bash", "dash", "ksh", "zsh"].contains(&program_name(word))
}

/// The name and the value of a `NAME=value`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let name = name.trim_end_matches('+');
    (!name.is_empty() && name.chars().all(is_in_name)).then_some((name, value))
}

pub fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The words from the program on.
pub fn without_assignments(words: &[String]) -> &[String] {
    &words[words.iter().take_while(|word| assignment(word).is_some()).count()..]
}

/// As the user could type them.
pub fn line(words: &[String]) -> String {
    let quoted = |word: &String| {
        let is_plain = |it: char| it.is_alphanumeric() || "-_=./:,+@%${}~".contains(it);
        match !word.is_empty() && word.chars().all(is_plain) {
            true => word.clone(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        }
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Each simple command, without quotes and comments. A `$(...)` stays inside its word, and the
/// lines of a here-document are taken for commands.
pub fn commands(script: &str) -> Vec<Vec<String>> {
    let (mut commands, mut words) = (Vec::new(), Vec::new());
    let mut text = script.chars().peekable();
    while let Some(&next) = text.peek() {
        match next {
            '#' => while text.next_if(|&it| it != '\n').is_some() {},
            '\n' | ';' | '|' | '&' | '(' | ')' => {
                text.next();
                commands.push(std::mem::take(&mut words));
            }
            _ if next.is_whitespace() => drop(text.next()),
            _ => {
                let word = word(&mut text);
                let is_keyword = words.is_empty() && KEYWORDS.contains(&word.as_str());
                words.extend((!word.is_empty() && !is_keyword).then_some(word));
            }
        }
    }
    commands.push(words);
    commands.retain(|words| !words.is_empty());
    commands
}

fn word(text: &mut Peekable<Chars>) -> String {
    let (mut word, mut quote, mut depth) = (String::new(), None, 0usize);
    while let Some(&next) = text.peek() {
        let opens = next == '(' && (depth > 0 || word.ends_with(['$', '=']));
        let redirects = next == '&' && word.ends_with(['>', '<']);
        let ends = next.is_whitespace() || ";|&()".contains(next) && !opens && !redirects;
        if ends && quote.is_none() && depth == 0 {
            break;
        }
        text.next();
        match next {
            _ if quote == Some(next) => quote = None,
            _ if quote == Some('\'') => word.push(next),
            '\\' => word.extend(text.next().filter(|&it| it != '\n')),
            '\'' | '"' | '`' if quote.is_none() => quote = Some(next),
            _ => {
                if quote.is_none() {
                    depth = (depth + usize::from(opens)).saturating_sub(usize::from(next == ')'));
                }
                word.push(next);
            }
        }
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_cut_into_its_commands() {
        let script = "#!/bin/sh\n# don't srun\nn=($(a \"b)\" | c)) m=`d e`\nif [ ${#n} ]; then\n\
                      f 'g h' \\\n  i#j 2>&1 | (k && l) # m\nfi";
        let expected = [
            &["n=($(a b) | c))", "m=d e"][..],
            &["[", "${#n}", "]"],
            &["f", "g h", "i#j", "2>&1"],
            &["k"],
            &["l"],
        ];
        assert_eq!(commands(script), expected);
    }

    #[test]
    fn an_unfinished_script_is_read_to_its_end() {
        for script in ["a 'b", "a $(b", "a b\\", "a ) b", "a \"$(b \"", "a \u{a0}b\r"] {
            assert_eq!(commands(script).concat().len(), 2, "{script}");
        }
    }
}
