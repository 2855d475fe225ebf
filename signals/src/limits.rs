//! Bounds on what a file may cost. Ten years of quarter-hours are 350,000 rows.

use std::fmt;

use crate::{Cause, ReadError};

/// The largest file that is read. Ten years of quarter-hours in SMARD's 19 columns take 45 MB.
pub const MAX_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Of the file, and of what an archive unpacks to.
    Bytes,
    Rows,
    Columns,
    Cells,
    /// Values in JSON, or elements and attributes in XML.
    Nodes,
    Depth,
    Series,
    Sheets,
}

impl Limit {
    const fn max(self) -> usize {
        match self {
            Self::Bytes => MAX_BYTES,
            Self::Rows => 4_000_000,
            Self::Columns => 2_000,
            Self::Cells => 50_000_000,
            Self::Nodes => 8_000_000,
            Self::Depth => 32,
            Self::Series => 50_000,
            Self::Sheets => 64,
        }
    }

    pub(crate) fn check(self, count: usize) -> Result<(), ReadError> {
        if count > self.max() { Err(Cause::TooLarge(self).into()) } else { Ok(()) }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let things = match self {
            Self::Bytes => return write!(f, "{} MiB", MAX_BYTES >> 20),
            Self::Rows => "rows",
            Self::Columns => "columns",
            Self::Cells => "cells",
            Self::Nodes => "elements",
            Self::Depth => "levels of nesting",
            Self::Series => "series",
            Self::Sheets => "sheets",
        };
        write!(f, "{} {things}", self.max())
    }
}
