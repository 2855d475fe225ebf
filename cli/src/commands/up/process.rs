//! Running a child until it ends or should, and pacing its restarts.

use std::io;
use std::iter::Enumerate;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::process::Command;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Doubling from 1 s.
const RESTART_DELAYS: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(30)).without_max_times();
/// A child that ran for this long was not failing to start.
const HEALTHY_RUN: Duration = Duration::from_secs(20);

/// Runs a `--supervised` command, whose input it closes at `stop`. Dropping the future kills it.
pub async fn run(command: &mut Command, stop: &CancellationToken) -> io::Result<ExitStatus> {
    // In a group of its own, so that Ctrl-C reaches the supervisor alone.
    let mut child = command.stdin(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
    let input = child.stdin.take();
    if let Some(status) = stop.run_until_cancelled(child.wait()).await {
        return status;
    }
    drop(input);
    child.wait().await
}

#[derive(Default)]
pub struct BackOff(Option<Enumerate<ExponentialBackoff>>);

impl BackOff {
    /// For a child that has just ended: its restarts since a healthy run, and the next one's delay.
    pub fn next(&mut self, started: Instant) -> (usize, Duration) {
        self.0.take_if(|_| started.elapsed() >= HEALTHY_RUN);
        self.0.get_or_insert_with(|| RESTART_DELAYS.build().enumerate()).next().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_slow_down_to_a_limit_and_a_healthy_run_speeds_them_up_again() {
        let mut back_off = BackOff::default();
        let just_now = Instant::now() + HEALTHY_RUN;
        let delays: Vec<_> = (0..100).map(|_| back_off.next(just_now).1.as_secs()).collect();
        assert_eq!((&delays[..7], delays[99]), (&[1, 2, 4, 8, 16, 30, 30][..], 30));
        assert_eq!(back_off.next(Instant::now() - HEALTHY_RUN), (0, Duration::from_secs(1)));
    }
}
