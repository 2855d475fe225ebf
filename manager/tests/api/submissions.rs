//! What the manager takes, what it refuses, and what it keeps.

use ebbtide_proto::v1::agents_client::AgentsClient;
use ebbtide_proto::v1::demand::Gpu;
use ebbtide_proto::{Token, connect, v1};
use prost_types::{Duration, Timestamp};
use tonic::Code;

use crate::rig::{Manager, eventually, node_report, spec};

#[tokio::test]
async fn a_malformed_submission_is_refused_with_its_cause_and_makes_no_job() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let at = |seconds| Some(Timestamp { seconds, nanos: i32::MAX });
    let lasting = |seconds| Some(Duration { seconds, nanos: 0 });
    let sizes = |min, max| Some(v1::Sizes { min, max });
    let needing = |gpu| Some(v1::Demand { gpu: Some(gpu), ..Default::default() });
    let cases = [
        (v1::JobSpec::default(), "command is missing"),
        (v1::JobSpec { sizes: sizes(4, 2), ..spec() }, "ends before it starts"),
        (v1::JobSpec { sizes: sizes(3, 3), ..spec() }, "can never run"),
        (v1::JobSpec { sizes: sizes(1, u32::MAX), ..spec() }, "at most 65536"),
        (v1::JobSpec { deadline: at(i64::MIN), ..spec() }, "has passed"),
        (v1::JobSpec { deadline: at(i64::MAX), ..spec() }, "ten years"),
        (v1::JobSpec { duration: lasting(-1), ..spec() }, "duration"),
        (v1::JobSpec { stop_grace: lasting(i64::MAX), ..spec() }, "stop grace"),
        (v1::JobSpec { watts_per_gpu: Some(f64::NAN), ..spec() }, "watts"),
        (v1::JobSpec { demand: needing(Gpu::GpuShare(f64::NAN)), ..spec() }, "share"),
        (v1::JobSpec { demand: needing(Gpu::GpuMemoryMib(u64::MAX)), ..spec() }, "memory"),
        (v1::JobSpec { stop_signal: "HALT".into(), ..spec() }, "stop signal"),
        (v1::JobSpec { name: "two\nlines".into(), ..spec() }, "one line"),
        (v1::JobSpec { resize: 77, ..spec() }, "upgrade"),
    ];
    for (spec, cause) in cases {
        let refusal = manager.submit(spec).await.unwrap_err();
        assert!(refusal.message().contains(cause), "{cause}: {}", refusal.message());
    }
    assert_eq!(manager.submit(spec()).await.unwrap().id, 1);
}

#[tokio::test]
async fn retries_that_overtake_each_other_make_one_job() {
    let folder = tempfile::tempdir().unwrap();
    let manager = Manager::start(folder.path(), "").await;
    let mut tries = tokio::task::JoinSet::new();
    for _ in 0..20 {
        let request =
            v1::SubmitRequest { spec: Some(spec()), idempotency_key: "k".into(), dry_run: false };
        let mut admin = manager.admin.clone();
        tries.spawn(
            async move { admin.submit(request).await.unwrap().into_inner().job.unwrap().id },
        );
    }
    assert_eq!(tries.join_all().await, [1; 20]);
}

#[tokio::test]
async fn a_full_queue_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "[jobs]\nqueue_limit = 1").await;
    manager.submit(spec()).await.unwrap();
    assert!(manager.submit(spec()).await.unwrap_err().message().contains("jobs.queue_limit"));
}

#[tokio::test]
async fn the_submitter_s_environment_is_never_shown_and_leaves_the_store_with_the_job() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let job = manager.submit(spec()).await.unwrap();
    assert!(!format!("{job:?}").contains("swordfish"));
    manager.admin.cancel_job(v1::CancelJobRequest { id: job.id }).await.unwrap();
    manager.stop().await;
    let store = std::fs::read(folder.path().join("state.db")).unwrap();
    assert!(!String::from_utf8_lossy(&store).contains("swordfish"));
}

#[tokio::test]
async fn a_job_that_was_running_at_shutdown_runs_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    let id = manager.submit(spec()).await.unwrap().id;
    let stretches = async |manager: &mut Manager, count| {
        eventually(async || {
            let explained = manager.admin.explain_job(v1::ExplainJobRequest { id }).await.unwrap();
            Some(explained.into_inner().past).filter(|past| past.len() == count)
        })
        .await
    };
    stretches(&mut manager, 1).await;
    manager.stop().await;
    let past = stretches(&mut Manager::start(folder.path(), "").await, 2).await;
    assert!(past[0].end.is_some() && past[1].end.is_none());
}

#[tokio::test]
async fn an_agent_of_another_protocol_is_told_to_match_the_release() {
    let folder = tempfile::tempdir().unwrap();
    let manager = Manager::start(folder.path(), "").await;
    let connection = connect(&manager.dir, &Token::File(manager.dir.agent_token())).await.unwrap();
    let report = v1::NodeReport { protocol: 999, node: "n2".into(), ..node_report() };
    let orders = AgentsClient::new(connection).attach(tokio_stream::once(report)).await.unwrap();
    let refusal = orders.into_inner().message().await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    assert!(refusal.message().contains("same release"));
}

#[tokio::test]
async fn a_job_without_a_name_takes_that_of_its_script() {
    let folder = tempfile::tempdir().unwrap();
    let mut manager = Manager::start(folder.path(), "").await;
    for (line, name) in [("/bin/python -u src/train.py", "train.py"), ("./run --like=a.py", "run")]
    {
        let mut spec = spec();
        spec.command.as_mut().unwrap().argv = line.split(' ').map(Into::into).collect();
        assert_eq!(manager.submit(spec).await.unwrap().name, name);
    }
}
