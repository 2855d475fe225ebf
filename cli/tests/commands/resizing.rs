//! Jobs that change their size.

use std::fs;

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::instance::{EBBTIDE, Instance, eventually};

#[test]
fn a_restart_fills_in_the_placeholders_and_exit_0_after_a_stop_is_not_success() {
    let ebbtide = Instance::running();
    let script =
        r#"trap "exit 0" USR1; echo size $0 start $1; until test -e go; do sleep 0.1; done"#;
    let options = "--gpus 1..3 --resize restart --per-node --stop-signal USR1";
    let line = format!("submit {options} -- sh -c '{script}' {{size}} {{restart_count}}");
    let id = ebbtide.json(&line)["id"].as_u64().unwrap();
    ebbtide.logs_once(id, "size 3 start 0");

    ebbtide.ok(&format!("resize {id} --gpus 2"));
    ebbtide.logs_once(id, "size 2 start 1");
    let job = ebbtide.job_once(id, "gpus", 2);
    assert_eq!((job["state"].as_str(), job["failures"].as_u64()), (Some("running"), Some(0)));

    ebbtide.write("go", "");
    ebbtide.ok(&format!("wait {id}"));
}

fn submit_worker(ebbtide: &Instance, options: &str, steps: u64, step_time: &str) -> u64 {
    let worker = format!("{EBBTIDE} demo-worker --steps {steps} --step-time {step_time}");
    ebbtide.json(&format!("submit {options} -- {worker}"))["id"].as_u64().unwrap()
}

fn checkpoint(ebbtide: &Instance, folder: &str) -> (u64, Vec<f64>) {
    let model: Value =
        serde_json::from_slice(&fs::read(ebbtide.path(folder).join("model.json")).unwrap())
            .unwrap();
    (model["step"].as_u64().unwrap(), serde_json::from_value(model["weights"].clone()).unwrap())
}

#[test]
fn a_job_learns_the_same_through_shrinking_pausing_growing_and_a_killed_worker() {
    let ebbtide = Instance::running();
    let id = submit_worker(
        &ebbtide,
        "--gpus 4 --resize in-place --checkpoint-dir resized",
        1_000_000,
        "100ms",
    );
    ebbtide.logs_once(id, "rank 3 of 4");
    ebbtide.ok(&format!("resize {id} --gpus 2"));
    ebbtide.logs_once(id, "rank 1 of 2");

    let restriction = ebbtide.json("restrict --gpus 0 --for 1h");
    ebbtide.job_once(id, "state", "paused");
    ebbtide.ok(&format!("resize {id} --gpus 3"));
    ebbtide.ok(&format!("restrict lift {}", restriction["id"]));
    assert!(!ebbtide.logs_once(id, "rank 2 of 3").contains("step 0: rank 2 of 3"));

    kill(ebbtide.running_as("demo-worker")[0], Signal::SIGKILL).unwrap();
    ebbtide.logs_once(id, "broke");
    ebbtide.ok(&format!("cancel {id}"));
    eventually("it has stopped", || ebbtide.running_as("demo-worker").is_empty().then_some(()));

    let (steps, resized) = checkpoint(&ebbtide, "resized");
    let reference =
        submit_worker(&ebbtide, "--resize in-place --checkpoint-dir alone", steps, "0s");
    ebbtide.ok(&format!("wait {reference}"));
    let (_, alone) = checkpoint(&ebbtide, "alone");
    assert!(resized.iter().zip(alone).all(|(a, b)| (a - b).abs() < 1e-9));
}
