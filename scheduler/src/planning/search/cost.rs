//! The one cost by which all plans are compared.

use std::cmp::Ordering;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

/// A smaller excess over the ceiling must be smaller by this share to justify a change by itself.
const MIN_EXCESS_GAIN: f64 = 0.03;

/// With no weight at all, a job would save money by never running.
const MIN_TARDINESS_WEIGHT: f64 = 1e-9;

/// Compared lexicographically: each field ranks strictly above those after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Cost {
    /// Promised deadlines that are missed.
    pub broken: f64,
    /// Seconds by which promised jobs end too late, their slack included.
    pub late: f64,
    /// GPU seconds above the admin's ceiling.
    pub excess: f64,
    /// Weighted seconds by which jobs miss deadlines that were not promised.
    pub tardy: f64,
    /// Jobs that a restriction pauses altogether.
    pub halted: f64,
    /// Weighted seconds of completion time; with a signal, only those beyond the slowdown limit.
    pub delay: f64,
    /// What the energy costs, plus the shadow prices and the switching costs.
    pub money: f64,
}

impl Cost {
    fn ranks(self) -> [f64; 7] {
        [self.broken, self.late, self.excess, self.tardy, self.halted, self.delay, self.money]
    }

    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            broken: combine(self.broken, other.broken),
            late: combine(self.late, other.late),
            excess: combine(self.excess, other.excess),
            tardy: combine(self.tardy, other.tardy),
            halted: combine(self.halted, other.halted),
            delay: combine(self.delay, other.delay),
            money: combine(self.money, other.money),
        }
    }

    pub fn order(&self, other: &Self) -> Ordering {
        self.partial_cmp(other).unwrap_or(Ordering::Equal)
    }

    /// Whether this is lower than `incumbent` by more than floating-point error.
    pub fn beats(self, incumbent: Self) -> bool {
        let slightly_less = incumbent.excess * (1.0 - MIN_EXCESS_GAIN)..incumbent.excess;
        let excess =
            if slightly_less.contains(&self.excess) { incumbent.excess } else { self.excess };
        let mut pairs = Self { excess, ..self }.ranks().into_iter().zip(incumbent.ranks());
        let decisive = pairs.find(|(new, old)| (new - old).abs() > 1e-12 * old.abs());
        decisive.is_some_and(|(new, old)| new < old)
    }

    pub fn misses_a_deadline(self) -> bool {
        self.broken > 0.0 || self.late > 0.0 || self.tardy > 0.0
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

/// The kind of deadline that a job has, which decides the field of [`Cost`] that its lateness
/// counts in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeadlineClass {
    Promise,
    /// A deadline for a job of unknown length: it is late from the start. Its urgency is below 1.
    AtOnce(f64),
    /// A deadline that was not promised, and the finite weight of its tardiness if one is set.
    Deadline(Option<f64>),
    /// The limit on slowing a job to save money.
    Slowdown,
    None,
}

impl DeadlineClass {
    pub fn may_exceed_ceiling(self) -> bool {
        matches!(self, Self::Promise | Self::AtOnce(_))
    }

    pub fn is_deadline(self) -> bool {
        !matches!(self, Self::Slowdown | Self::None)
    }

    /// The cost of ending `seconds` after the job was due.
    pub fn overdue(self, seconds: f64, weight: f64) -> Cost {
        let none = Cost::default();
        match self {
            Self::Promise => Cost { late: seconds, ..none },
            Self::AtOnce(urgency) => Cost { late: urgency * seconds, ..none },
            Self::Deadline(None) => Cost { tardy: weight * seconds, ..none },
            Self::Deadline(Some(factor)) => {
                Cost { delay: factor.max(MIN_TARDINESS_WEIGHT) * weight * seconds, ..none }
            }
            Self::Slowdown => Cost { delay: weight * seconds, ..none },
            Self::None => none,
        }
    }
}
