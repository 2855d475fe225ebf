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

#[test]
fn a_history_is_compared_with_what_really_happened_and_says_when_there_is_little_to_gain() {
    let ebbtide = Instance::new();
    let prices = (0..72).map(|hour| {
        let price = if hour % 24 < 12 { 300 + hour } else { 50 + hour };
        format!("2026-03-{:02}T{:02}:00:00Z,{price}\n", 2 + hour / 24, hour % 24)
    });
    ebbtide.write("prices.csv", &format!("start,EUR/MWh\n{}", prices.collect::<String>()));
    let what_if = |began: u32, factor: u32| {
        ebbtide.write(
            "site.toml",
            &format!(
                "start = 2026-03-02T00:00:00Z
                 nodes = [{{ gpu_type = 'a100', count = 2, gpus = 4, idle_w = 60, host_w = 600, \
                             wake_s = 300, sleep_after_s = 600 }}]
                 signals.price.file = 'prices.csv'
                 history = {{ file = 'sacct.txt', timezone = 'UTC', watts = 300, deadline_factor = {factor} }}"
            ),
        );
        let [start, end] = [began, began + 4].map(|hour| format!("2026-03-02T{hour:02}:00:00"));
        let row = format!("1|2026-03-02T00:00:00|{start}|{end}|gres/gpu=4");
        ebbtide.write("sacct.txt", &format!("JobID|Submit|Start|End|AllocTRES\n{row}\n"));
        (ebbtide.json("simulate site.toml"), ebbtide.ok("simulate site.toml"))
    };

    // The site's queue had it run in the cheap hours, where a simulated queue would not have.
    let (results, text) = what_if(12, 6);
    assert_eq!(results["runs"][1]["policy"], "history");
    let paid = results["runs"][1]["cost"].as_f64().unwrap();
    let expected = 1.8 * (62.0 + 63.0 + 64.0 + 65.0) + 0.84 * (311.0 / 12.0 + 66.0 / 6.0);
    assert!((paid - expected / 1000.0).abs() < 1e-9, "{results}");
    assert!(text.contains("what really happened") && text.contains("little to gain"), "{text}");
    // The twelve dear hours through which it waited count too.
    assert_eq!(results["what_if"]["occupancy"], 4.0 * 4.0 / (8.0 * 16.0));
    assert_eq!(results["what_if"]["price_deciles"], serde_json::json!([63.0, 310.0]));

    ebbtide.write("hurried.toml", &ebbtide.read("site.toml").replace(", deadline_factor = 6", ""));
    let text = ebbtide.ok("simulate hurried.toml");
    assert!(text.contains("MORE than") && text.contains("Set `deadline_factor`"), "{text}");
    assert!(!text.contains("little to gain"), "{text}");

    let (results, text) = what_if(0, 6);
    assert!(results["what_if"]["saved_share"].as_f64() > Some(0.7), "{results}");
    assert!(!text.contains("little to gain"), "{text}");
    // So do the cheap ones after the history's end, to which it was moved.
    assert!(results["what_if"]["price_deciles"][0].as_f64() < Some(100.0), "{results}");

    let flat = (0..24).map(|hour| format!("2026-03-02T{hour:02}:00:00Z,80\n"));
    ebbtide.write("prices.csv", &format!("start,EUR/MWh\n{}", flat.collect::<String>()));
    let (_, text) = what_if(0, 2);
    assert!(text.contains("a MWh cost 80."), "{text}");
}
