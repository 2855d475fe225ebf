//! The cluster's state machine in a storm: messages are lost, late and repeated, links are cut,
//! and workers, agents and the manager die. A manager comes back from its stored records alone.
//!
//! Throughout, no device has two workers and no job trains in two generations. Once the storm is
//! over, every job ends, and one that succeeded has really done its steps.

mod agent;
mod manager;
mod network;
mod training;
mod world;

use world::World;

fn weather(seeds: impl Iterator<Item = u64>) {
    let failures: Vec<_> = seeds
        .filter_map(|seed| Some(format!("seed {seed}: {}", World::new(seed).run().err()?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn no_storm_double_books_a_gpu_runs_a_job_twice_or_strands_it() {
    weather(0..200);
}

#[test]
fn newcomers_do_not_start_from_a_checkpoint_while_a_silent_member_trains_on() {
    weather([450, 705].into_iter());
}

#[test]
#[ignore = "long"]
fn nor_does_any_of_a_thousand() {
    weather(200..1000);
}
