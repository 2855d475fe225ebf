//! Drives a real manager over gRPC on loopback: `cargo bench --bench scale [-- NODES...]`.

mod idle;
mod light_agent;
mod load;
mod program;

use std::time::Duration;

use itertools::Itertools;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let mut sizes = std::env::args().filter_map(|argument| argument.parse().ok()).collect_vec();
    if sizes.is_empty() {
        idle::measure().await?;
        sizes = vec![100, 1000];
    }
    for nodes in sizes {
        load::measure(nodes).await?;
    }
    Ok(())
}

/// In milliseconds.
fn percentile(samples: &[Duration], percent: usize) -> f64 {
    let index = (samples.len() * percent / 100).min(samples.len().saturating_sub(1));
    samples.iter().sorted().nth(index).map_or(f64::NAN, |sample| sample.as_secs_f64() * 1e3)
}
