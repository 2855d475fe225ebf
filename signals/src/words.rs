//! Compares names regardless of case, accents and punctuation.

use unicode_normalization::UnicodeNormalization;

/// Only the letters and digits, in lower case: `Dänemark 1` becomes `danemark1`.
pub fn fold(text: &str) -> String {
    text.nfkd().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The folded words of `valid_to`, `Valid To` or `validTo`.
pub fn split(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for letter in text.nfkc() {
        // `kWh` is one word.
        let is_prefix = previous == 'k' && matches!(letter, 'W' | 'V');
        if previous.is_lowercase() && letter.is_uppercase() && !is_prefix {
            spaced.push(' ');
        }
        spaced.push(letter);
        previous = letter;
    }
    spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(fold).collect()
}

/// Whether `text` has one of the space-separated, folded `words` as a whole word.
pub fn has_word(text: &str, words: &str) -> bool {
    split(text).iter().any(|word| words.split(' ').any(|wanted| wanted == word))
}

/// Whether `text` has one of the space-separated, folded `parts` anywhere.
pub fn has_part(text: &str, parts: &str) -> bool {
    let text = fold(text);
    parts.split(' ').any(|part| text.contains(part))
}

/// `Belgium` for `Belgium [€/MWh] Original resolutions`.
pub fn before_bracket(text: &str) -> &str {
    text.split(['(', '[', '（', '［']).next().unwrap_or(text).trim()
}
