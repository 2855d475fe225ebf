//! The cluster's state machine in a storm: messages are lost, late and repeated, links are cut,
//! agents and shims stall, and workers, agents and the manager die. A manager comes back from what
//! it stored alone.
//!
//! Throughout, no device has two workers and no job trains in two generations. Once the storm is
//! over, every job ends, and one that succeeded has really done its steps.

mod agent;
mod manager;
mod network;
mod training;
mod world;

use agent::Flaw;
use world::World;

#[test]
fn no_storm_double_books_a_gpu_runs_a_job_twice_or_strands_it() {
    let failures: Vec<_> = (0..1000)
        .filter_map(|seed| Some(format!("seed {seed}: {}", World::new(seed, None).run().err()?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_job_runs_twice_in_some_storm_unless_agent_and_shim_each_cover_for_the_other() {
    for flaw in [Flaw::ShimIgnoresGrace, Flaw::AgentTrustsShim] {
        let mut faults = (0..1000).filter_map(|seed| World::new(seed, Some(flaw)).run().err());
        assert!(faults.any(|fault| fault.contains("are alive together")), "{flaw:?}");
    }
}
