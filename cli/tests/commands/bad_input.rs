//! Each mistake gets its cause and its remedy.

use std::fs;

use serde_json::json;

use crate::instance::{Instance, eventually};

#[test]
fn a_manager_that_is_not_running_is_named_with_how_to_start_one() {
    let ebbtide = Instance::new();
    for line in ["jobs", "status", "submit -- true", "wait 1", "logs -f 1", "down"] {
        let output = ebbtide.fails(line, 1, &["no manager is running", "ebbtide up"]);
        assert!(output.stdout.is_empty());
    }
}

#[test]
fn an_unknown_config_key_is_named_with_its_line() {
    let ebbtide = Instance::new();
    ebbtide.write("typo.toml", "[network]\ninterfase = 'lo'\n");
    ebbtide.fails("up --config typo.toml", 1, &["typo.toml", "line 2", "interfase", "`interface`"]);
}

#[test]
fn a_wrong_call_exits_with_2_before_any_manager_is_asked() {
    let ebbtide = Instance::new();
    ebbtide.write("train.py", "");
    for (line, phrases) in [
        ("submit --gpus 4..2 -- true", ["--gpus", "smaller number first"]),
        ("submit --gpus 0..2 -- true", ["--gpus", "starts at 1"]),
        ("submit --deadline 2020-01-01 -- true", ["2020-01-01 00:00:00 CET", "in the past"]),
        ("submit --deadline soonish -- true", ["--deadline", "friday 9:00"]),
        ("submit --duration 30 -- true", ["--duration", "1h30m"]),
        ("submit --gpus 2", ["required", "COMMAND"]),
        ("submit -- no-such-program", ["no-such-program", "PATH"]),
        ("submit -- train.py", ["not executable", "interpreter"]),
        ("submit -- 'python train.py'", ["python train.py", "sh -c"]),
        ("submit --gpu-memory 6GiB --gpu-share 0.5 -- true", ["--gpu-memory", "only one"]),
        ("restrict --gpus 0 --every ''", ["--every", "is empty"]),
        ("submit --checkpoint-dir '' -- true ''", ["--checkpoint-dir", "is empty"]),
        ("restrict --power 20 --for 1h", ["--power", "20kW"]),
        ("restrict --gpus 1 --from 2h --until 1h", ["before it starts", "--until"]),
    ] {
        ebbtide.fails(line, 2, &phrases);
    }
}

#[test]
fn a_fault_in_a_job_file_is_named_with_its_line() {
    let ebbtide = Instance::new();
    for (text, phrase) in [
        ("gpu = 2", "`gpus`"),
        ("gpus = '4..2'", "smaller number first"),
        ("command = 'python train.py'", "list its words"),
    ] {
        ebbtide.write("job.toml", &format!("name = 'a'\n{text}\n"));
        ebbtide.fails("submit --file job.toml", 1, &["job.toml", "line 2", phrase]);
    }
}

#[test]
fn the_manager_refuses_what_cannot_be_done_and_makes_no_job() {
    let ebbtide = Instance::running();
    ebbtide.fails("submit --gpus 5..8 -- true", 1, &["4"]);
    ebbtide.fails("submit --gpu-type h100 -- true", 1, &["h100", "cpu"]);
    ebbtide.fails("submit --stop-signal BANG -- true", 2, &["stop signal", "TERM"]);
    ebbtide.fails("restrict --gpus 1 --every someday", 2, &["someday"]);
    for command in ["explain", "logs", "wait", "cancel", "resize --gpus 2"] {
        ebbtide.fails(&format!("{command} 9"), 1, &["9", "ebbtide jobs"]);
        ebbtide.fails(&format!("{command} nameless"), 1, &["nameless", "ebbtide jobs"]);
    }
    assert_eq!(ebbtide.json("jobs"), json!([]));
}

#[test]
fn a_malformed_price_file_leaves_the_last_good_signal_in_force() {
    let ebbtide = Instance::running();
    let folder =
        ebbtide.json("signal list")["folder"].as_str().map(std::path::PathBuf::from).unwrap();
    let signals = || ebbtide.json("status")["signals"].clone();
    let drop_prices = |second: &str| {
        let rows = format!(
            "2099-01-01T00:00:00Z,50\n2099-01-01T01:00:00Z,{second}\n2099-01-01T02:00:00Z,70\n"
        );
        fs::write(folder.join("prices.csv"), format!("time,price (EUR/MWh)\n{rows}")).unwrap();
    };
    drop_prices("60");
    let good = eventually("the prices are read", || Some(signals()).filter(|it| it[0].is_object()));

    drop_prices("sixty");
    let listed = eventually("the file is refused", || {
        Some(ebbtide.ok("signal list")).filter(|listed| listed.contains("sixty"))
    });
    assert!(listed.contains("prices.csv") && listed.contains("line 3"), "{listed}");
    ebbtide.fails(&format!("signal add {}/prices.csv", folder.display()), 1, &["line 3", "sixty"]);
    assert_eq!(signals(), good);
}

#[test]
fn a_line_break_or_an_escape_code_in_a_name_stays_text_in_the_log_and_for_the_hook() {
    let mut ebbtide = Instance::new();
    let hook = r#"[hook]
        command = ["sh", "-c", 'printf "%s\n" "$EBBTIDE_MESSAGE" >> "$TMPDIR/hook.log"']
        events = ["file_refused", "job_ended"]"#;
    ebbtide.write("ebbtide.toml", &format!("{}{hook}", ebbtide.read("ebbtide.toml")));
    ebbtide.up();
    let name = "a\nFORGED\x1b[2J";
    ebbtide.write(&format!("state/signals/{name}.csv"), "not a table\n");
    // It passes the check at submission, and cannot be started.
    ebbtide.write(name, "#!/nowhere\n");
    let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    fs::set_permissions(ebbtide.path(name), executable).unwrap();
    ebbtide.ok(&format!("submit --retries 0 -- './{name}'"));

    let told = eventually("the hook has run for both", || {
        let told = ebbtide.read("hook.log");
        (told.contains("was refused") && told.contains("has ended")).then_some(told)
    });
    assert_eq!(told.matches(r"a\nFORGED\u{1b}[2J").count(), 2, "{told}");
    for text in [told, ebbtide.read("up.log")] {
        assert!(text.contains("FORGED"), "{text}");
        assert!(!text.contains("\nFORGED") && !text.contains('\x1b'), "{text}");
    }
}
