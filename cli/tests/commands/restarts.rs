//! What outlasts the manager.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use itertools::Itertools;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::instance::{Instance, eventually};
use crate::processes;

#[test]
fn down_and_up_keep_every_job_restriction_and_signal() {
    let mut ebbtide = Instance::running();
    ebbtide.write(
        "prices.csv",
        "time,price (EUR/MWh)\n2099-01-01T00:00:00Z,50\n2099-01-01T01:00:00Z,60\n",
    );
    ebbtide.ok("signal add prices.csv");
    ebbtide.ok("restrict --gpus 1 --until lifted");
    ebbtide.ok("restrict --power 20kW --from 2099-01-01 --every 'mon-fri 17:00-20:00'");
    let done = ebbtide.submit("", "true");
    ebbtide.ok(&format!("wait {done}"));
    let running = ebbtide.submit("", "echo began; until test -e go; do sleep 0.1; done");
    ebbtide.logs_once(running, "began");
    let queued = ebbtide.submit("", "true");
    let kept = |ebbtide: &Instance| {
        let jobs = ebbtide.json("jobs");
        let submitted = jobs.as_array().unwrap().iter().map(|job| job["submitted_at"].clone());
        (
            submitted.collect::<Vec<_>>(),
            ebbtide.json("restrict list"),
            ebbtide.json("status")["signals"].clone(),
        )
    };
    let before = kept(&ebbtide);

    ebbtide.down();
    assert!(processes::under(ebbtide.folder()).is_empty());
    ebbtide.up();
    assert_eq!(kept(&ebbtide), before);
    ebbtide.write("go", "");
    ebbtide.ok(&format!("wait {done} {running} {queued}"));
}

#[test]
fn a_job_and_those_who_watch_it_outlast_a_killed_manager() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("", "echo before; until test -e go; do sleep 0.1; done; echo after");
    let mut wait = ebbtide.background(&format!("wait {id}"), "wait.log");
    let mut logs = ebbtide.background(&format!("logs -f {id} 2>logs.err"), "logs.log");
    eventually("both watch", || {
        (ebbtide.read("wait.log").contains("Job") && ebbtide.read("logs.log") == "before\n")
            .then_some(())
    });

    ebbtide.kill_manager();
    ebbtide.write("go", "");
    assert!(eventually("wait has ended", || wait.try_wait().unwrap()).success());
    assert!(eventually("logs has ended", || logs.try_wait().unwrap()).success());
    assert_eq!(ebbtide.read("logs.log"), "before\nafter\n");
}

#[test]
fn a_retried_submission_makes_one_job() {
    let ebbtide = Instance::running();
    let first = ebbtide.submit("--idempotency-key sweep-1", "sleep 999");
    ebbtide.kill_manager();
    assert_eq!(submit_until_acknowledged(&ebbtide, "sweep-1"), first);
    assert_ne!(submit_until_acknowledged(&ebbtide, "sweep-2"), first);
    assert_eq!(ebbtide.json("jobs").as_array().unwrap().len(), 2);
}

/// The job is named after its key.
fn submit_until_acknowledged(ebbtide: &Instance, key: &str) -> u64 {
    let line =
        format!("submit --json --name {key} --idempotency-key {key} -- sh -c 'echo {key} >> ran'");
    eventually("the job is acknowledged", || {
        serde_json::from_slice::<Value>(&ebbtide.run(&line).stdout).ok()?["id"].as_u64()
    })
}

fn no_job_is_lost_or_duplicated_by(kills: u32) {
    let ebbtide = Instance::new();
    let mut agent = ebbtide.background("agent --host 127.0.0.1 --cpu-slots 4", "up.log");
    let start_manager = || ebbtide.background("manager --config ebbtide.toml", "up.log");
    let over = CancellationToken::new();
    let (mut manager, acknowledged) = thread::scope(|scope| {
        let submitters = ["a", "b", "c"].map(|submitter| {
            let (ebbtide, over) = (&ebbtide, &over);
            scope.spawn(move || {
                let keys = (0..).map(|number| format!("{submitter}{number}"));
                keys.take_while(|_| !over.is_cancelled())
                    .map(|key| (submit_until_acknowledged(ebbtide, &key), key))
                    .collect::<Vec<_>>()
            })
        });
        let _also_after_a_panic = over.drop_guard_ref();
        let mut random = ChaCha8Rng::seed_from_u64(7);
        for _ in 0..kills {
            let mut manager = start_manager();
            // Most kills should hit a manager at work, and some one that is still starting.
            if random.random_bool(0.8) {
                eventually("the manager answers", || {
                    ebbtide.run("status").status.success().then_some(())
                });
            }
            thread::sleep(Duration::from_millis(random.random_range(0..300)));
            manager.kill().unwrap();
            manager.wait().unwrap();
        }
        over.cancel();
        (
            start_manager(),
            submitters.into_iter().flat_map(|it| it.join().unwrap()).sorted().collect_vec(),
        )
    });

    eventually("every job has ended", || {
        (ebbtide.run("jobs --active --json").stdout == b"[]\n").then_some(())
    });
    let jobs = ebbtide.json("jobs");
    let jobs =
        jobs.as_array().unwrap().iter().map(|job| json!([job["id"], job["name"], job["state"]]));
    let expected = acknowledged.iter().map(|(id, key)| json!([id, key, "succeeded"]));
    assert_eq!(jobs.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    let mut runs = BTreeMap::<String, u32>::new();
    ebbtide.read("ran").lines().for_each(|key| *runs.entry(key.into()).or_default() += 1);
    assert_eq!(runs, acknowledged.into_iter().map(|(_, key)| (key, 1)).collect());
    println!("{} jobs through {kills} kills", runs.len());

    ebbtide.ok("down");
    assert!(manager.wait().unwrap().success() && agent.wait().unwrap().success());
}

#[test]
fn a_few_kills_of_the_manager_lose_no_acknowledged_job_and_run_none_twice() {
    no_job_is_lost_or_duplicated_by(5);
}

#[test]
#[ignore = "takes minutes"]
fn two_hundred_kills_of_the_manager_lose_no_acknowledged_job_and_run_none_twice() {
    no_job_is_lost_or_duplicated_by(200);
}

#[test]
fn a_node_that_comes_back_is_still_drained() {
    let mut ebbtide = Instance::running();
    let name = ebbtide.json("nodes")[0]["name"].as_str().unwrap().to_owned();
    ebbtide.ok(&format!("nodes drain {name}"));
    ebbtide.down();
    let mut up = ebbtide.background("up", "up.log");
    let state = eventually("the node is back", || {
        let nodes = serde_json::from_slice::<Value>(&ebbtide.run("nodes --json").stdout).ok()?;
        nodes[0]["state"].as_str().map(String::from)
    });
    assert_eq!(state, "drained");
    ebbtide.ok(&format!("nodes undrain {name}"));
    ebbtide.ok(&format!("wait {}", ebbtide.submit("", "true")));
    ebbtide.ok("down");
    up.wait().unwrap();
}

#[test]
fn a_manager_that_crashes_while_its_config_has_an_error_goes_on_with_the_last_good_one() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("", "echo began; until test -e go; do sleep 0.1; done");
    ebbtide.logs_once(id, "began");
    ebbtide.write("ebbtide.toml", "[jobs]\nrestart_cots = '1s'\n");
    ebbtide.kill_manager();
    eventually("status warns", || {
        String::from_utf8_lossy(&ebbtide.run("status").stdout)
            .contains("restart_cots")
            .then_some(())
    });
    ebbtide.write("go", "");
    ebbtide.ok(&format!("wait {id}"));
    assert_eq!(ebbtide.ok(&format!("logs {id}")), "began\n");
}

#[test]
fn a_state_folder_that_is_away_for_a_while_is_waited_for() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("", "until test -e go; do sleep 0.1; done");
    ebbtide.job_once(id, "state", "running");
    fs::rename(ebbtide.path("state"), ebbtide.path("away")).unwrap();
    eventually("it is missed", || ebbtide.read("up.log").contains("has gone").then_some(()));
    fs::rename(ebbtide.path("away"), ebbtide.path("state")).unwrap();
    ebbtide.write("go", "");
    assert_eq!(ebbtide.job_once(id, "state", "succeeded")["failures"], 0);
}

#[test]
fn an_agent_starts_workers_after_an_upgrade_has_replaced_its_program() {
    let ebbtide = Instance::running();
    let agent = "./old agent --node old --host localhost --simulate v100:1";
    let copy = crate::instance::EBBTIDE;
    ebbtide.submit("--gpus 0", &format!("cp {copy} old && exec {agent}"));
    eventually("it has joined", || ebbtide.ok("nodes").contains("v100").then_some(()));
    std::fs::remove_file(ebbtide.path("old")).unwrap();
    ebbtide.write("old", "a release that does not know the same hidden commands");
    ebbtide.ok(&format!("wait {}", ebbtide.submit("--gpu-type v100", "true")));
}
