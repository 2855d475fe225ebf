//! `{size}` and its like in a command, told apart from the braces of the user's own text.

use std::ops::Range;

use crate::Refusal;
use crate::words::is_python;

#[derive(Clone, Copy, Debug)]
pub struct Placeholder {
    text: &'static str,
    /// The environment variable that holds the same value.
    variable: &'static str,
}

impl Placeholder {
    pub const SIZE: Self = Self { text: "{size}", variable: "WORLD_SIZE" };
    pub const RESTART_COUNT: Self =
        Self { text: "{restart_count}", variable: "TORCHELASTIC_RESTART_COUNT" };
    pub const INDEX: Self = Self { text: "{index}", variable: "EBBTIDE_ARRAY_INDEX" };

    /// Where it stands in `argv[index]`, but for where the braces are certainly the user's.
    fn find(self, argv: &[String], index: usize) -> Vec<Range<usize>> {
        let word = &argv[index];
        let f_strings = if is_python_code(argv, index) { f_strings(word) } else { Vec::new() };
        let is_own = |found: &Range<usize>| {
            let (before, after) = (&word[..found.start], &word[found.end..]);
            before.ends_with('$')
                || before.ends_with('{') && after.starts_with('}')
                || f_strings.iter().any(|literal| literal.contains(&found.start))
        };
        let all = word.match_indices(self.text).map(|(start, text)| start..start + text.len());
        all.filter(|found| !is_own(found)).collect()
    }
}

/// Refuses a placeholder in anything but a plain argument, since it may be the user's own text.
pub fn check(argv: &[String], placeholders: &[Placeholder]) -> Result<(), Refusal> {
    for (index, word) in argv.iter().enumerate() {
        let Some(Placeholder { text, variable }) =
            placeholders.iter().find(|it| !it.find(argv, index).is_empty())
        else {
            continue;
        };
        let rest = placeholders.iter().fold(word.clone(), |word, it| word.replace(it.text, ""));
        if !rest.chars().all(|it| it.is_alphanumeric() || "-_=./:,+[]".contains(it)) {
            return Err(Refusal(format!(
                "{text} in `{word}` could be Ebbtide's placeholder or your own text. For the \
                 placeholder, use the variable ${variable}; if the braces are yours, put the text \
                 in a file or in a variable"
            )));
        }
    }
    Ok(())
}

/// Does not ask for a plain argument: a job that an earlier release accepted keeps its meaning.
pub fn fill(argv: &[String], values: &[(Placeholder, u64)]) -> Vec<String> {
    let mut argv = argv.to_vec();
    for index in 0..argv.len() {
        for (placeholder, value) in values {
            for found in placeholder.find(&argv, index).into_iter().rev() {
                argv[index].replace_range(found, &value.to_string());
            }
        }
    }
    argv
}

/// Whether `argv[index]` is the text of a `python -c`.
fn is_python_code(argv: &[String], index: usize) -> bool {
    let mut before = argv[..index].iter().rev();
    before.next().is_some_and(|option| option.starts_with('-') && option.ends_with('c'))
        && before.find(|word| !word.starts_with('-')).is_some_and(|word| is_python(word))
}

/// The contents of each f-string literal.
fn f_strings(code: &str) -> Vec<Range<usize>> {
    let (mut found, mut position) = (Vec::new(), 0);
    while let Some(start) = code[position..].find(['"', '\'', '#']).map(|at| position + at) {
        let quotes = ["\"\"\"", "'''", "\"", "'"];
        let quote = quotes.into_iter().find(|quote| code[start..].starts_with(quote));
        let (from, closer) = (start + quote.map_or(1, str::len), quote.unwrap_or("\n"));
        let mut rest = code[from..].chars();
        while !rest.as_str().is_empty() && !rest.as_str().starts_with(closer) {
            if rest.next() == Some('\\') && quote.is_some() {
                rest.next();
            }
        }
        let end = code.len() - rest.as_str().len();
        let prefix = code[..start].rsplit(|it: char| !it.is_alphanumeric()).next();
        let prefix = prefix.unwrap_or_default().to_ascii_lowercase();
        if quote.is_some() && ["f", "rf", "fr"].contains(&prefix.as_str()) {
            found.push(from..end);
        }
        position = code.len().min(end + closer.len());
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(argv: &[&str]) -> Result<Vec<String>, Refusal> {
        let argv: Vec<String> = argv.iter().map(|&word| word.into()).collect();
        check(&argv, &[Placeholder::SIZE, Placeholder::RESTART_COUNT])?;
        Ok(fill(&argv, &[(Placeholder::SIZE, 4), (Placeholder::RESTART_COUNT, 0)]))
    }

    #[test]
    fn a_placeholder_in_a_plain_argument_is_replaced() {
        let filled = run(&["x", "{size}", "--n={size}", "é/{size}x{size}-{restart_count}.pt"]);
        assert_eq!(filled.unwrap(), ["x", "4", "--n=4", "é/4x4-0.pt"]);
    }

    #[test]
    fn the_braces_of_shell_variables_f_strings_and_templates_are_left_alone() {
        for argv in [
            &["sh", "-c", "for size in a b; do rm -rf out/${size}; done"][..],
            &["python3.12", "-u", "-c", "size = 3; print(f\"{size}\", rf'\\'{size}')"],
            &["env", "/bin/python", "-c", "# it's\nprint(F'''a ' {restart_count}''')"],
            &["x", "out=${size}", "{{size}}", "{size:03d}", "{sizes}"],
        ] {
            assert_eq!(run(argv).unwrap(), argv);
        }
    }

    #[test]
    fn braces_that_could_be_either_are_refused_with_the_variable_to_use() {
        for argv in [
            &["sh", "-c", "train --workers {size}"][..],
            &["sh", "-c", "echo ${size} {size}"],
            &["python", "-c", "print('{size}'.format(size=3))"],
            &["python", "-c", "print(f'a', 1 if'{size}'else 2)"],
            &["x", "--pattern={name}_{size}.png"],
            &["x", "--json={\"n\":{size}}"],
            &["awk", "BEGIN {size}"],
        ] {
            assert!(run(argv).unwrap_err().0.contains("$WORLD_SIZE"), "{argv:?}");
        }
        let refusal = run(&["sh", "-c", "echo {restart_count}"]).unwrap_err();
        assert!(refusal.0.contains("$TORCHELASTIC_RESTART_COUNT"));
    }

    #[test]
    fn unfinished_python_is_read_to_its_end() {
        for code in ["f'{size}", "f'''{size}é\\", "f\"{size}\" #", "f'{size}' '"] {
            assert_eq!(run(&["python", "-c", code]).unwrap()[2], code);
        }
    }
}
