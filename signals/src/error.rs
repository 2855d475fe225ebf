//! Why a file is refused.

use std::fmt;

use ebbtide_scheduler::SignalError;

/// A refusal. The caller knows the file's name and puts it in front.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct ReadError {
    /// Counted from 1, if one line is to blame.
    pub line: Option<usize>,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("`{0}` is not a number")]
    NotANumber(String),
    #[error("`{0}` is not a date and time")]
    NotATime(String),
    #[error("it has several series; choose with --series: {}", .0.join(", "))]
    SeveralSeries(Vec<String>),
    #[error("it holds no values with a known unit")]
    NoData,
    #[error(transparent)]
    Signal(#[from] SignalError),
}

impl Cause {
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
