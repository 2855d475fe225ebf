//! A bare store of the first release. Never change it. tests/frozen holds whole state folders.

use std::fs;

use ebbtide_proto::v1;
use ebbtide_proto::v1::JobState::{Cancelled, Failed, Running, Succeeded};

use crate::rig::{Manager, spec};

#[tokio::test]
async fn every_released_store_opens_whole() {
    let stores = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/frozen")).unwrap();
    let stores: Vec<_> = stores.map(|entry| entry.unwrap().path()).collect();
    assert!(!stores.is_empty());
    for store in stores {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(store, folder.path().join("state.db")).unwrap();
        let mut manager = Manager::start(folder.path(), "").await;
        let admin = &mut manager.admin;

        let jobs = admin.list_jobs(v1::ListJobsRequest::default()).await.unwrap().into_inner().jobs;
        let names: Vec<_> = jobs.iter().map(|job| job.name.as_str()).collect();
        assert_eq!(names, ["succeeded", "failed", "cancelled", "running", "queued"]);
        let states: Vec<_> = jobs[..4].iter().map(v1::Job::state).collect();
        assert_eq!(states, [Succeeded, Failed, Cancelled, Running]);
        assert!(jobs[3].deadline.is_some() && jobs[4].ended_at.is_none());

        let signals = admin.list_signals(v1::ListSignalsRequest {}).await.unwrap().into_inner();
        assert_eq!((&*signals.signals[0].unit, &*signals.files[0].name), ("EUR/MWh", "prices.csv"));
        let limits = admin.list_restrictions(v1::ListRestrictionsRequest {}).await.unwrap();
        assert_eq!(limits.get_ref().restrictions[0].timezone, "Europe/Berlin");
        let tokens = admin.list_tokens(v1::ListTokensRequest {}).await.unwrap().into_inner().tokens;
        assert_eq!(tokens[0].role(), v1::Role::Staff);
        let usage = admin.get_usage(v1::GetUsageRequest::default()).await.unwrap().into_inner();
        assert!(usage.usage.iter().any(|row| row.job == Some(1) && row.gpu_seconds > 0.0));
        assert!(usage.stretches.iter().any(|stretch| stretch.job == 4 && stretch.size == 2));

        // Only the remembered profile can say how long this one is.
        let next = manager.submit(v1::JobSpec { profile: "nap".into(), ..spec() }).await.unwrap();
        assert_eq!((next.id, next.fraction_done.is_some()), (6, true));
    }
}
