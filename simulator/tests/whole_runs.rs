//! What holds of every simulation, tried on generated scenarios.

use std::fs;
use std::path::Path;

use ebbtide_scheduler::planning::Segment;
use ebbtide_scheduler::{Instant, Span, Watts};
use ebbtide_simulator::{
    JobOutcome, NodeFailures, Options, Outcome, PolicyChoice, Recipe, Scenario, Summary, simulate,
};

/// Seeds for each property; the long run takes more.
const SEEDS: u64 = 4;

/// Small and crowded. The seed's bits choose the features.
fn recipe(seed: u64) -> Recipe {
    Recipe {
        seed,
        jobs: 14,
        nodes_per_type: 1,
        arrival_hours: 20,
        typical_hours: 2.0,
        largest_size: 4,
        rigid_share: 0.25,
        deadline_share: 0.7,
        decline: seed & 1 == 1,
        priced: seed & 2 == 0,
        restricted: seed & 4 == 0,
    }
}

fn generate(recipe: Recipe) -> Scenario {
    let folder = tempfile::tempdir().expect("a folder");
    recipe.write(folder.path()).expect("room to write");
    Scenario::load(&folder.path().join("scenario.toml")).expect("a valid scenario")
}

fn run(scenario: &Scenario, options: &Options) -> Outcome {
    simulate(scenario, options).expect("a run to the end")
}

fn by(policy: PolicyChoice) -> Options {
    Options { policy, ..Options::default() }
}

fn troubled(seed: u64) -> Options {
    let failures =
        NodeFailures { mean_uptime: Span::from_hours(12), downtime: Span::from_hours(1) };
    Options { estimate_error: 0.2, failures: Some(failures), seed, ..Options::default() }
}

/// Each job's segments, as far as they lie before `cut`.
fn before(outcome: &Outcome, cut: Instant) -> Vec<Vec<Segment>> {
    let clip = |segment: &Segment| Segment { end: segment.end.min(cut), ..segment.clone() };
    let early =
        |job: &JobOutcome| job.segments.iter().filter(|s| s.start < cut).map(clip).collect();
    outcome.jobs.iter().map(early).filter(|early: &Vec<_>| !early.is_empty()).collect()
}

fn assert_within_limits(scenario: &Scenario, outcome: &Outcome, seed: u64) {
    let draws = || outcome.jobs.iter().flat_map(|job| &job.draws);
    let openings = scenario.restrictions.iter().map(|limit| limit.from);
    for at in draws().map(|draw| draw.start).chain(openings) {
        let held = || draws().filter(|draw| (draw.start..draw.end).contains(&at));
        for (gpu_type, capacity) in scenario.capacity() {
            let of_type = held().filter(|draw| draw.allotment.gpu_type == gpu_type);
            let taken: u32 = of_type.map(|draw| draw.allotment.size).sum();
            assert!(taken <= capacity, "seed {seed}: {taken} {gpu_type} at {at}");
        }
        let above_idle = held().map(|draw| {
            let idle = scenario.idle(&draw.allotment.gpu_type) * draw.allotment.size.into();
            draw.watts.expect("generated profiles have watts") - idle
        });
        let watts = scenario.idle_total() + above_idle.sum::<Watts>();
        for limit in scenario.restrictions.iter().filter(|it| (it.from..it.until).contains(&at)) {
            assert!(watts <= limit.max, "seed {seed}: {watts} at {at}");
        }
    }
}

fn assert_sound(seed: u64, policy: PolicyChoice) {
    let scenario = generate(recipe(seed));
    let outcome = run(&scenario, &by(policy));
    assert_within_limits(&scenario, &outcome, seed);
    for (job, outcome) in scenario.jobs.iter().zip(&outcome.jobs).filter(|(_, it)| !it.declined) {
        let context = format!("seed {seed}, {policy}, job {}", job.name);
        let replayed = JobOutcome::replayed(job, outcome.segments.clone());
        assert_eq!(
            replayed.finish,
            Some(outcome.segments.last().expect(&context).end),
            "{context}"
        );
        assert!(outcome.segments[0].start >= job.submit, "{context}");
        assert!(outcome.segments.is_sorted_by(|a, b| a.end <= b.start), "{context}");
        assert!(!job.rigid || outcome.segments.len() == 1, "{context}");
        assert!(!outcome.promised || outcome.finish <= job.deadline, "{context}");
    }
}

#[test]
fn with_exact_profiles_all_work_is_done_within_every_limit_and_promise() {
    for seed in 0..2 * SEEDS {
        assert_sound(seed, PolicyChoice::Search);
    }
}

#[test]
#[ignore = "long"]
fn that_also_holds_for_many_more_seeds() {
    for seed in 2 * SEEDS..200 {
        assert_sound(seed, PolicyChoice::Search);
    }
}

#[test]
fn the_queue_baselines_are_sound_too() {
    for seed in 0..2 * SEEDS {
        for policy in [PolicyChoice::Fifo, PolicyChoice::Edf, PolicyChoice::Sjf] {
            assert_sound(seed, policy);
        }
    }
}

#[test]
fn a_restriction_without_notice_is_kept_too() {
    for seed in 0..4 {
        let mut scenario = generate(recipe(seed));
        for limit in &mut scenario.restrictions {
            (limit.announced, limit.max) = (limit.from, limit.max * 0.5);
        }
        for policy in [PolicyChoice::Search, PolicyChoice::Fifo] {
            let outcome = run(&scenario, &by(policy));
            assert_within_limits(&scenario, &outcome, seed);
            assert_eq!(Summary::of(&scenario, &outcome).unfinished, 0, "seed {seed}");
        }
    }
}

#[test]
fn errors_and_failures_cost_time_but_every_job_ends_and_a_seed_gives_one_result() {
    for seed in 1..SEEDS {
        let scenario = generate(recipe(seed));
        let outcome = run(&scenario, &troubled(seed));
        assert_within_limits(&scenario, &outcome, seed);
        assert_eq!(Summary::of(&scenario, &outcome).unfinished, 0, "seed {seed}");
        assert_eq!(outcome, run(&scenario, &troubled(seed)), "seed {seed}");
    }
    let scenario = generate(recipe(2));
    let gpu_hours = |options| Summary::of(&scenario, &run(&scenario, &options)).gpu_hours;
    let fifo = |seed| Options { policy: PolicyChoice::Fifo, ..troubled(seed) };
    assert_ne!(gpu_hours(fifo(1)), gpu_hours(fifo(2)));
}

#[test]
fn with_speeds_a_fifth_off_most_promises_are_still_made_and_all_are_kept() {
    let (mut exact, mut made, mut broken) = (0, 0, 0);
    for seed in 0..SEEDS {
        let scenario = generate(Recipe { priced: false, nodes_per_type: 2, ..recipe(seed) });
        exact += Summary::of(&scenario, &run(&scenario, &Options::default())).promised;
        let options = Options { estimate_error: 0.2, seed, ..Options::default() };
        let summary = Summary::of(&scenario, &run(&scenario, &options));
        (made, broken) = (made + summary.promised, broken + summary.promises_broken);
    }
    assert!(broken == 0 && made * 5 >= exact * 4 && made > 0, "{broken} of {made}, {exact} exact");
}

#[test]
fn later_arrivals_and_announcements_leave_the_earlier_schedule_unchanged() {
    for seed in 0..SEEDS {
        let mut scenario = generate(recipe(seed));
        let cut = scenario.jobs[8].submit;
        scenario.restrictions.iter_mut().for_each(|limit| limit.announced = cut.min(limit.from));
        let whole = run(&scenario, &Options::default());
        scenario.jobs.retain(|job| job.submit < cut);
        scenario.restrictions.retain(|limit| limit.announced < cut);
        let early = run(&scenario, &Options::default());
        assert!(!before(&whole, cut).is_empty());
        assert_eq!(before(&early, cut), before(&whole, cut), "seed {seed}");
    }
}

#[test]
fn hydra_meets_more_deadlines_than_shortest_first_and_ends_sooner_than_earliest_deadline() {
    let scenario = generate(Recipe { jobs: 60, ..Recipe::EXAMPLES[2].1 });
    let [hydra, sjf, edf] = [PolicyChoice::Hydra, PolicyChoice::Sjf, PolicyChoice::Edf]
        .map(|policy| Summary::of(&scenario, &run(&scenario, &by(policy))));
    assert_eq!(hydra.unfinished, 0);
    assert!(hydra.tardiness_s < sjf.tardiness_s && hydra.mean_completion_s < edf.mean_completion_s);
    assert!(simulate(&generate(recipe(0)), &by(PolicyChoice::Hydra)).is_err());
}

#[test]
fn the_example_scenarios_are_what_the_generator_writes() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/scenarios");
    for (name, recipe) in Recipe::EXAMPLES {
        let folder = tempfile::tempdir().unwrap();
        recipe.write(folder.path()).unwrap();
        for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
            let committed = examples.join(name).join(file.file_name());
            assert!(
                fs::read(file.path()).unwrap() == fs::read(&committed).unwrap(),
                "{committed:?}"
            );
        }
    }
}
