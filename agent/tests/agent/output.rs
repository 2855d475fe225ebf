//! What becomes of a worker's output.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use ebbtide_proto::v1::Launch;
use itertools::Itertools;

use crate::rig::Rig;

/// Each with its position in the output.
fn parts(rig: &Rig) -> Vec<(usize, String)> {
    let part = |file: fs::DirEntry| {
        let start = file.path().extension().unwrap().to_str().unwrap().parse().unwrap_or(0);
        (start, fs::read_to_string(file.path()).unwrap())
    };
    fs::read_dir(rig.path("logs/1")).unwrap().flatten().map(part).sorted().collect()
}

#[tokio::test]
async fn a_long_log_keeps_its_start_and_its_end_within_twice_the_limit() {
    let rig = Rig::simulated().await;
    let output_file = "new/all".into();
    rig.launch(1, Launch { log_limit_bytes: 10_000, output_file, ..rig.script("seq 100000") });
    rig.exit_of(1).await;
    let all: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(fs::read_to_string(rig.path("new/all")).unwrap() == all);

    let parts = parts(&rig);
    assert!(parts.iter().all(|(start, text)| all[*start..].starts_with(text)));
    let [(0, first), (start, older), (_, last)] = &parts[..] else { panic!("{parts:?}") };
    assert_eq!(start + older.len() + last.len(), all.len());
    assert!(first.len() > 5000 && older.len() > 2500);
    assert!(first.len() + older.len() + last.len() <= 20_000);
}

#[tokio::test]
async fn output_without_line_ends_also_stays_within_the_limit() {
    let rig = Rig::simulated().await;
    let (output_file, script) = ("all".into(), rig.script("head -c 300000 /dev/zero"));
    rig.launch(1, Launch { log_limit_bytes: 1000, output_file, ..script });
    rig.exit_of(1).await;
    assert!((1000..=2000).contains(&parts(&rig).iter().map(|(_, text)| text.len()).sum::<usize>()));
    assert_eq!(fs::metadata(rig.path("all")).unwrap().len(), 300_000);
}

#[tokio::test]
async fn workers_share_an_output_file_in_whole_lines_and_under_their_umask() {
    let rig = Rig::simulated().await;
    let scripts = [
        "printf one; until grep -q two all; do sleep 0.01; done; printf ' and\\nlast'",
        "until grep -q one logs/1/1.log; do sleep 0.01; done 2>/dev/null; echo two",
    ];
    for (id, script) in (1..).zip(scripts) {
        let (log_file, output_file) = (format!("logs/1/{id}.log"), "all".into());
        let mut launch = Launch { log_file, output_file, ..rig.script(script) };
        launch.command.as_mut().unwrap().umask = Some(0o027);
        rig.launch(id, launch);
    }
    rig.exit_of(1).await;
    assert_eq!(fs::read_to_string(rig.path("all")).unwrap(), "two\none and\nlast");
    assert_eq!(fs::metadata(rig.path("all")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[tokio::test]
async fn a_full_disk_does_not_stall_a_worker_and_the_gap_shows() {
    let rig = Rig::simulated().await;
    fs::create_dir_all(rig.path("logs/1")).unwrap();
    symlink("/dev/full", rig.path("logs/1/worker.log")).unwrap();
    rig.launch(1, rig.script("echo lost"));
    assert_eq!(rig.exit_of(1).await.code, Some(0));
    assert_eq!(parts(&rig), [(5, String::new())]);

    rig.launch(2, Launch { output_file: "/dev/full".into(), ..rig.script("seq 100000") });
    assert_eq!(rig.exit_of(2).await.code, Some(0));
    assert_eq!(rig.log().matches("/dev/full lacks output: No space").count(), 1);
}
