//! The manager's time.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use ebbtide_scheduler::{Instant, Span};

/// The wall clock is read once. A step of it must not make every node look lost.
static START: LazyLock<(Instant, std::time::Instant)> =
    LazyLock::new(|| (jiff::Timestamp::now().into(), std::time::Instant::now()));

pub fn now() -> Instant {
    START.0 + Span::from(START.1.elapsed())
}

pub fn instant(time: SystemTime) -> Instant {
    Instant::EPOCH + Span::from(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub async fn sleep_until(when: Instant) {
    let far_enough = Span::from_hours(24);
    tokio::time::sleep(Duration::from((when - now()).min(far_enough))).await;
}
