//! What a job asks of the cluster.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Cpus, GpuType, Gpus, Mib};

/// Counts up from 1 in the order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The sizes that a job can run at. A job's size is its number of ranks, each on its own device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    min: u32,
    max: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SizeError {
    #[error("`{0}` is not a size; write a number such as 4, or a range such as 1..8")]
    Unreadable(String),
    #[error("a range starts at 1 or more; a resizable job pauses at size 0 by itself")]
    Zero,
    #[error("the range {min}..{max} ends before it starts; write the smaller number first")]
    Backwards { min: u32, max: u32 },
}

impl Sizes {
    pub const ONE: Self = Self { min: 1, max: 1 };

    pub fn new(min: u32, max: u32) -> Result<Self, SizeError> {
        if min > max {
            Err(SizeError::Backwards { min, max })
        } else if min == 0 {
            Err(SizeError::Zero)
        } else {
            Ok(Self { min, max })
        }
    }

    pub fn min(self) -> u32 {
        self.min
    }

    pub fn max(self) -> u32 {
        self.max
    }

    pub fn contains(self, size: u32) -> bool {
        (self.min..=self.max).contains(&size)
    }

    /// Lowers both ends to at most `max`, but not below 1.
    pub fn capped(self, max: u32) -> Self {
        Self { min: self.min.min(max).max(1), max: self.max.min(max).max(1) }
    }
}

impl FromStr for Sizes {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let (min, max) = text.split_once("..").unwrap_or((text, text));
        let number =
            |part: &str| part.trim().parse().map_err(|_| SizeError::Unreadable(text.into()));
        Self::new(number(min)?, number(max)?)
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.min == self.max { self.min.fmt(f) } else { write!(f, "{}..{}", self.min, self.max) }
    }
}

/// How a job goes from one size to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resize {
    /// Rigid: it runs once, unbroken, unless a restriction or a failure stops it.
    Never,
    /// Workers join and leave while the others keep their state.
    InPlace,
    /// All workers stop, and the command starts again.
    Restart,
}

/// What one rank needs of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum GpuNeed {
    #[default]
    Whole,
    /// More than nothing, and at most one device.
    Share(Gpus),
    Memory(Mib),
    None,
}

impl GpuNeed {
    /// The part of a device that this takes, or `None` if it cannot be known to fit.
    pub fn share_of(self, device_memory: Option<Mib>) -> Option<Gpus> {
        match self {
            Self::Whole => Some(Gpus::ONE),
            Self::Share(share) => Some(share),
            Self::None => Some(Gpus::ZERO),
            Self::Memory(Mib(needed)) => {
                let Mib(size) = device_memory.filter(|size| size.0 >= needed.max(1))?;
                Some(Gpus::from_milli((u128::from(needed) * 1000).div_ceil(size.into()) as i64))
            }
        }
    }
}

/// What each rank of a job needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub gpu: GpuNeed,
    pub cpus: Cpus,
    pub memory: Mib,
    /// Empty allows every type.
    pub gpu_types: Vec<GpuType>,
    /// It must share its node with all the job's other ranks.
    pub one_node: bool,
}

impl Demand {
    pub fn allows(&self, gpu_type: &GpuType) -> bool {
        let names_it = |allowed: &GpuType| allowed.as_str().eq_ignore_ascii_case(gpu_type.as_str());
        self.gpu_types.is_empty() || self.gpu_types.iter().any(names_it)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_range_names_its_fault() {
        assert_eq!("2..8".parse(), Sizes::new(2, 8));
        assert_eq!("4..2".parse::<Sizes>(), Err(SizeError::Backwards { min: 4, max: 2 }));
        assert_eq!("0..2".parse::<Sizes>(), Err(SizeError::Zero));
        assert_eq!("1-4".parse::<Sizes>(), Err(SizeError::Unreadable("1-4".into())));
    }

    #[test]
    fn memory_becomes_a_share_that_is_rounded_up() {
        let need = GpuNeed::Memory(Mib(6144));
        assert_eq!(need.share_of(Some(Mib(16280))), Some(Gpus::from_milli(378)));
        assert_eq!(need.share_of(Some(Mib(4096))), None);
        assert_eq!(need.share_of(None), None);
    }
}
