//! `ebbtide plan` and `ebbtide report`, against a running manager.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, SystemTime};

use ebbtide_scheduler::{Instant, Span};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::instance::{Instance, eventually};

const CONFIG: &str = "[network]\ninterface = 'lo'\n[agent]\ncpu_slots = 2\nreport_interval = '1s'\n\
                      [gpus.cpu]\nwatts = 300\nidle_watts = 50\n[budget]\nfees = 20\npue = 1.5\n";

/// An instance that has these hourly prices, from the start of this hour.
fn with_prices(prices: &[u32]) -> Instance {
    let mut instance = Instance::new();
    instance.write("ebbtide.toml", CONFIG);
    instance.up();
    let now = Instant::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap().into();
    let row = |(hour, price)| {
        format!("{},{price}\n", now.floor(Span::from_hours(1)) + Span::from_hours(hour))
    };
    let rows: String = (0..).zip(prices).map(row).collect();
    instance.write("prices.csv", &format!("start_utc,price_eur_per_mwh\n{rows}"));
    instance.ok("signal add prices.csv");
    instance
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 1e-9 * expected, "{actual} != {expected}");
}

#[test]
fn the_plan_puts_a_patient_job_into_the_cheap_hours_and_labels_its_estimates() {
    let instance = with_prices(&[500, 500, 500, 10, 10, 10, 500, 500, 500, 500]);
    instance.submit("--duration 1h --deadline 8h", "sleep 600");
    let plan = eventually("the job is planned for the cheap hours", || {
        let plan = instance.json("plan");
        let steps = plan["price"].as_array().unwrap();
        let cheap = steps.iter().find(|step| step["value"] == 10).unwrap();
        let stretch = &plan["jobs"][0]["planned"][0];
        let [start, end] = ["start", "end"].map(|key| (stretch[key].as_str(), cheap[key].as_str()));
        (start.0 >= start.1 && end.0 <= end.1).then(|| plan.clone())
    });
    assert_eq!(plan["price"][0]["estimated"], false);
    assert_eq!(plan["price"].as_array().unwrap().last().unwrap()["estimated"], true);
    let drawing = instance.ok("plan");
    assert!(drawing.contains("EUR/MWh (░ is estimated)") && drawing.contains("1━"), "{drawing}");
    instance.fails("plan --until 2020-01-01", 2, &["in the past"]);
}

#[test]
fn the_report_adds_up_across_a_restart_and_keeps_names_as_text() {
    let mut instance = with_prices(&[80; 4]);
    let run_job = |instance: &Instance| {
        let id = instance.submit("--name '=1+1<b>' --project fusion", "sleep 600");
        let report = eventually("the job has used energy", || {
            let report = instance.json("report");
            (report["jobs"][id as usize - 1]["kwh"].as_f64() > Some(0.0)).then_some(report)
        });
        instance.ok(&format!("cancel {id}"));
        number(&report["total"]["kwh"])
    };
    let before = run_job(&instance);
    instance.down();
    instance.up();
    assert!(run_job(&instance) > before);

    let report = instance.json("report --by hour --html report.html");
    let sum = |rows: &Value, path| -> f64 {
        rows.as_array().unwrap().iter().map(|row| number(row.pointer(path).unwrap())).sum()
    };
    let total = number(&report["total"]["kwh"]);
    assert_close(sum(&report["jobs"], "/kwh") + number(&report["idle"]["kwh"]), total);
    assert_close(sum(&report["periods"], "/total/kwh"), total);
    for job in report["jobs"].as_array().unwrap() {
        assert_close(number(&job["estimated_kwh"]), 0.3 * number(&job["gpu_hours"]));
        assert_close(number(&job["cost"]), number(&job["kwh"]) * 1.5 * (80.0 + 20.0) / 1000.0);
        assert_eq!(job["co2_kg"], Value::Null);
    }
    assert_close(sum(&report["projects"], "/kwh"), sum(&report["jobs"], "/kwh"));
    assert!(instance.ok("report --by project --csv").contains("\nfusion,2,"));
    assert!(instance.ok("report --csv").contains("\n1,'=1+1<b>,"));
    let page = instance.read("report.html");
    assert!(page.contains("=1+1") && !page.contains("=1+1<b>"));
    instance.fails("report --from 1h --until 2h", 2, &["move --from"]);
}

/// What a simulated V100 draws for a job.
const BUSY_WATTS: f64 = 177.0;

#[test]
fn a_job_has_its_energy_whenever_the_manager_crashes() {
    let ebbtide = Instance::running();
    let mut agent = ebbtide.background("agent --node gpus --simulate v100:4", "agent.log");
    eventually("it has joined", || ebbtide.ok("nodes").contains("v100").then_some(()));
    let seconds = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let mut jobs = Vec::new();
    let mut start = |name: &'static str| {
        let script = format!(
            "date +%s.%N > {name}; until test -e end-{name}; do sleep 0.05; done; \
             date +%s.%N >> {name}"
        );
        jobs.push((name, seconds(), ebbtide.submit("--gpu-type v100", &script)));
    };
    let mut ended_by = HashMap::new();
    let mut end = |name: &'static str| {
        eventually("it has begun", || ebbtide.read(name).ends_with('\n').then_some(()));
        thread::sleep(Duration::from_secs(2));
        ebbtide.write(&format!("end-{name}"), "");
        let ended = || ebbtide.read("agent.log").matches("ended").count() > ended_by.len();
        eventually("the agent has seen it end", || ended().then_some(()));
        ended_by.insert(name, seconds());
    };

    ["before", "during", "after"].into_iter().for_each(&mut start);
    eventually("the status has readings", || {
        ebbtide.ok("status").contains(" W simulated").then_some(())
    });
    assert!(ebbtide.ok("nodes").contains("0/4 CPU slots"));
    end("before");
    start("just-begun");
    eventually("it has begun", || ebbtide.path("just-begun").exists().then_some(()));
    // Stopped, it commits nothing more, and is not replaced yet.
    kill(ebbtide.running_as("manager")[0], Signal::SIGSTOP).unwrap();
    end("during");
    end("just-begun");
    thread::sleep(Duration::from_secs(5));
    ebbtide.kill_manager();
    ebbtide.job_once(2, "state", "succeeded");
    end("after");
    ebbtide.ok("wait 1 2 3 4");

    let report = ebbtide.json("report");
    for (name, submitted, id) in jobs {
        let own: Vec<f64> = ebbtide.read(name).lines().map(|at| at.parse().unwrap()).collect();
        let booked = number(&report["jobs"][id as usize - 1]["measured_kwh"]) * 3.6e6 / BUSY_WATTS;
        let allowed = 0.98 * (own[1] - own[0])..1.02 * (ended_by[name] - submitted);
        assert!(allowed.contains(&booked), "`{name}` has {booked} s, and ran for {allowed:?}");
    }
    agent.kill().unwrap();
    agent.wait().unwrap();
}

#[test]
fn a_late_file_prices_the_past_and_a_withdrawn_one_leaves_no_trace() {
    let mut instance = Instance::new();
    instance.write("ebbtide.toml", CONFIG);
    instance.up();
    instance.submit("--gpus 2", "sleep 1");
    instance.submit("", "sleep 1");
    instance.ok("wait 1 2");
    let now = Instant::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap().into();
    for (name, unit, price) in [("wrong", "SEK", 900), ("right", "EUR", 80), ("odd", "EUR", 80_000)]
    {
        let hours = (-1..3).map(|hour| now.floor(Span::from_hours(1)) + Span::from_hours(hour));
        let rows: String = hours.map(|start| format!("{start},{price}\n")).collect();
        instance.write(&format!("{name}.csv"), &format!("start,{unit}/MWh\n{rows}"));
    }
    // What a MWh has cost, in each figure of the report.
    let assert_priced_at = |instance: &Instance, price: f64| {
        let report = instance.json("report");
        let sides = ["this_run", "baseline"].map(|side| &report["first_come_first_served"][side]);
        let lines = [&report["total"], &report["idle"], &report["jobs"][0], &report["jobs"][1]];
        for line in lines.into_iter().chain(sides).filter(|line| line["kwh"] != 0.0) {
            assert_close(
                number(&line["cost"]),
                number(&line["kwh"]) * 1.5 * (price + 20.0) / 1000.0,
            );
        }
        report["jobs"].clone()
    };
    let unpriced = instance.json("report")["jobs"].clone();
    assert_eq!(unpriced[0]["cost"], Value::Null);
    instance.ok("signal add right.csv");
    let right_alone = assert_priced_at(&instance, 80.0);
    instance.ok("signal remove right.csv");
    assert_eq!(instance.json("report")["jobs"], unpriced);

    instance.ok("signal add wrong.csv");
    assert_priced_at(&instance, 900.0);
    instance.fails("signal add right.csv", 1, &["one currency", "signal remove"]);
    instance.ok("signal remove wrong.csv");
    instance.ok("signal add right.csv");
    assert_eq!(assert_priced_at(&instance, 80.0), right_alone);

    instance.fails("signal add odd.csv", 0, &["held back", "implausible"]);
    assert_priced_at(&instance, 80.0);
    for command in ["status", "events", "doctor"] {
        let shown = instance.run(command);
        let shown = String::from_utf8([shown.stdout, shown.stderr].concat()).unwrap();
        assert!(shown.contains("values of odd.csv are held back"), "{command}: {shown}");
    }
    instance.ok("signal confirm odd.csv");
    assert_priced_at(&instance, 80_000.0);
    instance.ok("signal remove odd.csv");
    instance.down();
    assert_eq!(assert_priced_at(&instance, 80.0), right_alone);
}

#[test]
fn the_report_shows_each_limit_with_its_source_against_the_draw() {
    let instance = with_prices(&[80; 4]);
    instance.write("state/signals/grid.toml", "[[restrictions]]\npower = '500W'\n");
    eventually("it is read", || instance.ok("restrict list").contains("grid.toml").then_some(()));
    instance.ok("restrict --gpus 1 --until lifted");
    instance.ok(&format!("wait {}", instance.submit("", "sleep 1")));
    instance.ok("restrict lift 2");

    let report = instance.json("report");
    let figures = |at: usize| {
        ["file", "unit", "limit", "peak", "seconds_above"]
            .map(|it| report["restrictions"][at][it].to_string())
    };
    assert_eq!(figures(0), ["\"grid.toml\"", "\"watts\"", "500.0", "350.0", "0.0"]);
    assert_eq!(figures(1), ["null", "\"gpus\"", "1.0", "1.0", "0.0"]);
    assert!(instance.ok("report").contains("350 W (estimate)"));
}

#[test]
fn adding_and_removing_a_file_say_what_is_then_in_force() {
    let ebbtide = Instance::running();
    let add = |name: &str, values: &[f64]| {
        let row = |(hour, value)| format!("2026-01-01T0{hour}:00Z,{value}\n");
        let rows: String = values.iter().enumerate().map(row).collect();
        ebbtide.write(name, &format!("time,EUR/MWh\n{rows}"));
        ebbtide.ok(&format!("signal add {name}"))
    };
    let small = add("small.csv", &[0.08, 0.09]);
    assert!(small.starts_with("Nothing is put in force") && small.contains("all held"), "{small}");
    let early = add("early.csv", &[50.0, 60.0, 70.0, 0.0, 0.0, 0.0, 0.0]);
    assert!(early.starts_with("Added") && early.contains("4 of them held back"), "{early}");
    assert!(!add("wrong.csv", &[400.0, 500.0]).contains("held back"));
    let back = ebbtide.json("signal remove wrong.csv")["sources"].take();
    assert_eq!([&back[0]["file"], &back[0]["end"]], ["early.csv", "2026-01-01T02:00:00Z"]);
    assert!(ebbtide.ok("signal remove early.csv").contains("No file gives values for its time"));
}

#[test]
fn a_nodes_meter_gives_the_report_its_hosts_and_a_limit_on_whole_nodes_its_proof() {
    let mut instance = Instance::new();
    let metered = "[agent]\nnode_power_command = ['sh', '-c', 'cat $0', 'METER']";
    let metered = metered.replace("METER", &instance.path("meter").display().to_string());
    instance.write("ebbtide.toml", &CONFIG.replace("[agent]", &metered));
    instance.up();
    let status = || instance.json("status");
    eventually("it warns", || {
        status()["warnings"].to_string().contains("No such file").then_some(())
    });
    instance.write("meter", "60 W\n");
    eventually("it warns of a meter that cannot include the GPUs", || {
        status()["warnings"].to_string().contains("no more watts than the GPUs draw").then_some(())
    });
    instance.write("meter", "900 W 1700000000123456 us\n");
    eventually("it reads", || (status()["estimated_host_watts"] == 800.0).then_some(()));
    assert_eq!(status()["warnings"].to_string().find("node_power_command"), None);

    instance.ok("restrict --site-power 5kW --until lifted");
    instance.ok(&format!("wait {}", instance.submit("", "sleep 2")));
    let report = instance.json("report");
    let limit = &report["restrictions"][0];
    assert_eq!((&limit["unit"], &limit["peak"]), (&"site_watts".into(), &900.0.into()));
    // One of two slots, which is assumed to draw 300 W beside the other's 50.
    let job = &report["jobs"][0];
    assert_close(number(&job["host_kwh"]), number(&job["gpu_hours"]) * (0.900 - 0.350) / 2.0);
    assert_close(
        number(&report["node_hours"]["held"]) * 2.0,
        number(&report["total"]["gpu_hours"]),
    );
}

#[test]
fn a_pause_for_down_in_a_dear_spell_is_no_saving() {
    let mut instance = Instance::new();
    instance.write(
        "ebbtide.toml",
        &CONFIG.replace("[budget]", "[jobs]\nrestart_cost = '0s'\n[budget]"),
    );
    instance.up();
    let now = || Instant::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap().into();
    let script = "echo >> starts; until test -e end; do sleep 0.05; done";
    let id = instance.submit("--gpus 2 --resize restart", script);
    eventually("it runs", || (instance.read("starts").len() == 2).then_some(()));
    instance.down();
    let dear_from = now().floor(Span::from_secs(1)) + Span::from_secs(1);
    let dear_until = dear_from + Span::from_secs(4);
    thread::sleep((dear_until - now()).into());
    instance.up();
    eventually("it runs again", || (instance.read("starts").len() == 4).then_some(()));
    thread::sleep(Duration::from_secs(4));
    instance.write("end", "");
    instance.ok(&format!("wait {id}"));

    let hour = Span::from_hours(1);
    let rows = [
        (dear_from - hour, dear_from, 0),
        (dear_from, dear_until, 4000),
        (dear_until, dear_until + hour, 0),
    ];
    let rows = rows.map(|(start, end, price)| format!("{start},{end},{price}\n")).concat();
    instance.write("prices.csv", &format!("start,end,EUR/MWh\n{rows}"));
    instance.ok("signal add --confirm prices.csv");
    let report = instance.json("report");
    let baseline = &report["first_come_first_served"]["baseline"];
    // Had it run through the spell, most of its energy would cost 6 a kWh.
    assert!(number(&baseline["cost"]) / number(&baseline["kwh"]) < 0.031, "{report}");
}

#[test]
fn a_node_that_was_started_by_hand_is_not_charged_for_waking_or_lingering() {
    let mut instance = Instance::new();
    let sleeping = "wake = '5m'\nsleep_after = '10m'\nhost_watts = 600\n[budget]";
    instance.write("ebbtide.toml", &CONFIG.replace("[budget]", sleeping));
    instance.up();
    instance.ok("restrict --site-power 1200W --until lifted");
    let restricted = || instance.ok("status");
    eventually("the GPUs' part is labelled", || {
        restricted().contains("1200 W for whole nodes, which leaves 600 W for GPUs").then_some(())
    });
    instance.ok(&format!("wait {}", instance.submit("", "sleep 2")));
    let report = instance.json("report");
    assert_eq!(report["node_hours"]["awake"], report["node_hours"]["held"]);
    assert_eq!(report["restrictions"][0]["peak"], 600.0 + 300.0 + 50.0);

    instance.ok("restrict --power 500W --until lifted");
    eventually("a limit of their own is not", || {
        restricted().contains("500 W for GPUs and 1200 W for whole nodes").then_some(())
    });
}
