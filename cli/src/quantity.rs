//! Amounts of memory, cores and GPU as people type them.

use std::str::FromStr;

use ebbtide_scheduler::Mib;

#[derive(Debug, thiserror::Error)]
pub enum QuantityError {
    #[error("`{0}` is not an amount of memory; write it like 512MiB or 6GiB")]
    Memory(String),
    #[error("`{0}` is not a share of a GPU; write it like 0.25 or 25%, above 0 and up to 1")]
    Share(String),
    #[error("`{0}` is not an amount; write a number such as 4 or 0.5")]
    Amount(String),
}

/// `6GiB`. As in Slurm and on a GPU's box, `6G` and `6GB` mean the same, and a bare number is MiB.
#[derive(Clone, Copy, Debug)]
pub struct Memory(pub Mib);

impl FromStr for Memory {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        scaled(text, |unit| match unit.to_lowercase().as_str() {
            "" | "m" | "mb" | "mi" | "mib" => Some(1.0),
            "g" | "gb" | "gi" | "gib" => Some(1024.0),
            "t" | "tb" | "ti" | "tib" => Some(1024.0 * 1024.0),
            _ => None,
        })
        .map(|mib| Self(Mib(mib.ceil() as u64)))
        .ok_or_else(|| QuantityError::Memory(text.into()))
    }
}

/// `0.25` or `25%`.
#[derive(Clone, Copy, Debug)]
pub struct Share(pub f64);

impl FromStr for Share {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        scaled(text, |unit| match unit {
            "" => Some(1.0),
            "%" => Some(0.01),
            _ => None,
        })
        .filter(|&share| share > 0.0 && share <= 1.0)
        .map(Self)
        .ok_or_else(|| QuantityError::Share(text.into()))
    }
}

/// A finite number that is not negative.
#[derive(Clone, Copy, Debug)]
pub struct Amount(pub f64);

impl FromStr for Amount {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        scaled(text, |unit| unit.is_empty().then_some(1.0))
            .map(Self)
            .ok_or_else(|| QuantityError::Amount(text.into()))
    }
}

fn scaled(text: &str, factor: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim();
    let unit = text.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
    let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
    Some(number * factor(unit.trim_start())?).filter(|amount| amount.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_is_scaled_by_its_unit() {
        for text in ["1536", "1536MiB", "1.5G", "1.5 GB", "1.5gib"] {
            assert_eq!(text.parse::<Memory>().unwrap().0, Mib(1536), "{text}");
        }
        assert_eq!("25%".parse::<Share>().unwrap().0, 0.25);
    }

    #[test]
    fn an_unknown_unit_or_an_odd_number_is_refused() {
        for text in ["6 gigs", "-1G", "1,5G", "GiB", "NaN", ""] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
        assert!("25".parse::<Share>().is_err());
    }
}
