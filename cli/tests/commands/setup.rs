//! `init` and `doctor`, with shell scripts in place of Slurm's commands.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::instance::{Instance, eventually};

/// A shell writes the script. If this process did, a test that forks meanwhile would inherit the
/// open file, and a file that is open for writing cannot be run.
fn pretend(ebbtide: &Instance, tool: &str, script: &str) {
    let install =
        r#"mkdir -p bin && printf '#!/bin/sh\n%s\n' "$1" > "bin/$0" && chmod +x "bin/$0""#;
    let mut shell = Command::new("sh");
    assert!(
        shell
            .args(["-c", install, tool, script])
            .current_dir(ebbtide.folder())
            .status()
            .unwrap()
            .success()
    );
}

const SINFO: &str = "echo 'cpu*|up|infinite|9|(null)'; echo 'gpu|up|12:00:00|6|gpu:a100:4'";

#[test]
fn init_writes_a_script_for_the_gpu_partition_and_overwrites_nothing() {
    let ebbtide = Instance::new();
    pretend(&ebbtide, "sinfo", SINFO);
    pretend(&ebbtide, "sbatch", "echo 'Invalid account' >&2; exit 1");
    ebbtide.fails("init", 1, &["ebbtide.toml exists already"]);
    fs::remove_file(ebbtide.path("ebbtide.toml")).unwrap();
    ebbtide.fails("init --partition big", 1, &["`big`", "cpu, gpu"]);

    ebbtide.fails("init --account vision", 0, &["warning", "Invalid account"]);
    let script = ebbtide.read("ebbtide.sbatch");
    for option in ["partition=gpu", "account=vision", "gres=gpu:4", "time=12:00:00"] {
        assert!(script.contains(&format!("\n#SBATCH --{option}\n")), "{script}");
    }
    ebbtide_manager::Config::load(Some(&ebbtide.path("ebbtide.toml"))).unwrap();
}

#[test]
fn doctor_finds_a_silent_controller_and_a_stale_signal_and_says_what_to_do() {
    let ebbtide = Instance::running();
    let faults = || {
        let findings: Vec<Value> =
            serde_json::from_slice(&ebbtide.run("doctor --json").stdout).unwrap();
        let faults =
            findings.into_iter().filter(|it| it["verdict"] == "fault" && it["remedy"].is_string());
        faults.map(|fault| fault["check"].clone()).collect::<Value>()
    };
    pretend(&ebbtide, "sinfo", SINFO);
    assert!(ebbtide.ok("doctor").contains("gpu has 24 GPUs"));

    pretend(&ebbtide, "sinfo", "echo 'Unable to contact slurm controller' >&2; exit 1");
    ebbtide.write(
        "old.csv",
        "time,price (EUR/MWh)\n2020-01-01T00:00:00Z,50\n2020-01-01T01:00:00Z,60\n",
    );
    ebbtide.ok("signal add old.csv");
    eventually("both are found", || (faults() == json!(["Slurm", "Signals"])).then_some(()));
    ebbtide.fails("doctor", 1, &[]);
}
