//! Why a file is refused.

use std::fmt;

use ebbtide_scheduler::Instant;
use itertools::Itertools;

use crate::Limit;

/// A refusal. The caller knows the file's name and puts it in front.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct ReadError {
    /// Counted from 1, if one line is to blame. In a workbook it is the row.
    pub line: Option<usize>,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    #[error("it is empty; download or save it again")]
    Empty,
    #[error("it exceeds the limit of {0}; export fewer zones or a shorter time")]
    TooLarge(Limit),
    #[error("it is a web page (HTML), probably a login or error page; log in and download again")]
    WebPage,
    #[error("it is {0}, which cannot be read; unpack it, or save it as CSV or .xlsx")]
    Unsupported(&'static str),
    #[error("it is binary data, or UTF-16 without a byte order mark; save it as UTF-8")]
    NotText,
    #[error("it is truncated: it ends before its data does; download or copy it again")]
    Truncated,
    #[error("it is not valid {format}: {fault}; download it again")]
    Malformed { format: &'static str, fault: Excerpt },
    #[error("it declares XML entities, which are never expanded; download it from the provider")]
    Entities,
    #[error("it holds no data: no row has both a date and a value; is it a price or carbon file?")]
    NoTable,
    #[error("it has times, but no column of prices or carbon intensities; is it the right file?")]
    NoValueColumn,
    #[error("it is valid, but holds no data; the values may not be published yet, so try later")]
    NoData,
    #[error("it holds no data, only the provider's message `{0}`; check the request")]
    ProviderSays(Excerpt),
    #[error("it holds `{0}`, not prices or carbon intensities; check the request")]
    OtherQuantity(Excerpt),
    #[error("`{0}` is missing; download the file again")]
    MissingField(&'static str),
    #[error("the row has more cells than the header; quote numbers that contain a comma")]
    ExtraCells,

    #[error("it has several series; choose one with --series: {}", list(.0))]
    SeveralSeries(Vec<String>),
    #[error("it has no series `{name}`; choose one with --series: {}", list(.offered))]
    NoSuchSeries { name: Excerpt, offered: Vec<String> },
    #[error("it lacks the usual series and has only {}; to use that, give --series", list(.0))]
    OnlyOnRequest(Vec<String>),
    #[error("--series names two series of one kind; name one price and one carbon series at most")]
    RivalSeries,

    #[error("`{0}` is not a number; correct it, or leave it empty if the value is unknown")]
    NotANumber(Excerpt),
    #[error("`{0}` may have decimals or thousands; drop a thousands mark, or add a decimal")]
    AmbiguousNumber(Excerpt),
    #[error(
        "it does not give the whole unit of `{0}`; put it in the header or give --unit, \
         such as EUR/MWh, ct/kWh or gCO2/kWh"
    )]
    NoUnit(Excerpt),
    #[error("the unit in `{0}` differs from that of its series; use one unit and currency")]
    MixedUnits(Excerpt),
    #[error("it is in {file}, but --unit says {option}; currencies are never converted")]
    CurrencyMismatch { file: String, option: String },

    #[error("`{0}` is not a date and time; write it like 2026-01-31 13:00")]
    NotATime(Excerpt),
    #[error(
        "its times have no time zone; put it in the header or give --timezone, \
         such as Europe/Berlin or UTC"
    )]
    NoZone,
    #[error(
        "`{0}` may have the day or the month first; give --date-order dmy or mdy, \
         or write dates like 2026-01-31"
    )]
    AmbiguousDate(Excerpt),
    #[error("{0} was not in force on that date; write the offset instead, such as +01:00")]
    WrongSeason(&'static str),
    #[error(
        "the hours of {0} do not fill that day, so they may count from 0 or from 1; \
         give --stamps start if hour 1 starts at 01:00, or --stamps end if it ends then"
    )]
    UnclearHours(jiff::civil::Date),
    #[error("the numbered periods of {0} do not fill that day; complete it, or write times")]
    IncompleteDay(jiff::civil::Date),
    #[error("it does not show how long an interval is; give --interval, such as 15m, 30m or 1h")]
    UnclearLength,
    #[error(
        "its times run from just after midnight to midnight, so they may end their intervals; \
         give --stamps end or --stamps start"
    )]
    UnclearStamps,
    #[error("position `{0}` lies outside its period; download the file again")]
    BadPosition(Excerpt),
    #[error("the interval does not end after it starts; correct its end")]
    Backwards,
    #[error("there are two values for {at}, here and on line {other_line}; remove one")]
    TwoValues { at: Instant, other_line: usize },
}

impl Cause {
    /// Whether the remedy is one of the [`Options`](crate::Options), which the message calls by its flag.
    pub fn names_an_option(&self) -> bool {
        matches!(
            self,
            Self::SeveralSeries(_)
                | Self::NoSuchSeries { .. }
                | Self::OnlyOnRequest(_)
                | Self::RivalSeries
                | Self::NoUnit(_)
                | Self::CurrencyMismatch { .. }
                | Self::NoZone
                | Self::UnclearHours(_)
                | Self::UnclearLength
                | Self::UnclearStamps
                | Self::AmbiguousDate(_)
        )
    }

    pub(crate) fn at(self, line: usize) -> ReadError {
        ReadError { line: Some(line), cause: self }
    }
}

impl From<Cause> for ReadError {
    fn from(cause: Cause) -> Self {
        Self { line: None, cause }
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => self.cause.fmt(f),
        }
    }
}

/// Text from a file, made short and safe to print on a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt(String);

impl From<&str> for Excerpt {
    fn from(text: &str) -> Self {
        const LONGEST: usize = 160;
        let mut letters = text.chars().map(|c| if c.is_control() { ' ' } else { c });
        let mut excerpt: String = letters.by_ref().take(LONGEST).collect();
        excerpt.extend(letters.next().map(|_| '…'));
        Self(excerpt)
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn list(names: &[String]) -> String {
    const SHOWN: usize = 30;
    let shown = names.iter().take(SHOWN).map(|name| format!("`{name}`")).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
