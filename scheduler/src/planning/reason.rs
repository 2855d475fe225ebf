//! Why a job has the size that it has now, as data and in plain words.

use std::fmt;

use crate::{Instant, Span};

/// Times are counted from the instant at which the reason was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It runs at its largest size, which is also its fastest.
    Fastest,
    /// It could have more GPUs, but would be no faster on them.
    MoreWouldNotHelp,
    ResizeNotWorthIt,
    /// It runs, and cannot be resized.
    Rigid,
    /// It has a deadline, and nothing says how long it is.
    UnknownLength,
    /// It has fewer GPUs than it could use, or none.
    HeldBack {
        by: Obstacle,
        running: bool,
        changes_in: Option<Span>,
    },
    /// The GPUs that are free would not let it end sooner than those that it waits for.
    AwaitingBetterGpus {
        starts_in: Span,
    },
    /// Its last workers have yet to stop, or its devices to come free.
    NotYetFree {
        starts_in: Span,
    },
    /// It waits or runs small until power is cheaper.
    DearPower {
        running: bool,
        cheaper_in: Span,
        estimated: bool,
    },
    /// Power is no dearer than it will be later.
    CheapPower {
        estimated: bool,
    },
    /// It could be faster, but is in time at a size that costs less.
    Thrifty {
        estimated: bool,
    },
    /// It runs although power is dear: for its deadline, or else for the limit on its slowdown.
    CannotWait {
        deadline: Option<Instant>,
    },
    AboveCeiling,
    /// The capacity in sight does not suffice for its work.
    CannotFinish {
        running: bool,
    },
    /// No device of the cluster can run it, or it is not in the snapshot.
    NoDevices,
}

/// What keeps a job from having more GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The admin's rules.
    Ceiling,
    Restriction,
    OtherJobs,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fastest => f.write_str("no other size would finish sooner"),
            Self::MoreWouldNotHelp => f.write_str("more GPUs would not make it faster"),
            Self::ResizeNotWorthIt => {
                f.write_str("another size would gain too little to pay for the resize")
            }
            Self::Rigid => f.write_str("it is rigid, so it keeps its size until it ends"),
            Self::UnknownLength => {
                f.write_str("it has a deadline and its length is unknown, so it runs at once")
            }
            Self::HeldBack { by, running, changes_in } => {
                let more = if running { "no more GPUs" } else { "no GPUs" };
                match by {
                    Obstacle::Ceiling => write!(f, "the budget leaves {more} for it")?,
                    Obstacle::Restriction => write!(f, "a restriction leaves {more} for it")?,
                    Obstacle::OtherJobs if running => {
                        f.write_str("the GPUs that would make it faster are taken")?
                    }
                    Obstacle::OtherJobs => f.write_str("the GPUs that it could use are taken")?,
                }
                changes_in.map_or(Ok(()), |span| write!(f, " for another {}", Roughly(span)))
            }
            Self::AwaitingBetterGpus { starts_in } => {
                write!(f, "the GPUs that suit it best are its own in {}", Roughly(starts_in))
            }
            Self::NotYetFree { starts_in } => {
                write!(f, "its workers cannot be started for another {}", Roughly(starts_in))
            }
            Self::DearPower { running, cheaper_in, estimated } => {
                let does = if running { "runs small" } else { "waits" };
                write!(
                    f,
                    "power is dear now, so it {does} until it is cheaper in {}",
                    Roughly(cheaper_in)
                )?;
                caveat(f, estimated)
            }
            Self::CheapPower { estimated } => {
                f.write_str("power is cheap now, so it runs as fast as it can")?;
                caveat(f, estimated)
            }
            Self::Thrifty { estimated } => {
                f.write_str("it has time, and this size does its work for less than a faster one")?;
                caveat(f, estimated)
            }
            Self::CannotWait { deadline: Some(_) } => {
                f.write_str("power is dear now, but it has to run to keep its deadline")
            }
            Self::CannotWait { deadline: None } => f.write_str(
                "power is dear now, but waiting would slow it by more than max_slowdown allows",
            ),
            Self::AboveCeiling => f.write_str("the budget is exceeded to keep its deadline"),
            Self::CannotFinish { running: true } => f.write_str(
                "the capacity in sight ends before its work does, so it does as much as it can",
            ),
            Self::CannotFinish { running: false } => {
                f.write_str("the capacity in sight ends before it could do its work")
            }
            Self::NoDevices => f.write_str("the cluster has no devices that it can run on"),
        }
    }
}

fn caveat(f: &mut fmt::Formatter<'_>, estimated: bool) -> fmt::Result {
    f.write_str(if estimated { " (the plan rests on an estimate of the signal)" } else { "" })
}

/// A span rounded up to seconds, or to minutes if it is long.
struct Roughly(Span);

impl fmt::Display for Roughly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit_s = if self.0 < Span::from_mins(10) { 1.0 } else { 60.0 };
        Span::from_secs_f64((self.0.secs() / unit_s).ceil() * unit_s).fmt(f)
    }
}
