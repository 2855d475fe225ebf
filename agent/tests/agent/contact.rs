//! Finding the manager, losing it and being released.

use std::time::{Duration, SystemTime};

use ebbtide_agent::Allocation;
use tempfile::TempDir;
use tokio::sync::watch;
use tonic::Status;

use crate::rig::{FOR_EVER, Rig, lives, until};

/// Starts a worker that saves when it is stopped, and returns its process id.
async fn train(rig: &Rig, id: u64) -> String {
    let script =
        format!("trap 'echo > saved{id}; exit 0' TERM; echo $$ > pid{id}; sleep 600 & wait");
    rig.launch(id, rig.script(&script));
    rig.line_in(&format!("pid{id}")).await
}

#[tokio::test]
async fn workers_train_on_while_the_manager_moves_to_a_new_address() {
    let mut rig = Rig::simulated().await;
    let pid = train(&rig, 1).await;
    let before = rig.later_report().await;
    rig.kill_manager();
    rig.order(|orders| (orders.epoch, orders.sequence, orders.workers[0].launch) = (2, 0, None));
    rig.start_manager().await;
    train(&rig, 2).await;
    let after = rig.later_report().await;
    assert_eq!(after.incarnation, before.incarnation);
    assert!(lives(&pid) && after.workers.iter().all(|worker| worker.exit.is_none()));
}

#[tokio::test]
async fn an_agent_that_a_newer_one_has_replaced_kills_its_workers_and_exits() {
    let mut rig = Rig::simulated().await;
    let pid = train(&rig, 1).await;
    rig.replace_manager(Some(Status::aborted("a newer agent serves this node"))).await;
    rig.agent_exit().await;
    assert!(!lives(&pid) && !rig.path("saved1").exists());
}

#[tokio::test]
async fn stale_orders_are_ignored() {
    let rig = Rig::simulated().await;
    let pid = train(&rig, 1).await;
    rig.order(|orders| (orders.epoch, orders.sequence, orders.workers) = (0, 99, Vec::new()));
    assert_eq!(rig.later_report().await.workers.len(), 1);
    assert!(lives(&pid));
}

#[tokio::test]
async fn workers_save_and_stop_when_the_grace_period_ends() {
    let mut rig = Rig::simulated().await;
    let pid = train(&rig, 1).await;
    rig.order(|orders| orders.grace = Duration::from_millis(500).try_into().ok());
    rig.later_report().await;
    rig.kill_manager();
    rig.line_in("saved1").await;
    until(|| !lives(&pid)).await;

    rig.start_manager().await;
    assert!(rig.exit_of(1).await.stopped);
}

#[tokio::test]
async fn orders_that_were_held_up_beyond_their_grace_start_nothing_and_prolong_nothing() {
    let rig = Rig::simulated().await;
    train(&rig, 1).await;
    let grace = Duration::from_millis(1).try_into().ok();
    rig.order(|orders| (orders.last_report, orders.grace) = (1, grace));
    rig.launch(2, rig.script("true"));
    assert!(rig.exit_of(1).await.stopped);
    assert_eq!(rig.later_report().await.workers.len(), 1);
}

#[tokio::test]
async fn an_agent_that_is_alone_stops_only_the_workers_that_a_restriction_is_about_to_hit() {
    let rig = Rig::simulated().await;
    let (near, far) = (train(&rig, 1).await, train(&rig, 2).await);
    rig.order(|orders| {
        // The workers' stop grace is FOR_EVER.
        orders.workers[0].stop_if_alone_at = Some((SystemTime::now() + FOR_EVER / 2).into());
        orders.workers[1].stop_if_alone_at = Some((SystemTime::now() + FOR_EVER * 2).into());
    });
    rig.later_report().await;
    rig.kill_manager();
    rig.line_in("saved1").await;
    until(|| !lives(&near)).await;
    assert!(lives(&far));
}

#[tokio::test]
async fn a_released_agent_lets_its_workers_save_and_exits() {
    let mut rig = Rig::simulated().await;
    train(&rig, 1).await;
    rig.order(|orders| orders.leave = true);
    rig.agent_exit().await;
    assert!(rig.path("saved1").exists());
}

#[tokio::test]
async fn an_agent_that_is_stopping_withdraws_its_devices_and_starts_nothing() {
    let mut rig = Rig::simulated().await;
    let slow = "trap 'until [ -e done ]; do sleep 0.01; done; exit 0' TERM; echo > ready; sleep 600 & wait";
    rig.launch(1, rig.script(slow));
    rig.line_in("ready").await;
    rig.stop.cancel();
    rig.report_where(|report| report.devices.iter().all(|device| !device.fault.is_empty())).await;
    rig.launch(2, rig.script("echo ran"));
    assert!(rig.exit_of(2).await.stopped);
    std::fs::write(rig.path("done"), "").unwrap();
    rig.agent_exit().await;
    assert_eq!(rig.log(), "");
}

#[tokio::test]
async fn an_agent_waits_for_its_first_manager_and_says_meanwhile_that_it_is_abandoned() {
    let (ends_at, latest_end) = watch::channel(None);
    let (abandoned, is_abandoned) = watch::channel(false);
    let allocation =
        Allocation { id: "41".into(), is_lease: false, ends_at: latest_end, abandoned };
    let mut rig = Rig::without_manager(TempDir::new().unwrap(), |options| {
        options.allocation = Some(allocation)
    });
    until(|| *is_abandoned.borrow()).await;

    rig.start_manager().await;
    until(|| !*is_abandoned.borrow()).await;
    let end = SystemTime::now();
    ends_at.send_replace(Some(end));
    assert_eq!(
        rig.report_where(|report| report.ends_at == Some(end.into())).await.allocation,
        "41"
    );
}
