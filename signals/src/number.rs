//! Numbers as providers, spreadsheets and people spell them.

use crate::Cause;
use crate::unit::UnitClues;

/// Marks that only ever separate thousands.
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];
const MINUS: [char; 3] = ['-', '−', '–'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    /// With an ambiguous mark taken as the decimal one.
    pub value: f64,
    pub mark: Mark,
    /// From a unit that was typed beside the digits.
    pub unit: UnitClues,
}

/// What a number shows about its column's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Absent,
    Decimal(char),
    /// As in `1.234`, which is either a little over one or over a thousand.
    Ambiguous(char),
}

/// Whether `cell` says that there is no value. A spreadsheet's errors and `NaN` do not.
pub fn is_missing(cell: &str) -> bool {
    const SPELLINGS: [&str; 11] =
        ["", "-", "--", "–", "—", "n/a", "n/e", "na", "nd", "null", "none"];
    SPELLINGS.iter().any(|spelling| spelling.eq_ignore_ascii_case(cell))
}

pub fn parse(cell: &str) -> Option<Number> {
    let bracketed = cell.strip_prefix('(').and_then(|inner| inner.strip_suffix(')'));
    let cell = bracketed.unwrap_or(cell);
    let is_figure = |c: char| c.is_ascii_digit() || c == '.' || c == ',';
    let (before, rest) = cell.split_at(cell.find(is_figure)?);
    let after = rest.trim_start_matches(|c| is_figure(c) || SPACERS.contains(&c));
    let digits = rest[..rest.len() - after.len()].trim_end();
    let (exponent, after) = split_exponent(after);
    let (magnitude, mark) = magnitude(digits, exponent)?;

    let signs = before.matches(MINUS).count()
        + usize::from(bracketed.is_some())
        + usize::from(after == "-");
    let before = before.trim_matches(|c| MINUS.contains(&c) || c == '+' || c == ' ');
    let unit = match (before, after) {
        ("", "" | "-") => UnitClues::default(),
        _ => UnitClues::of_unit_alone(&format!("{before} {after}"))?,
    };
    // Adding zero turns -0 into 0.
    let value = if signs == 1 { -magnitude + 0.0 } else { magnitude };
    (signs <= 1 && value.is_finite()).then_some(Number { value, mark, unit })
}

/// A number without a unit, or `None` if `cell` is none. One like `1,234` is refused unless its
/// mark is the `decimal_mark` of its [`Grid`](crate::Grid).
pub fn plain_number(cell: &str, decimal_mark: Option<char>) -> Result<Option<f64>, Cause> {
    match parse(cell).filter(|number| number.unit == UnitClues::default()) {
        Some(Number { mark: Mark::Ambiguous(mark), .. }) if decimal_mark != Some(mark) => {
            Err(Cause::AmbiguousNumber(cell.into()))
        }
        number => Ok(number.map(|number| number.value)),
    }
}

fn split_exponent(text: &str) -> (&str, &str) {
    let Some(power) = text.strip_prefix(['e', 'E']) else { return ("", text) };
    let power = power.strip_prefix(['+', '-']).unwrap_or(power);
    let after = power.trim_start_matches(|c: char| c.is_ascii_digit());
    if after.len() == power.len() { ("", text) } else { text.split_at(text.len() - after.len()) }
}

fn magnitude(digits: &str, exponent: &str) -> Option<(f64, Mark)> {
    let other = |mark| if mark == '.' { ',' } else { '.' };
    let (whole, fraction, decimal) = match digits.chars().rfind(|&c| c == '.' || c == ',') {
        None => (digits, "", None),
        Some(last) if digits.matches(last).count() > 1 => (digits, "", Some(other(last))),
        Some(last) => digits.split_once(last).map(|(whole, rest)| (whole, rest, Some(last)))?,
    };
    let mut groups = whole.split(|c| SPACERS.contains(&c) || Some(c) == decimal.map(other));
    let lead = groups.next()?;
    let could_lead = (1..=3).contains(&lead.len()) && !lead.starts_with('0');
    let mut plain = String::from(lead);
    for group in groups {
        if !could_lead || group.len() != 3 {
            return None;
        }
        plain.push_str(group);
    }
    plain.extend([".", fraction, exponent]);
    let could_be_thousands = could_lead && lead == whole && fraction.len() == 3;
    let mark = match decimal {
        None => Mark::Absent,
        Some(mark) if could_be_thousands && exponent.is_empty() => Mark::Ambiguous(mark),
        Some(mark) => Mark::Decimal(mark),
    };
    Some((plain.parse().ok()?, mark))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_has_its_value_and_shows_its_decimal_mark() {
        for (cell, value, mark) in [
            ("42", 42.0, Mark::Absent),
            ("-0,5", -0.5, Mark::Decimal(',')),
            ("−3.25", -3.25, Mark::Decimal('.')),
            ("(3.25)", -3.25, Mark::Decimal('.')),
            ("3.25-", -3.25, Mark::Decimal('.')),
            ("1.234,5", 1234.5, Mark::Decimal(',')),
            ("1,234.5", 1234.5, Mark::Decimal('.')),
            ("1\u{a0}234,5", 1234.5, Mark::Decimal(',')),
            ("1'234", 1234.0, Mark::Absent),
            ("1.234.567", 1_234_567.0, Mark::Decimal(',')),
            ("0.125", 0.125, Mark::Decimal('.')),
            (".5", 0.5, Mark::Decimal('.')),
            ("1.234", 1.234, Mark::Ambiguous('.')),
            ("1.234E+02", 123.4, Mark::Decimal('.')),
            ("€-1.07", -1.07, Mark::Decimal('.')),
            ("12,5 EUR/MWh", 12.5, Mark::Decimal(',')),
            ("310 gCO2/kWh", 310.0, Mark::Absent),
        ] {
            assert_eq!(parse(cell).map(|n| (n.value, n.mark)), Some((value, mark)), "{cell}");
        }
    }

    #[test]
    fn nothing_else_is_a_number() {
        let cells = "NaN|inf|1e999|#N/A|about 5|12abc|1.2.3|12.34,5|1 2|--5|5-6|.|1O0|5%|>5|12:30";
        for cell in cells.split('|') {
            assert_eq!(parse(cell), None, "{cell}");
        }
    }
}
