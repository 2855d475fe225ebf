//! `simulate`, which needs no manager.

use ebbtide_simulator::Recipe;

use crate::instance::Instance;

fn with_scenario() -> Instance {
    let ebbtide = Instance::new();
    let small = Recipe { jobs: 5, arrival_hours: 6, typical_hours: 1.0, ..Recipe::EXAMPLES[0].1 };
    small.write(ebbtide.folder()).unwrap();
    ebbtide
}

#[test]
fn a_comparison_puts_every_policy_above_the_bound_and_writes_its_files() {
    let ebbtide = with_scenario();
    let results = ebbtide.json("simulate scenario.toml --compare --schedule out.csv --html a.html");
    let runs = results["runs"].as_array().unwrap();
    let policies: Vec<_> = runs.iter().map(|run| run["policy"].as_str().unwrap()).collect();
    let energy_baselines = ["signal-blind", "carbon-scaler", "suspend-resume"];
    assert_eq!(policies, [&["ebbtide", "fifo", "edf", "sjf"][..], &energy_baselines].concat());
    assert!(runs.iter().all(|run| run["jobs"] == 5 && run["unfinished"] == 0), "{results}");
    let least = results["least_cost_with_carbon"].as_f64().unwrap();
    assert!(0.0 < least && least <= runs[0]["cost_with_carbon"].as_f64().unwrap(), "{results}");
    assert!(ebbtide.read("out.csv").starts_with("job,start_s,end_s,gpu_type,gpus\n1,"));
    assert!(ebbtide.read("a.html").contains("<svg"));
    assert!(ebbtide.ok("simulate scenario.toml --policy fifo").contains("Cost, EUR"));
}

#[test]
fn a_simulation_follows_the_rules_of_a_config_file() {
    let ebbtide = with_scenario();
    ebbtide.write("rules.toml", "[[budget.steps]]\nabove = -1000\ngpus = 4\n");
    let completion = |options: &str| {
        let results = ebbtide.json(&format!("simulate scenario.toml {options}"));
        results["runs"][0]["mean_completion_s"].as_f64().unwrap()
    };
    assert_ne!(completion("--config rules.toml"), completion(""));
}

#[test]
fn a_simulation_that_cannot_run_says_why_and_keeps_the_old_schedule() {
    let ebbtide = with_scenario();
    ebbtide.write("out.csv", "precious");
    ebbtide.fails("simulate scenario.toml --policy hydra --schedule out.csv", 1, &["one GPU"]);
    assert_eq!(ebbtide.read("out.csv"), "precious");
    ebbtide.fails("simulate scenario.toml --estimate-error 0.2", 2, &["percentage"]);
    ebbtide.write("jobs.csv", &ebbtide.read("jobs.csv").replacen("\n1,", "\n1,-", 1));
    ebbtide.fails("simulate scenario.toml", 1, &["jobs.csv:2", "submit_s"]);
}
