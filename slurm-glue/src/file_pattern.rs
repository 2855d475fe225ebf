//! The patterns in the name of a job's output file, as sbatch's manual gives them.

/// Slurm pads to at most this many digits.
const MAX_WIDTH: usize = 10;

/// Replaces each `%x` for which `value` has one. `%3x` pads a number with zeros, and `%%` is `%`.
pub fn fill_file_pattern(pattern: &str, value: impl Fn(char) -> Option<String>) -> String {
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        name += before;
        let from_letter = after.trim_start_matches(|it: char| it.is_ascii_digit());
        let width = after[..after.len() - from_letter.len()].parse().unwrap_or(0).min(MAX_WIDTH);
        let mut letters = from_letter.chars();
        let text =
            letters.next().and_then(|it| if it == '%' { Some(it.into()) } else { value(it) });
        rest = if text.is_some() { letters.as_str() } else { after };
        name += &match text {
            Some(number) if number.parse::<u64>().is_ok() => format!("{number:0>width$}"),
            // A job's name must not lead into another folder.
            Some(text) => text.replace('/', "_"),
            None => "%".into(),
        };
    }
    name + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_letters_are_replaced_and_all_else_stays() {
        let value = |letter| match letter {
            'j' => Some("7".into()),
            'x' => Some("a/%j".into()),
            _ => None,
        };
        assert_eq!(fill_file_pattern("%3x-%j.%03j.%%j.%5é%", value), "a_%j-7.007.%j.%5é%");
    }
}
