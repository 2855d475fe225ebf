//! `init` and `doctor`, with shell scripts in place of Slurm's commands.

use std::fs;
use std::process::Command;

use ebbtide_manager::Config;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::instance::{Instance, eventually};

const PARTITIONS: &str = "\
    PartitionName=cpu Default=YES MaxTime=UNLIMITED PreemptMode=OFF
    PartitionName=gpu Default=NO MaxTime=12:00:00 PriorityTier=5 PreemptMode=OFF
    PartitionName=scavenge Default=NO MaxTime=2-00:00:00 PreemptMode=REQUEUE
    PartitionName=urgent Default=NO MaxTime=02:00:00 PriorityTier=10 PreemptMode=OFF";
const ACCOUNTING: &str = "ClusterName = here\nAccountingStorageEnforce = associations,limits,qos";
const POOL: &str = "[[pools]]\nname='p'\npartition='gpu'\ngpu_type='a100'\ngpus=4\ntime_limit='9h'\nmost_nodes=2\n";

/// A shell writes the script. If this process did, a test that forks meanwhile would inherit the
/// open file, and a file that is open for writing cannot be run.
fn pretend(ebbtide: &Instance, tool: &str, script: &str) {
    let install =
        r#"mkdir -p bin && printf '#!/bin/sh\n%s\n' "$1" > "bin/$0" && chmod +x "bin/$0""#;
    let script = format!("echo 'Welcome | x=1'; echo \"{tool} $*\" >>calls; {script}");
    let mut shell = Command::new("sh");
    shell.args(["-c", install, tool, &script]).current_dir(ebbtide.folder());
    assert!(shell.status().unwrap().success());
}

/// A site with a CPU node, and with GPU nodes that `scontrol` describes so.
fn site(gpu_nodes: &[&str]) -> Instance {
    let ebbtide = Instance::new();
    fs::remove_file(ebbtide.path("ebbtide.toml")).unwrap();
    let node =
        |name: &str, rest: &str| format!("NodeName={name} CPUTot=32 RealMemory=64000 {rest}\n");
    let gpu_nodes = gpu_nodes.iter().enumerate().map(|(index, it)| {
        node(&format!("g{index}"), &format!("{it} Partitions=gpu,scavenge,urgent"))
    });
    ebbtide.write("node", &(gpu_nodes.collect::<String>() + &node("c1", "Partitions=cpu")));
    ebbtide.write("partition", PARTITIONS);
    ebbtide.write("config", "");
    pretend(&ebbtide, "scontrol", "for last; do :; done; cat $last");
    pretend(&ebbtide, "sacctmgr", "cat $4");
    pretend(&ebbtide, "sbatch", "echo 7");
    ebbtide
}

fn edit(ebbtide: &Instance, file: &str, old: &str, new: &str) {
    let text = ebbtide.read(file);
    assert!(text.contains(old), "{text}");
    ebbtide.write(file, &text.replace(old, new));
}

/// The user has the accounts `lab` and `other`, and the QOS `normal` and `big`. `qos` are the rows
/// of the latter, as `Name|Flags|Preempt|MaxWall|MaxJobsPU|MaxSubmitPU|MaxTRES|…` cut short.
fn account(ebbtide: &Instance, qos: &[&str]) {
    let row = |it: &&str| format!("{it}{}\n", "|".repeat(13 - it.matches('|').count()));
    ebbtide.write("qos", &qos.iter().map(row).collect::<String>());
    let association = |place| format!("{place}||big,normal|normal|||||||\n");
    ebbtide.write("user", &["far|x|x", "here|lab|lab", "here|lab|other"].map(association).concat());
    ebbtide.write("config", ACCOUNTING);
}

struct Written {
    said: String,
    config: Config,
    script: String,
}

impl Written {
    fn by(ebbtide: &Instance, line: &str) -> Self {
        let said = ebbtide.ok(line);
        let text = ebbtide.read("ebbtide.toml") + "[budget]\nfees = 60\n";
        let written = Self {
            said,
            config: Config::parse(&text).unwrap(),
            script: ebbtide.read("ebbtide.sbatch"),
        };
        for file in ["ebbtide.toml", "ebbtide.sbatch"] {
            fs::rename(ebbtide.path(file), ebbtide.path(&format!("old.{file}"))).unwrap();
        }
        written
    }

    fn pools(&self) -> Vec<String> {
        let pools = self.config.pools.iter().map(|it| {
            let partition = it.partition.as_ref().unwrap();
            format!(
                "{}x{} {} in {partition} for {}",
                it.most_nodes, it.gpus, it.gpu_type, it.time_limit
            )
        });
        pools.collect()
    }

    fn asks_for(&self, options: &str) {
        for option in options.split(' ') {
            assert!(self.script.contains(&format!("\n#SBATCH --{option}\n")), "{}", self.script);
        }
    }

    fn says(&self, phrase: &str) {
        assert!(self.said.contains(phrase), "{}", self.said);
    }
}

/// Each finding with this verdict, as `check: found → remedy`.
fn findings(ebbtide: &Instance, verdict: &str) -> String {
    let all: Vec<Value> =
        serde_json::from_slice(&ebbtide.run("doctor --wait 0s --json").stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let line = |it: &Value| {
        format!("{}: {} → {}\n", text(&it["check"]), text(&it["found"]), text(&it["remedy"]))
    };
    all.iter().filter(|it| it["verdict"] == verdict).map(line).collect()
}

#[test]
fn init_writes_a_pool_for_each_type_in_the_ordinary_partition() {
    let ebbtide = site(&[
        "Gres=gpu:a100:4(S:0,1)",
        "Gres=gpu:a100:4",
        "Gres=gpu:a100:8",
        "Gres=gpu:h100:2,gpu:1g.10gb:7",
    ]);
    let written = Written::by(&ebbtide, "init");
    assert_eq!(
        written.pools(),
        ["7x1 1g.10gb in gpu for 12h", "3x4 a100 in gpu for 12h", "1x2 h100 in gpu for 12h"]
    );
    assert!(written.config.pools.iter().all(|it| it.cpus.is_none() && it.memory_mib.is_none()));
    written.asks_for("partition=cpu cpus-per-task=2 time=168:00:00 signal=B:USR1@300");
    written.says("scavenge: its jobs can be preempted");
    let script = ebbtide.folder().canonicalize().unwrap().join("ebbtide.sbatch");
    assert_eq!(written.config.successor.unwrap().sbatch_args, [script.to_str().unwrap()]);

    let held = Written::by(&ebbtide, "init --nodes 3 --partition scavenge --account 'a\"#b'");
    held.asks_for("partition=scavenge nodes=3 gres=gpu:4 exclusive time=24:00:00");
    assert!(held.script.contains("\n#SBATCH \"--account=a\\\"#b\"\n"));
    assert!(held.pools().is_empty() && held.config.successor.is_none());
}

#[test]
fn init_overwrites_nothing_and_passes_on_what_slurm_refuses() {
    let ebbtide = site(&["Gres=gpu:a100:4"]);
    ebbtide.fails("init --partition big", 1, &["`big`", "cpu, gpu"]);
    pretend(&ebbtide, "sbatch", "echo 'Invalid account' >&2; exit 1");
    ebbtide.fails("init --account x", 0, &["Invalid account", "the pool a100", "ebbtide.sbatch"]);
    ebbtide.fails("init", 1, &["ebbtide.toml exists already"]);
}

#[test]
fn without_slurm_init_writes_only_the_config() {
    let ebbtide = site(&[]);
    let mut command = Command::new(crate::instance::EBBTIDE);
    command.args(["init", "--json"]).env("PATH", "").current_dir(ebbtide.folder());
    let answer: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!((&answer["config"], &answer["script"]), (&json!("ebbtide.toml"), &Value::Null));
}

#[test]
fn features_name_untyped_gpus_and_gpus_without_gres_get_a_commented_pool() {
    let untyped = site(&["Gres=gpu:4 AvailableFeatures=ib,nvidia_A100", "Gres=gpu:2"]);
    assert_eq!(
        Written::by(&untyped, "init").pools(),
        ["1x2 gpu in gpu for 12h", "1x4 nvidia_A100 in gpu for 12h"]
    );
    for (node, line) in [("AvailableFeatures=v100", "init"), ("", "init --partition gpu")] {
        let ebbtide = site(&[node]);
        let written = Written::by(&ebbtide, line);
        written.asks_for("partition=cpu");
        written.says("cannot tell how many GPUs");
        assert!(written.pools().is_empty());
        let text = ebbtide.read("old.ebbtide.toml");
        assert!(text.contains("#partition = \"gpu\"\n#gpu_type"), "{text}");
    }
    let plain = Written::by(&site(&[""]), "init");
    plain.asks_for("partition=cpu gres=none");
    plain.says("--partition");
}

#[test]
fn where_all_nodes_have_gpus_leases_leave_room_for_the_manager() {
    let ebbtide = site(&["Gres=gpu:a100:4"]);
    edit(&ebbtide, "node", "Partitions=cpu", "");
    let written = Written::by(&ebbtide, "init");
    written.asks_for("partition=gpu cpus-per-task=2 mem=4096M");
    assert!(!written.script.contains("--gres"));
    let pool = &written.config.pools[0];
    assert_eq!((pool.cpus, pool.memory_mib), (Some(30), Some(64000 - 4096)));
}

#[test]
fn a_pool_stays_within_the_limits_of_the_user_and_the_partition() {
    let ebbtide = site(&["Gres=gpu:a100:4"; 5]);
    account(
        &ebbtide,
        &[
            "normal|||1-00:00:00",
            "big|||10:00:00|||mem=8G",
            "part|||||||gres/gpu=2|||gres/gpu:a100=7",
        ],
    );
    edit(&ebbtide, "partition", "Name=gpu", "Name=gpu QoS=part AllowQos=big MaxCPUsPerNode=6");
    let written = Written::by(&ebbtide, "init");
    assert_eq!(written.pools(), ["3x2 a100 in gpu for 10h"]);
    let pool = &written.config.pools[0];
    assert_eq!((pool.cpus, pool.memory_mib), (Some(6), Some(8192)));
    assert_eq!(
        (pool.account.as_deref(), &pool.sbatch_args[..]),
        (Some("lab"), &["--qos=big".into()][..])
    );
    written.asks_for("account=lab time=24:00:00");
}

#[test]
fn a_partition_that_is_closed_to_the_user_is_passed_over() {
    for rule in
        ["AllowAccounts=other", "DenyAccounts=lab", "AllowGroups=few", "AllowQos=x", "State=DOWN"]
    {
        let ebbtide = site(&["Gres=gpu:a100:4"]);
        account(&ebbtide, &[]);
        edit(&ebbtide, "partition", "Name=gpu", &format!("Name=gpu {rule}"));
        assert_eq!(Written::by(&ebbtide, "init").pools(), ["1x4 a100 in urgent for 2h"], "{rule}");
        ebbtide.fails("init --partition gpu", 1, &["cannot use the partition gpu"]);
    }
}

#[test]
fn nodes_are_held_where_the_managers_job_would_be_the_only_one_allowed() {
    let ebbtide = site(&["Gres=gpu:a100:4"; 3]);
    account(&ebbtide, &["normal||||1"]);
    let held = Written::by(&ebbtide, "init");
    held.asks_for("partition=gpu nodes=2 gres=gpu:4");
    held.says("MaxJobsPU=1 of QOS normal");
    assert!(held.pools().is_empty());

    account(&ebbtide, &["normal||||1||gres/gpu=2,cpu=12"]);
    Written::by(&ebbtide, "init").asks_for("nodes=1 gres=gpu:2 cpus-per-task=12 mem=32000M");

    account(&ebbtide, &["normal", "part||||1"]);
    edit(&ebbtide, "partition", "Name=gpu", "Name=gpu QoS=part");
    assert_eq!(Written::by(&ebbtide, "init").pools(), ["3x4 a100 in gpu for 12h"]);
}

#[test]
fn a_lease_that_would_start_at_once_is_given_a_short_wait_that_allows_for_power_up() {
    let ebbtide = site(&["Gres=gpu:a100:4"]);
    ebbtide.write("config", "SuspendProgram = /off\nSuspendTime = 60 sec\nResumeTimeout = 90 sec");
    for (delay, wait) in [(0, "2m"), (7200, "10m")] {
        let answer = format!("echo Job 1 to start at $(($(date +%s) + {delay})) using 1 >&2");
        pretend(&ebbtide, "sbatch", &answer);
        assert_eq!(Written::by(&ebbtide, "init").config.pools[0].queue_wait.to_string(), wait);
    }
}

#[test]
fn doctor_finds_each_flaw_of_a_request_that_sbatch_would_accept() {
    let ebbtide = site(&["Gres=gpu:a100:8"]);
    account(&ebbtide, &["normal|||10:00:00|||gres/gpu=4,cpu=20", "big||||1"]);
    ebbtide.write("long.sbatch", "#!/bin/sh\n#SBATCH --time=2-0\n");
    let and = |more: &str| format!("{POOL}{more}");
    let one_job = "sbatch_args=['-qbig']\n[successor]\nsbatch_args=['-qbig', 'long.sbatch']";
    for (config, phrase) in [
        (POOL.replace("'gpu'", "'nowhere'"), "no partition nowhere → name one of: cpu, gpu"),
        (POOL.replace("a100", "t4"), "what a node there has: 8 a100"),
        (POOL.replace("9h", "11h"), "MaxWall=10:00:00 of QOS normal → lower it to 10h"),
        (POOL.replace("gpus=4", "gpus=5"), "set `gpus` to 4 or less"),
        (and("cpus=21"), "set `cpus` to 20 or less"),
        (and("account='x'"), "(yours: lab, other)"),
        (and("sbatch_args=['--qos=x']"), "cannot use the QOS x"),
        (and("sbatch_args=['-qbig', '-t1-0']"), "MaxTime=12:00:00 of partition gpu"),
        (and(one_job), "leaves no room for a lease"),
        (and("[network]\ninterface='127.0.0.1'"), "no leased node can reach"),
        (and("[successor]\nsbatch_args=['long.sbatch']"), "Successor: its time limit of 2d"),
        (and("gpu=1"), "Config: "),
    ] {
        ebbtide.write("ebbtide.toml", &config);
        let faults = findings(&ebbtide, "fault");
        assert!(faults.contains(phrase), "{config}\n{faults}");
    }
    ebbtide.write("ebbtide.toml", POOL);
    assert_eq!(findings(&ebbtide, "fault"), "");
}

#[test]
fn a_refusal_for_nodes_that_are_powering_down_is_no_fault() {
    let ebbtide = site(&["Gres=gpu:a100:4 State=IDLE+POWERING_DOWN"]);
    ebbtide.write("ebbtide.toml", POOL);
    pretend(&ebbtide, "sbatch", "echo 'Requested node configuration is not available' >&2; exit 1");
    assert_eq!(findings(&ebbtide, "fault"), "");
    edit(&ebbtide, "node", "POWERING_DOWN", "POWERED_DOWN");
    assert!(findings(&ebbtide, "fault").contains("sbatch --test-only --nodes=1"));
}

#[test]
fn doctor_says_what_the_sites_settings_mean() {
    let ebbtide = site(&["Gres=gpu:a100:4"]);
    ebbtide.write("cgroup.conf", "SignalChildrenProcesses=yes # on");
    ebbtide.write(
        "config",
        "SuspendProgram = /off\nSuspendTime = 600 sec\nSuspendExcParts = urgent\n\
         SuspendExcNodes = g0\nSwitchType = switch/hpe_slingshot\n\
         ProctrackType = proctrack/cgroup\nSLURM_CONF = ./slurm.conf",
    );
    edit(&ebbtide, "partition", "Name=gpu", "Name=gpu SuspendTime=60");
    let (sound, warnings) = (findings(&ebbtide, "ok"), findings(&ebbtide, "warning"));
    assert!(
        sound.contains("gpu are powered off after 1m idle, except SuspendExcNodes=g0"),
        "{sound}"
    );
    assert!(sound.contains("scavenge are powered off after 10m"), "{sound}");
    for phrase in ["urgent powered on", "share no VNI", "data loaders", "no pool was tested"] {
        assert!(warnings.contains(phrase), "{warnings}");
    }
}

#[test]
fn a_probe_that_waits_is_no_fault_and_is_cancelled_even_after_an_interrupt() {
    let ebbtide = site(&["Gres=gpu:a100:4"]);
    ebbtide.write("ebbtide.toml", POOL);
    pretend(&ebbtide, "squeue", "echo 'job|7|PENDING|1|N/A|N/A|1:00|1||Priority|x'");
    pretend(&ebbtide, "scancel", "");
    assert!(ebbtide.ok("doctor --wait 0.1s").contains("waited on Priority"));
    assert!(ebbtide.read("calls").contains("scancel --quiet --name=ebbtide-doctor-"));

    ebbtide.write("calls", "");
    let mut doctor = ebbtide.background("doctor --wait 1h", "doctor.log");
    eventually("the probe is listed", || ebbtide.read("calls").contains("squeue").then_some(()));
    kill(Pid::from_raw(doctor.id().cast_signed()), Signal::SIGINT).unwrap();
    assert!(!doctor.wait().unwrap().success());
    assert!(ebbtide.read("calls").contains("scancel --quiet --name=ebbtide-doctor-"));
}

#[test]
fn doctor_finds_a_silent_controller_and_a_stale_signal_and_says_what_to_do() {
    let mut ebbtide = site(&["Gres=gpu:a100:4"; 6]);
    ebbtide.write("ebbtide.toml", "");
    ebbtide.up();
    assert!(ebbtide.ok("doctor").contains("gpu has 24 GPUs"));

    pretend(&ebbtide, "scontrol", "echo 'Unable to contact slurm controller' >&2; exit 1");
    ebbtide.write(
        "old.csv",
        "time,price (EUR/MWh)\n2020-01-01T00:00:00Z,50\n2020-01-01T01:00:00Z,60\n",
    );
    ebbtide.ok("signal add old.csv");
    let faults = eventually("the signal is stale", || {
        Some(findings(&ebbtide, "fault")).filter(|faults| faults.contains("Signals: "))
    });
    assert!(faults.starts_with("Slurm: ") && faults.lines().count() == 2, "{faults}");
    ebbtide.fails("doctor", 1, &[]);
}

#[test]
fn doctor_is_not_content_while_the_status_warns_of_the_site() {
    let mut ebbtide = Instance::new();
    ebbtide.ok("site init centre");
    let folder = ebbtide.path("centre");
    ebbtide.write(
        "ebbtide.toml",
        &format!("{}[site]\nfolder = {folder:?}\n", ebbtide.read("ebbtide.toml")),
    );
    ebbtide.up();
    let warning = "Status: `ebbtide site serve` does not answer";
    eventually("it warns", || findings(&ebbtide, "warning").contains(warning).then_some(()));
}
