//! Events, the hook and reloading.

use std::time::{Duration, SystemTime};

use ebbtide_proto::v1;

use crate::rig::{Manager, eventually, spec, write_config};

#[tokio::test]
async fn a_job_s_life_is_told_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let watch = manager.admin.watch_events(v1::WatchEventsRequest { follow: true, from: None });
    let mut events = watch.await.unwrap().into_inner();
    let mut next = async || events.message().await.unwrap().unwrap().kind;
    let id = manager.submit(spec()).await.unwrap().id;
    assert_eq!(
        [next().await, next().await, next().await],
        ["node_attached", "job_submitted", "job_resized"]
    );
    manager.admin.cancel_job(v1::CancelJobRequest { id }).await.unwrap();
    assert_eq!(next().await, "job_ended");
}

#[tokio::test]
async fn the_hook_hears_of_a_job_s_end_with_its_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let heard = folder.path().join("heard");
    let script = r#"echo "$EBBTIDE_EVENT $EBBTIDE_JOB_STATE $EBBTIDE_JOB_NAME" >> "$0""#;
    let hook = format!("[hook]\ncommand = ['sh', '-c', '{script}', {heard:?}]");
    let mut manager = Manager::start(folder.path(), &hook).await;
    let id = manager.submit(v1::JobSpec { name: "$(id); *".into(), ..spec() }).await.unwrap().id;
    manager.admin.cancel_job(v1::CancelJobRequest { id }).await.unwrap();
    let read = async || std::fs::read_to_string(&heard).ok().filter(|text| text.ends_with('\n'));
    assert_eq!(eventually(read).await, "job_ended cancelled $(id); *\n");
}

#[tokio::test]
async fn a_reload_takes_a_good_config_refuses_a_bad_one_and_stops_no_job() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let id = manager.submit(spec()).await.unwrap().id;
    let mut admin = manager.admin.clone();
    let mut past =
        async || admin.explain_job(v1::ExplainJobRequest { id }).await.unwrap().into_inner().past;
    let running = eventually(async || Some(past().await).filter(|past| !past.is_empty())).await;

    write_config(folder.path(), "ports = '7000'\n[jobs]\nqueue_limit = 1");
    let reloaded = manager.admin.reload(v1::ReloadRequest {}).await.unwrap().into_inner();
    assert_eq!(reloaded.awaiting_restart, ["network"]);
    write_config(folder.path(), "[jobs]\nqueue_limt = 9");
    assert!(
        manager.admin.reload(v1::ReloadRequest {}).await.unwrap_err().message().contains("line 4")
    );
    assert!(manager.submit(spec()).await.unwrap_err().message().contains("queue_limit"));
    assert_eq!(past().await, running);
}

#[tokio::test]
async fn a_provisional_promise_names_its_doubt_and_a_restart_raises_no_alarm() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let deadline = Some((SystemTime::now() + Duration::from_hours(48)).into());
    let unknown = manager.submit(v1::JobSpec { deadline, ..spec() }).await.unwrap();
    assert!(unknown.promise_doubt.contains("--duration"), "{unknown:?}");
    let duration = Duration::from_hours(1).try_into().ok();
    let guessed = manager.submit(v1::JobSpec { deadline, duration, ..spec() }).await.unwrap();
    assert!(guessed.promise_doubt.contains("estimate"), "{guessed:?}");
    manager.stop().await;

    let mut manager = Manager::start(folder.path(), "").await;
    let last = manager.submit(spec()).await.unwrap().id;
    let watch = manager.admin.watch_events(v1::WatchEventsRequest { follow: true, from: None });
    let mut events = watch.await.unwrap().into_inner();
    while let Some(event) = events.message().await.unwrap().filter(|it| it.job != Some(last)) {
        assert_ne!(event.kind, "promise_at_risk");
    }
    let stopped = manager.admin.shutdown(v1::ShutdownRequest {}).await.unwrap().into_inner();
    assert_eq!(stopped.unfinished, 3);
}
