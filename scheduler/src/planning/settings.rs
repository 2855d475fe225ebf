//! The `[scheduler]` table of the configuration.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// How the cost search weighs things and how hard it tries.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How many seconds of completion time a second of tardiness is worth. Without it, tardiness
    /// comes strictly first. Promises come first either way.
    #[serde(deserialize_with = "tardiness_weight", skip_serializing_if = "Option::is_none")]
    pub tardiness_weight: Option<f64>,
    /// To save money, a job without a deadline may take this many times its shortest duration,
    /// counted from its submission.
    #[serde(deserialize_with = "max_slowdown")]
    pub max_slowdown: f64,
    /// Multiplies the work that one search may do.
    #[serde(deserialize_with = "effort")]
    pub effort: f64,
    pub seed: u64,
    pub prunings: Prunings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tardiness_weight: None,
            max_slowdown: 1.5,
            effort: 1.0,
            seed: 0,
            prunings: Prunings::default(),
        }
    }
}

/// The rules that cut the branch and bound short. None of them changes its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prunings {
    /// If shortest first makes no further job late, nothing below this prefix is better.
    pub predict_optimum: bool,
    /// Drop a prefix if even shortest first, without its tardiness, costs too much.
    pub lower_bound: bool,
    /// Jobs without a deadline stay shortest first.
    pub relative_position: bool,
    /// Drop a prefix whose own cost is too much.
    pub constraint: bool,
}

impl Default for Prunings {
    fn default() -> Self {
        Self { predict_optimum: true, lower_bound: true, relative_position: true, constraint: true }
    }
}

fn tardiness_weight<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    between(input, "tardiness_weight", 0.0, 1e9).map(Some)
}

fn max_slowdown<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    between(input, "max_slowdown", 1.0, 1000.0)
}

fn effort<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    between(input, "effort", 0.0, 1000.0)
}

fn between<'de, D: Deserializer<'de>>(
    input: D,
    key: &str,
    min: f64,
    max: f64,
) -> Result<f64, D::Error> {
    let value = f64::deserialize(input)?;
    if (min..=max).contains(&value) {
        Ok(value)
    } else {
        Err(D::Error::custom(format!("{key} is {value}; choose a number from {min} to {max}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_out_of_range_is_refused_with_the_range() {
        for text in ["max_slowdown = 0.5", "effort = nan", "tardiness_weight = -1"] {
            let error = toml::from_str::<Settings>(text).unwrap_err().to_string();
            assert!(error.contains("choose a number from"), "{error}");
        }
    }
}
