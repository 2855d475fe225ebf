//! Arrays, jobs that wait for others, and changes to a job.

use serde_json::{Value, json};

use crate::instance::{Instance, eventually};

fn column(jobs: &Value, field: &str) -> Value {
    jobs.as_array().unwrap().iter().map(|job| job[field].clone()).collect()
}

#[test]
fn a_sweep_runs_each_index_with_its_own_log_and_checkpoints_and_then_its_summary() {
    let mut ebbtide = Instance::running();
    ebbtide.write(
        "member",
        "until test -e go; do sleep 0.1; done; echo $1 $EBBTIDE_ARRAY_INDEX; touch done-$1",
    );
    let submit = "submit --array 1-3,7%2 --name sweep --checkpoint-dir runs --idempotency-key k -- sh member {index}";
    assert!(ebbtide.ok(submit).starts_with("Array 1 (sweep) is submitted, with 4 members."));
    assert_eq!(ebbtide.json(submit)["id"], 1);
    ebbtide.write("summary.toml", "after = 'sweep'\ncommand = ['sh', '-c', 'ls done-*']");
    assert!(ebbtide.ok("submit -f summary.toml").contains("it waits for job 1 to succeed"));
    eventually("two run", || {
        (ebbtide.json("explain sweep")["members"]["running"] == 2).then_some(())
    });
    assert_eq!(ebbtide.ok("jobs").lines().count(), 3, "the array takes one row");

    ebbtide.kill_manager();
    ebbtide.write("go", "");
    assert_eq!(ebbtide.ok("wait 1 6"), "Array 1 (sweep) succeeded.\nJob 6 (sh) succeeded.\n");
    ebbtide.down();
    assert_eq!(ebbtide.ok("logs last"), "done-1\ndone-2\ndone-3\ndone-7\n");
    assert_eq!(ebbtide.ok("logs 'sweep[7]'"), "7 7\n");
    assert!(ebbtide.ok("report").contains("sweep[7]"));
    let each = [1, 2, 3, 7].map(|index| format!("==> sweep[{index}] <==\n{index} {index}\n"));
    assert_eq!(ebbtide.ok("logs sweep"), each.concat());
    let last = ebbtide.ok("--json logs sweep").lines().last().map(str::parse::<Value>);
    assert_eq!(last.unwrap().unwrap()["array_index"], 7);
    ebbtide.fails("logs 'sweep[4]'", 1, &["no index 4"]);
    let folders = [1, 2, 3, 7].map(|index| ebbtide.path(&format!("runs/{index}")));
    assert_eq!(column(&ebbtide.json("jobs sweep"), "checkpoint_dir"), json!(folders));
}

#[test]
fn a_failed_member_fails_what_follows_and_a_rerun_repeats_only_that() {
    let ebbtide = Instance::running();
    let script = "echo began; test $EBBTIDE_ARRAY_INDEX != 1 -o -n \"$FIXED\" || exit 5";
    let sweep = ebbtide.submit("--array 0-2 --name sweep --retries 0 --hold", script);
    let summary = ebbtide.submit("--after last", "true");
    ebbtide.ok("release sweep");
    let waited = ebbtide.fails(&format!("wait {sweep} {summary}"), 5, &[]).stdout;
    let waited = String::from_utf8(waited).unwrap();
    assert!(waited.contains("1 of 3 members failed; the first has index 1"), "{waited}");
    assert!(waited.contains("it was to start after job 3, which has failed"), "{waited}");
    ebbtide.fails("submit --after sweep -- true", 1, &["job 3 has failed", "rerun 3"]);
    ebbtide.fails("submit --after 99 -- true", 1, &["no job 99"]);

    let rerun = ebbtide.command(&format!("rerun sweep {summary}")).env("FIXED", "1").output();
    assert!(rerun.as_ref().unwrap().status.success(), "{rerun:?}");
    ebbtide.ok(&format!("wait {summary}"));
    let starts = [2, 3, 4].map(|id| ebbtide.ok(&format!("logs {id}")).lines().count());
    assert_eq!(starts, [1, 2, 1]);
    ebbtide.fails("rerun sweep", 1, &["has succeeded"]);
    assert_eq!(ebbtide.submit("", "true"), 6);
}

#[test]
fn cancelling_an_array_ends_every_member() {
    let ebbtide = Instance::running();
    ebbtide.submit("--array 0-299 --name many", "sleep 999");
    ebbtide.ok("cancel many");
    assert!(ebbtide.fails("wait many", 1, &[]).stdout.ends_with(b"was cancelled.\n"));
    assert_eq!(column(&ebbtide.json("jobs"), "state"), json!(vec!["cancelled"; 300]));
    ebbtide.fails("submit --array 0-20000 -- true", 1, &["20001 more", "queue_limit"]);
    ebbtide.fails("submit --array 9-0 -- true", 2, &["ends before it starts"]);
}

#[test]
fn a_job_is_held_released_and_given_a_new_deadline_and_priority() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("--resize restart --duration 10h", "sleep 999");
    ebbtide.job_once(id, "state", "running");
    ebbtide.ok("hold last");
    assert_eq!(ebbtide.job_once(id, "state", "paused")["held"], true);
    assert!(ebbtide.ok("jobs").contains("held"));
    ebbtide.ok("release last");
    ebbtide.job_once(id, "state", "running");

    ebbtide.fails("update last --deadline 1h --priority 4", 1, &["is unchanged", "earliest"]);
    assert_eq!(ebbtide.json("explain last")["priority"], 0);
    let job = ebbtide.json("update last --deadline 20h --priority -4 --now");
    assert_eq!(
        json!([job["promise"], job["priority"], job["now"]]),
        json!(["provisional", -4, true])
    );
    assert_eq!(ebbtide.json("update last --no-deadline")["deadline"], Value::Null);
    ebbtide.fails("update last", 2, &["--deadline"]);
}

#[test]
fn submit_says_when_a_job_will_start_and_why() {
    let ebbtide = Instance::running();
    ebbtide.ok("restrict --gpus 0 --for 3h");
    for options in ["--dry-run", "", "--array 0-1"] {
        let answer = ebbtide.ok(&format!("submit {options} --duration 1h -- true"));
        assert!(answer.contains("Expected to start") && answer.contains("restriction"), "{answer}");
    }
}

#[test]
fn a_name_that_would_stand_for_another_job_is_refused() {
    let ebbtide = Instance::running();
    for name in ["7", "+7", "last", "'a[1]'"] {
        ebbtide.fails(&format!("submit --name {name} -- true"), 2, &["cannot be a number"]);
    }
    ebbtide.write("7", "#!/bin/sh");
    std::process::Command::new("chmod").arg("+x").arg(ebbtide.path("7")).status().unwrap();
    assert_eq!(ebbtide.json("submit -- ./7")["name"], "7-job");
}

#[test]
fn a_release_answers_by_the_plan_that_follows_from_it() {
    let ebbtide = Instance::running();
    let long = ebbtide.submit("--resize restart --duration 10h", "sleep 999");
    ebbtide.job_once(long, "state", "running");
    let wide = ebbtide.submit("--hold --gpus 4 --duration 10m --priority 1", "sleep 999");
    let answer = ebbtide.ok(&format!("release {wide}"));
    assert!(!answer.contains("cannot start") && !answer.contains("are taken"), "{answer}");
    ebbtide.job_once(wide, "state", "running");
}
