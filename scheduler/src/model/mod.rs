//! The words that all parts share.

mod job;
mod signal;
mod steps;
mod time;
mod units;

pub use job::{Demand, GpuNeed, JobId, Resize, SizeError, Sizes};
pub use signal::{Interval, Signal, SignalError, SignalKind, SignalUnit};
pub use steps::Steps;
pub use time::{Instant, Span, SpanError};
pub use units::{Cpus, GpuType, Gpus, Mib, Watts};
