//! The store: reading it with no manager, damage, backups, secrets and file systems without locks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::instance::{Instance, eventually};

fn files(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let contents = |path: PathBuf| {
        fs::read(&path).map_or_else(|_| files(&path), |it| vec![(path.clone(), it)])
    };
    paths.flat_map(contents).collect()
}

fn finding(ebbtide: &Instance, check: &str) -> Value {
    let findings: Vec<Value> =
        serde_json::from_slice(&ebbtide.run("doctor --json").stdout).unwrap();
    findings.into_iter().find(|finding| finding["check"] == check).unwrap()
}

fn run_to_its_end(ebbtide: &Instance, options: &str, script: &str) -> u64 {
    let id = ebbtide.submit(options, script);
    ebbtide.ok(&format!("wait {id}"));
    id
}

fn backup_count(ebbtide: &Instance) -> usize {
    let backups = files(&ebbtide.path("state/backups"));
    backups.iter().filter(|(path, _)| path.extension().is_some_and(|it| it == "db")).count()
}

#[test]
fn results_are_read_with_no_manager_and_reading_changes_no_file() {
    let mut ebbtide = Instance::running();
    run_to_its_end(&ebbtide, "--name first", "echo one; sleep 1");
    let live = ebbtide.submit("--gpus 1..2 --resize restart", "sleep 999");
    ebbtide.job_once(live, "state", "running");
    let (explained, report) = (ebbtide.json("explain first"), ebbtide.json("report"));
    ebbtide.down();

    let before = files(&ebbtide.path("state"));
    assert_eq!(ebbtide.json("explain first"), explained);
    assert_eq!(ebbtide.json("report")["jobs"][0], report["jobs"][0]);
    assert_eq!(ebbtide.json("jobs --active")[0]["state"], "paused");
    assert_eq!(ebbtide.ok("logs -f first"), "one\n");
    assert!(ebbtide.ok("explain last").contains("no manager is running"));
    assert!(ebbtide.ok("events").contains("job 1 (first) has ended"));
    for command in ["jobs", "logs 1", "explain 1", "report", "events"] {
        ebbtide.fails(command, 0, &["This is the state stored on"]);
    }
    ebbtide.fails("explain 9", 1, &["there is no job 9"]);
    assert!(files(&ebbtide.path("state")) == before);

    ebbtide.up();
    let events = ebbtide.ok("events --from 1h");
    assert_eq!(events.matches("has attached").count(), 2, "{events}");
    assert_eq!(ebbtide.ok("events").matches("has attached").count(), 1);
}

#[test]
fn after_a_crash_every_acknowledged_job_is_read_with_no_manager() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("", "sleep 999");
    for process in ebbtide.running_as("up").into_iter().chain(ebbtide.running_as("manager")) {
        kill(process, Signal::SIGKILL).ok();
    }
    eventually("the manager is dead", || ebbtide.running_as("manager").is_empty().then_some(()));
    ebbtide.fails("jobs", 0, &["This is the state stored on"]);
    assert_eq!(ebbtide.json("jobs")[0]["id"], id);
}

#[test]
fn a_store_that_is_damaged_empty_or_missing_is_refused_by_name_and_restored() {
    let mut ebbtide = Instance::running();
    run_to_its_end(&ebbtide, "", "true");
    ebbtide.fails("restore", 1, &["another manager"]);
    ebbtide.down();
    assert_eq!(finding(&ebbtide, "Store")["verdict"], "ok");
    ebbtide.fails("restore", 1, &["is sound, so nothing was restored"]);
    ebbtide.fails("restore ebbtide.toml", 1, &["ebbtide.toml is not a sound copy"]);

    let store = ebbtide.path("state/state.db");
    let whole = fs::read(&store).unwrap();
    let lost = "is missing or empty";
    for (left, fault) in [(Some(whole.len() / 2), "is damaged"), (Some(0), lost), (None, lost)] {
        left.map_or_else(|| fs::remove_file(&store), |left| fs::write(&store, &whole[..left]))
            .unwrap();
        for command in ["up", "jobs"] {
            ebbtide.fails(command, 1, &["state.db", fault, "ebbtide restore"]);
        }
        assert_eq!(finding(&ebbtide, "Store")["verdict"], "fault");
        ebbtide.ok("restore");
        assert_eq!(ebbtide.json("jobs")[0]["state"], "succeeded");
    }
    ebbtide.up();
    assert_eq!(ebbtide.submit("", "true"), 2);
}

#[test]
fn an_old_backup_runs_no_job_twice_and_gives_out_no_id_again() {
    let mut ebbtide = Instance::running();
    let script = "until [ -e go ]; do sleep 0.1; done; echo done >> runs";
    let ended_since = ebbtide.submit("", script);
    let mut submit = ebbtide.command("submit -- sh -c 'echo $KEPT; sleep 999'");
    assert!(submit.env("KEPT", "its environment").output().unwrap().status.success());
    ebbtide.down();
    fs::copy(ebbtide.path("state/state.db"), ebbtide.path("old.db")).unwrap();
    let environments = files(&ebbtide.path("state/environments"));
    ebbtide.up();
    ebbtide.write("go", "");
    ebbtide.ok(&format!("wait {ended_since}"));
    let unknown_to_it = run_to_its_end(&ebbtide, "", "true");
    ebbtide.down();
    fs::remove_dir_all(ebbtide.path("state/logs")).unwrap();
    // As if another job still shared it.
    environments.iter().for_each(|(path, content)| fs::write(path, content).unwrap());

    ebbtide.ok("restore old.db");
    ebbtide.up();
    ebbtide.logs_once(2, "its environment");
    ebbtide.job_once(ended_since, "state", "cancelled");
    assert_eq!(ebbtide.read("runs"), "done\n");
    assert_eq!(ebbtide.submit("", "true"), unknown_to_it + 1);
}

#[test]
fn a_job_whose_environment_is_lost_is_cancelled_with_that_cause() {
    let mut ebbtide = Instance::running();
    let id = ebbtide.submit("", "sleep 999");
    ebbtide.down();
    fs::remove_dir_all(ebbtide.path("state/environments")).unwrap();
    ebbtide.up();
    ebbtide.job_once(id, "state", "cancelled");
    assert!(ebbtide.ok("events").contains("its file in environments/ is lost"));
}

#[test]
fn pruning_spares_checkpoints_that_a_live_job_names_by_another_path() {
    let ebbtide = Instance::running();
    let old = run_to_its_end(&ebbtide, "", "mkdir -p $EBBTIDE_CHECKPOINT_DIR");
    let (mut submit, folder) =
        (ebbtide.command("submit -- sleep 999"), format!("checkpoints/{old}"));
    submit.env("EBBTIDE_RESUME_FROM", format!("/mounted/elsewhere/{folder}"));
    assert!(submit.output().unwrap().status.success());
    ebbtide.ok("prune --before now");
    assert!(ebbtide.path("state").join(folder).exists());
    assert!(!ebbtide.path(&format!("state/logs/{old}")).exists());
}

#[test]
fn no_file_keeps_the_environment_of_a_job_that_has_ended() {
    let mut ebbtide = Instance::running();
    let state = ebbtide.path("state");
    let holds_it =
        || files(&state).iter().any(|(_, it)| String::from_utf8_lossy(it).contains("swordfish"));
    let mut submit = ebbtide.command("submit -- sleep 999");
    assert!(submit.env("API_KEY", "swordfish").output().unwrap().status.success());
    ebbtide.down();
    assert!(holds_it() && backup_count(&ebbtide) > 0);
    ebbtide.up();
    ebbtide.ok("cancel last");
    eventually("it is in no file", || (!holds_it()).then_some(()));
}

#[test]
fn a_file_system_without_locks_works_and_still_takes_one_manager_only() {
    for error in ["ENOSYS", "ENOLCK"] {
        let mut ebbtide = Instance::new();
        let shim = ebbtide.path("no_locks.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/no_locks.c");
        let mut compile = Command::new("cc");
        compile
            .args(["-shared", "-fPIC", &format!("-DLOCK_ERROR={error}"), source, "-o"])
            .arg(&shim);
        assert!(compile.status().unwrap().success());
        ebbtide.variables.push(("LD_PRELOAD", shim.into()));

        assert_eq!(finding(&ebbtide, "Locks")["verdict"], "warning");
        ebbtide.up();
        let id = run_to_its_end(&ebbtide, "", "true");
        ebbtide.fails("manager", 1, &["another manager"]);
        if error == "ENOSYS" {
            ebbtide.kill_manager();
            eventually("the next manager answers", || {
                ebbtide.run("status").status.success().then_some(())
            });
        }
        ebbtide.down();
        assert_eq!(ebbtide.json("jobs")[0]["id"], id);
    }
}

#[test]
fn pruning_spares_live_jobs_and_the_checkpoints_that_they_use() {
    let ebbtide = Instance::running();
    let script = "mkdir -p $EBBTIDE_CHECKPOINT_DIR; echo saved";
    let [old, _] = [(); 2].map(|()| run_to_its_end(&ebbtide, "", script));
    let live = ebbtide.submit("--checkpoint-dir state/checkpoints/2", "echo resumed; sleep 999");
    ebbtide.logs_once(live, "resumed");
    let left = || {
        ["logs/1", "checkpoints/1", "logs/2", "checkpoints/2", "logs/3"]
            .map(|it| ebbtide.path("state").join(it).exists())
    };
    ebbtide.ok("prune --before 1h");
    assert_eq!(
        ebbtide.json("prune --before now --dry-run")["folders"].as_array().unwrap().len(),
        3
    );
    assert_eq!(left(), [true; 5]);
    ebbtide.ok("prune --before now");
    assert_eq!(left(), [false, false, false, true, true]);
    ebbtide.job_once(old, "state", "succeeded");
    assert_eq!(ebbtide.json("jobs --last 1").as_array().unwrap().len(), 2);
}
