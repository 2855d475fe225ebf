//! What is copied at submission. tests/test_submitted_code.py runs Python on the copies.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use ebbtide_command::{Prepared, prepare, remove_unused};
use ebbtide_proto::BUNDLE_ARCHIVE;
use ebbtide_proto::v1::JobSpec;

use crate::rig::Rig;

fn copied(rig: &Rig, prepared: &Prepared) -> Vec<String> {
    let archive = File::open(rig.save(prepared).join(BUNDLE_ARCHIVE)).unwrap();
    let index =
        std::io::read_to_string(zip::ZipArchive::new(archive).unwrap().by_name("index").unwrap());
    let folder = format!("{}/", rig.path("").canonicalize().unwrap().display());
    index.unwrap().split_terminator('\0').map(|path| path.replace(&folder, "")).collect()
}

#[test]
fn modules_are_copied_and_environments_and_data_are_not() {
    let rig = Rig::new();
    let modules = ["src/pkg/sub/a.py", "tools/train.py", "util.py"];
    let others = ["venv/pyvenv.cfg", "venv/b.py", ".git/c.py", "x/site-packages/d.py", "e.txt"];
    for name in modules.iter().chain(&others).chain(&["deep/in/the/data/f.py"]) {
        rig.write(name, "");
    }
    (0..40).for_each(|run| rig.write(&format!("runs/{run}/train.py"), ""));
    symlink(rig.path(""), rig.path("src/loop")).unwrap();
    nix::unistd::mkfifo(&rig.path("pipe.py"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    assert_eq!(copied(&rig, &rig.prepare(None, "python tools/train.py")), modules);
    assert_eq!(copied(&rig, &rig.prepare(None, "python3 -m util")), modules);
    assert!(copied(&rig, &rig.prepare(None, "sleep 1")).is_empty());
    let live = JobSpec { live_code: true, ..rig.spec(None, "python tools/train.py") };
    assert!(copied(&rig, &prepare(live).unwrap()).is_empty());
}

#[test]
fn a_script_is_followed_to_the_folder_that_it_enters() {
    let rig = Rig::new();
    rig.write(".elsewhere/project/model.py", "");
    rig.write("run.sh", "top=.elsewhere\ncd \"${top}/project\"\npython -m model\n");
    assert_eq!(copied(&rig, &rig.prepare(None, "sh run.sh")), [".elsewhere/project/model.py"]);
}

#[test]
fn code_that_the_job_itself_changes_is_not_copied() {
    let rig = Rig::new();
    ["base.py", "config.py", "train.py"].iter().for_each(|name| rig.write(name, ""));
    let prepare = |change: &str| {
        rig.write("run.sh", format!("cp train.py out/\n{change}\npython train.py"));
        rig.prepare(None, "sh run.sh")
    };
    for change in [
        "sed -i s/a/b/ config.py",
        "cp base.py ./config.py",
        "sed s/a/b/ base.py > config.py",
        "echo x=1 >>config.py",
    ] {
        assert_eq!(copied(&rig, &prepare(change)), ["base.py", "train.py"], "{change}");
    }
    assert_eq!(copied(&rig, &prepare("git rev-parse HEAD")).len(), 3);
    let checked_out = prepare("git checkout v2");
    assert!(copied(&rig, &checked_out).is_empty());
    assert!(checked_out.notes[0].starts_with("`git checkout v2` may change the code"));
}

#[test]
fn the_submitter_is_told_where_the_copy_will_not_hold() {
    let rig = Rig::new();
    rig.write("train.py", "");
    let notes = |line| rig.prepare(None, line).notes.concat();
    assert!(notes("sh -c PYTHONPATH=.~python~train.py").contains("add `:$PYTHONPATH`"));
    assert!(notes("python -uI train.py").contains("leave -uI out"));
    assert!(notes("apptainer exec a.sif python train.py").contains("container"));
    assert_eq!(notes("sh -c PYTHONPATH=.:$PYTHONPATH~python~-u~train.py~-I"), "");

    File::create(rig.path("weights.py")).unwrap().set_len(40 << 20).unwrap();
    assert!(notes("python train.py").contains("weights.py and more will be read"));
}

#[test]
fn a_shell_script_runs_as_it_was_under_its_own_name() {
    let rig = Rig::new();
    let text = b"#!/usr/bin/env bash\n# caf\xe9\nf() { echo \"${BASH_SOURCE[0]%/*}\"; }\n\
                 [[ $BASH_SOURCE == $0 ]] && echo $0 $# $1 $(f) $BASH_SOURCE_DIR\n";
    for line in ["bin/run.sh a~b", "bash -eo pipefail bin/run.sh a~b"] {
        rig.write("bin/run.sh", text);
        let prepared = rig.prepare(None, line);
        rig.write("bin/run.sh", "echo the next experiment");
        assert_eq!(rig.lines(&prepared, &[1], 0), ["bin/run.sh 1 a b bin"]);
    }
}

#[test]
fn a_script_whose_copy_is_gone_fails() {
    let rig = Rig::new();
    rig.write("run.sh", "true");
    let prepared = rig.prepare(None, "sh run.sh");
    fs::remove_file(rig.save(&prepared).join("script")).unwrap();
    assert_eq!(rig.run(&prepared, &[1], 0).status.code(), Some(126));
}

#[test]
fn jobs_with_the_same_code_share_a_bundle_which_goes_a_month_after_its_last_use() {
    let rig = Rig::new();
    let submit = |text| {
        rig.write("train.py", text);
        rig.save(&rig.prepare(None, "python train.py"))
    };
    let bundles = ["in use", "submitted again", "unused"].map(submit);
    for bundle in &bundles {
        let long_ago = SystemTime::now() - Duration::from_hours(31 * 24);
        File::open(bundle).unwrap().set_modified(long_ago).unwrap();
    }
    assert_eq!(submit("submitted again"), bundles[1]);
    let in_use = bundles[0].file_name().unwrap().to_str().unwrap().into();
    remove_unused(bundles[0].parent().unwrap(), &[in_use].into());
    remove_unused(bundles[0].parent().unwrap(), &[].into());
    assert_eq!(bundles.map(|bundle| bundle.exists()), [true, true, false]);
}
