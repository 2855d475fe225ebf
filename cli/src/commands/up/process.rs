//! Running a child until it ends or should, and pacing its restarts.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::process::Command;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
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
pub struct BackOff {
    /// Short runs in a row.
    failures: u32,
}

impl BackOff {
    /// How long to wait before restarting a child that was `started` then and has just ended.
    pub fn delay(&mut self, started: Instant) -> Duration {
        if started.elapsed() >= HEALTHY_RUN {
            self.failures = 0;
        }
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        delay.min(LONGEST_DELAY)
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_slow_down_to_a_limit_and_a_healthy_run_speeds_them_up_again() {
        let mut back_off = BackOff::default();
        let just_now = Instant::now() + LONGEST_DELAY;
        let delays: Vec<_> = (0..100).map(|_| back_off.delay(just_now).as_secs()).collect();
        assert_eq!((&delays[..7], delays[99]), (&[1, 2, 4, 8, 16, 30, 30][..], 30));
        assert_eq!(back_off.delay(Instant::now() - HEALTHY_RUN), FIRST_DELAY);
    }
}
