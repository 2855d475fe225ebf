//! What the user can say that a file does not.

use std::fmt;
use std::str::FromStr;

use ebbtide_scheduler::Span;
use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer};

use crate::Unit;
use crate::time::zones::parse_offset;

/// Each of these only fills a silence: what a file says about itself wins.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// Zones, nodes or columns to read. A config may give one string or a list.
    #[serde(deserialize_with = "one_or_many")]
    pub series: Vec<String>,
    pub timezone: Option<Zone>,
    pub unit: Option<Unit>,
    pub date_order: Option<DateOrder>,
    pub stamps: Option<Edge>,
    pub interval: Option<IntervalLength>,
}

/// Reads a list of strings, or one string as a list of one.
pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Strings::deserialize(deserializer)? {
        Strings::One(string) => vec![string],
        Strings::Many(strings) => strings,
    })
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum OptionError {
    #[error("`{0}` is not a time zone; write it like Europe/Berlin, UTC or +01:00")]
    Zone(String),
    #[error("`{0}` is not a unit; write it like EUR/MWh, ct/kWh, USD/kWh, gCO2/kWh or lb/MWh")]
    Unit(String),
    #[error("`{0}` is not an order of day and month; write dmy or mdy")]
    DateOrder(String),
    #[error("`{0}` is not where a time lies in its interval; write start or end")]
    Stamps(String),
    #[error("`{0}` is not the length of an interval; write it like 15m or 1h, from 1m to 366d")]
    Interval(String),
}

/// A named time zone or a fixed offset from UTC.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Zone {
    name: String,
    rules: TimeZone,
}

impl Zone {
    pub fn rules(&self) -> &TimeZone {
        &self.rules
    }
}

impl FromStr for Zone {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Self, OptionError> {
        let name = text.trim();
        let upper = name.to_ascii_uppercase();
        let offset = upper.strip_prefix("UTC").or(upper.strip_prefix("GMT")).unwrap_or(&upper);
        let rules = parse_offset(offset)
            .map(TimeZone::fixed)
            .or_else(|| TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()))
            .ok_or_else(|| OptionError::Zone(text.into()))?;
        Ok(Self { name: name.into(), rules })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl TryFrom<String> for Zone {
    type Error = OptionError;

    fn try_from(text: String) -> Result<Self, OptionError> {
        text.parse()
    }
}

/// How to read a date such as 01/02/2026.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum DateOrder {
    #[serde(rename = "dmy")]
    DayFirst,
    #[serde(rename = "mdy")]
    MonthFirst,
}

impl FromStr for DateOrder {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Self, OptionError> {
        match text.to_ascii_lowercase().as_str() {
            "dmy" => Ok(Self::DayFirst),
            "mdy" => Ok(Self::MonthFirst),
            _ => Err(OptionError::DateOrder(text.into())),
        }
    }
}

impl fmt::Display for DateOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DayFirst => "dmy",
            Self::MonthFirst => "mdy",
        })
    }
}

/// Where in its interval a row's time lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Edge {
    Start,
    End,
}

impl FromStr for Edge {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Self, OptionError> {
        match text.to_ascii_lowercase().as_str() {
            "start" => Ok(Self::Start),
            "end" => Ok(Self::End),
            _ => Err(OptionError::Stamps(text.into())),
        }
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Start => "start",
            Self::End => "end",
        })
    }
}

/// How long each value of a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct IntervalLength(pub(crate) Span);

impl FromStr for IntervalLength {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Self, OptionError> {
        let allowed = Span::from_mins(1)..=Span::from_hours(366 * 24);
        let length = text.parse().ok().filter(|length| allowed.contains(length));
        length.map(Self).ok_or_else(|| OptionError::Interval(text.into()))
    }
}

impl TryFrom<String> for IntervalLength {
    type Error = OptionError;

    fn try_from(text: String) -> Result<Self, OptionError> {
        text.parse()
    }
}

impl fmt::Display for IntervalLength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
