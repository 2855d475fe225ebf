//! A job's life, from `submit` to its end.

use serde_json::{Value, json};

use crate::instance::{Instance, eventually};

#[test]
fn a_job_runs_once_for_each_slot_in_the_submitters_folder_and_environment() {
    let ebbtide = Instance::running();
    ebbtide.write("here", "the folder");
    let script = "echo $RANK of $WORLD_SIZE, $GREETING, $(cat here), ${SLURM_NTASKS-no slurm}";
    let mut submit = ebbtide.command(&format!("submit --gpus 2 --name hello -- sh -c '{script}'"));
    let answer = submit.envs([("GREETING", "hi"), ("SLURM_NTASKS", "9")]).output().unwrap();
    assert!(answer.stdout.starts_with(b"Job 1 (hello) is submitted."));

    assert_eq!(ebbtide.ok("wait hello"), "Job 1 (hello) succeeded.\n");
    let mut lines: Vec<_> = ebbtide.ok("logs last").lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, [0, 1].map(|rank| format!("{rank} of 2, hi, the folder, no slurm")));
    let job = &ebbtide.json("jobs")[0];
    assert_eq!(
        [&job["id"], &job["state"], &job["gpus"]],
        [&json!(1), &json!("succeeded"), &json!(0)]
    );
    assert_eq!(ebbtide.json("jobs --active"), json!([]));
}

#[test]
fn a_failing_job_is_retried_a_bounded_number_of_times_and_harms_no_other() {
    let ebbtide = Instance::running();
    let bystander = ebbtide.submit("", "echo began; until test -e go; do sleep 0.1; done");
    let failing = ebbtide.submit("--retries 1", "echo out of luck >&2; exit 7");

    let waited = ebbtide.fails(&format!("wait {failing} --json"), 7, &[]);
    let job: Value = serde_json::from_slice(&waited.stdout).unwrap();
    assert_eq!((&job["state"], &job["exit_code"]), (&json!("failed"), &json!(7)));
    assert_eq!(ebbtide.ok(&format!("logs {failing}")), "out of luck\n".repeat(2));

    ebbtide.write("go", "");
    ebbtide.ok(&format!("wait {bystander}"));
    assert_eq!(ebbtide.ok(&format!("logs {bystander}")), "began\n");
}

#[test]
fn cancel_leaves_no_process_even_of_a_job_that_resists() {
    let ebbtide = Instance::running();
    let id = ebbtide
        .submit("--gpus 2 --stop-grace 1s", r#"trap "" TERM; (setsid sleep 999 &); sleep 999"#);
    eventually("all four sleep", || (ebbtide.running_as("999").len() == 4).then_some(()));

    ebbtide.ok(&format!("cancel {id}"));
    assert!(ebbtide.fails(&format!("wait {id}"), 1, &[]).stdout.ends_with(b"was cancelled.\n"));
    eventually("none is left", || ebbtide.running_as("999").is_empty().then_some(()));
}

#[test]
fn a_deadline_is_promised_or_declined_with_the_earliest_that_could_be() {
    let ebbtide = Instance::running();
    let hopeless = "submit --duration 10h --deadline 1h";
    let declined =
        ebbtide.fails(&format!("{hopeless} --json -- true"), 1, &["earliest", "--if-late run"]);
    let declined: Value = serde_json::from_slice(&declined.stdout).unwrap();
    assert_eq!((&declined["id"], &declined["accepted"]), (&Value::Null, &json!(false)));

    let earliest: jiff::Timestamp = declined["earliest_promise"].as_str().unwrap().parse().unwrap();
    let later = earliest + jiff::SignedDuration::from_mins(5);
    let asked = ebbtide.ok(&format!("submit --duration 10h --deadline {later} --dry-run -- true"));
    assert!(asked.contains("Provisionally promised by") && asked.contains(" CE"), "{asked}");
    assert_eq!(ebbtide.json("jobs"), json!([]));

    assert_eq!(
        ebbtide.json(&format!("{hopeless} --if-late run -- sleep 999"))["promise"],
        "not-made"
    );
}

#[test]
fn the_command_line_overrides_a_job_file() {
    let ebbtide = Instance::running();
    let file = "name = 'filed'\ngpus = '1..2'\nresize = 'restart'\npriority = 3\ncommand = ['echo', 'a b']";
    ebbtide.write("job.toml", file);
    let job = ebbtide.json("submit --file job.toml --priority -1");
    let fields = ["name", "max_size", "resize", "priority", "command"].map(|field| &job[field]);
    assert_eq!(json!(fields), json!(["filed", 2, "restart", -1, ["echo", "a b"]]));
}

#[test]
fn a_job_without_a_gpu_runs_while_every_gpu_is_restricted() {
    let ebbtide = Instance::running();
    let restriction = ebbtide.json("restrict --gpus 0 --until lifted");
    let (waiting, free) = (ebbtide.submit("", "true"), ebbtide.submit("--gpus 0", "true"));
    ebbtide.ok(&format!("wait {free}"));
    assert_eq!(ebbtide.json(&format!("explain {waiting}"))["state"], "queued");

    ebbtide.ok(&format!("restrict lift {}", restriction["id"]));
    ebbtide.ok(&format!("wait {waiting}"));
}

#[test]
fn a_drained_node_takes_no_work_until_it_is_opened_again() {
    let ebbtide = Instance::running();
    let node = ebbtide.json("nodes")[0]["name"].clone();
    ebbtide.ok(&format!("nodes drain {node}"));
    let id = ebbtide.submit("", "true");
    assert!(ebbtide.ok("nodes").contains("drained"));
    assert_eq!(ebbtide.json(&format!("explain {id}"))["state"], "queued");

    ebbtide.ok(&format!("nodes undrain {node}"));
    ebbtide.ok(&format!("wait {id}"));
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let ebbtide = Instance::running();
    let id = ebbtide.submit("", "seq 100000; sleep 999");
    for line in [format!("logs -f {id}"), "jobs --json".into(), "completions bash".into()] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = ebbtide.command(&line).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn a_job_keeps_its_submitters_umask_and_its_own_shell_variables() {
    let ebbtide = Instance::running();
    let script = "size=own; echo ${size} $0 $(umask)";
    ebbtide.write("submit", &format!("umask 027; exec \"$1\" submit -- sh -c '{script}' {{size}}"));
    let inner = ebbtide.json(&format!("submit --gpus 0 -- sh submit {}", crate::instance::EBBTIDE));
    ebbtide.ok(&format!("wait {}", inner["id"]));
    ebbtide.ok("wait last");
    assert_eq!(ebbtide.ok("logs last"), "own 1 0027\n");
}

#[test]
fn braces_that_could_be_either_are_refused() {
    let ebbtide = Instance::running();
    ebbtide.fails("submit -- sh -c 'rm -rf out/{size}'", 2, &["{size}", "$WORLD_SIZE"]);
    assert_eq!(ebbtide.json("jobs"), json!([]));
}

#[test]
fn a_long_log_keeps_its_start_and_marks_the_cut_and_the_output_file_keeps_all() {
    let mut ebbtide = Instance::new();
    ebbtide.write("ebbtide.toml", &(ebbtide.read("ebbtide.toml") + "[jobs]\nlog_limit_mib = 1\n"));
    ebbtide.up();
    ebbtide.ok(&format!("wait {}", ebbtide.submit("--name n -o out/%x-%j", "seq 999999")));
    let all: String = (1..=999_999).map(|number| format!("{number}\n")).collect();
    assert!(ebbtide.read("out/n-1") == all);

    let logs = ebbtide.ok("logs 1");
    let (start, rest) = logs.split_once("\nebbtide: ").unwrap();
    let (mark, end) = rest.split_once('\n').unwrap();
    assert!(start.len() > 1 << 19 && all.starts_with(start) && all.ends_with(end));
    assert!(mark.starts_with(&format!("{} bytes were cut", all.len() - start.len() - end.len())));

    ebbtide.fails("submit --output out -- true", 2, &["out is a folder"]);
    ebbtide.fails("submit --output out/n-1/x -- true", 2, &["n-1, which is no folder"]);
}

#[test]
fn a_batch_file_is_submitted_as_it_is_and_what_is_ignored_is_listed() {
    let ebbtide = Instance::running();
    let lines = "#!/bin/bash\n#SBATCH -J sweep -p gpu\n#SBATCH --gres=gpu:2 -o %x-%j.out\n";
    ebbtide.write("job.sbatch", &format!("{lines}srun echo $SLURM_GPUS_ON_NODE $1\n"));
    let answer = ebbtide.fails("submit job.sbatch given", 0, &["ignored in job.sbatch: -p gpu"]);
    assert!(answer.stdout.starts_with(b"Job 1 (sweep) is submitted."));
    ebbtide.ok("wait sweep");
    assert_eq!(ebbtide.read("sweep-1.out"), "2 given\n");
    ebbtide.fails("submit --gpus 5 job.sbatch", 1, &["must run on one node"]);
}

#[test]
fn a_batch_files_array_line_makes_an_array_unless_an_option_overrides_it() {
    let ebbtide = Instance::running();
    let variables = "JOB_ID TASK_ID TASK_COUNT TASK_MIN TASK_MAX TASK_STEP";
    let body = format!("echo $1 $(for v in {variables}; do printenv SLURM_ARRAY_$v; done)");
    ebbtide.write("job", &format!("#!/bin/sh\n#SBATCH -a 2-8:3%2 -o %A_%2a\n{body}\n"));
    ebbtide.ok("submit job {index}");
    ebbtide.ok("wait last");
    for index in [2, 5, 8] {
        assert_eq!(ebbtide.read(&format!("1_0{index}")), format!("{index} 1 {index} 3 2 8 3\n"));
    }
    ebbtide.ok("submit --array 7 job x");
    ebbtide.ok("wait last");
    assert_eq!(ebbtide.read("5_07"), "x 5 7 1 7 7 1\n");
    ebbtide.fails("submit job '{a}{index}'", 2, &["$EBBTIDE_ARRAY_INDEX"]);
}
