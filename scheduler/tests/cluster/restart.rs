//! Jobs that know nothing of Ebbtide: rigid ones, and those that are resized by restarting.

use ebbtide_scheduler::cluster::{Event, Exit, JobSpec, JobState, Outcome};
use ebbtide_scheduler::energy::Limit;
use ebbtide_scheduler::{Resize, Span};

use crate::rig::{Rig, crash, job};

#[test]
fn workers_are_numbered_as_torchrun_would() {
    let mut rig = Rig::new(&[2, 2]);
    let id = rig.submit(job("4", Resize::Never));
    let places = rig.job(id).workers().iter().map(|worker| {
        let p = &worker.position;
        (p.rank, p.local_rank, p.group_rank, p.visible_devices.len(), p.master.as_str())
    });
    let expected = [(0, 0, 0, 2, "n1"), (1, 1, 0, 2, "n1"), (2, 0, 1, 2, "n1"), (3, 1, 1, 2, "n1")];
    assert_eq!(places.collect::<Vec<_>>(), expected);
}

#[test]
fn a_job_started_once_on_each_node_gets_all_its_devices_there() {
    let mut rig = Rig::new(&[2, 2]);
    let id = rig.submit(JobSpec { per_node: true, ..job("4", Resize::Restart) });
    let workers = rig.job(id).workers().iter().map(|w| (w.position.rank, w.devices().count()));
    assert_eq!(workers.collect::<Vec<_>>(), [(0, 2), (2, 2)]);
}

#[test]
fn a_job_succeeds_only_when_every_worker_has() {
    let mut rig = Rig::new(&[2]);
    let id = rig.submit(job("2", Resize::Never));
    rig.exit(id, 1, Exit::Success);
    rig.wait(Span::from_secs(30));
    assert_eq!((rig.job(id).state(), rig.serials(id)), (JobState::Running, vec![2]));
    rig.exit(id, 2, Exit::Success);
    assert_eq!(rig.job(id).state(), JobState::Succeeded);
}

#[test]
fn the_new_size_starts_only_when_the_last_old_worker_has_gone() {
    let mut rig = Rig::new(&[4]);
    let id = rig.submit(job("2", Resize::Restart));
    rig.resize(id, "1");
    rig.exit(id, 1, Exit::Interrupted);
    assert_eq!(rig.serials(id), [2]);
    rig.exit(id, 2, Exit::Interrupted);
    let position = &rig.worker(id, 3).position;
    assert_eq!((position.world_size, position.restart_count, rig.job(id).failures()), (1, 1, 0));
}

#[test]
fn a_job_that_was_stopped_has_succeeded_only_if_every_worker_had_finished_before() {
    for (second, state) in
        [(Exit::Interrupted, JobState::Paused), (Exit::Success, JobState::Succeeded)]
    {
        let mut rig = Rig::new(&[2]);
        let id = rig.submit(job("2", Resize::Restart));
        rig.restrict(Some(Limit::Gpus(0)));
        rig.exit(id, 2, second);
        rig.exit(id, 1, Exit::Success);
        assert_eq!(rig.job(id).state(), state);
    }
}

#[test]
fn one_fault_that_takes_every_worker_uses_one_retry() {
    let mut rig = Rig::new(&[4]);
    let id = rig.submit(JobSpec { retries: 1, ..job("4", Resize::Never) });
    rig.exit_all(id, &crash());
    assert_eq!((rig.job(id).failures(), rig.serials(id)), (1, vec![5, 6, 7, 8]));
    rig.exit_all(id, &crash());
    let outcome =
        Outcome::Failed { cause: "worker 5 on n1 exited with code 1".into(), exit_code: Some(1) };
    assert_eq!(rig.job(id).ended(), Some((rig.now, &outcome)));
}

#[test]
fn a_cancelled_job_keeps_its_device_until_its_worker_has_ended() {
    let mut rig = Rig::new(&[1]);
    let [first, second] = [(); 2].map(|()| rig.submit(job("1", Resize::Never)));
    rig.send(Event::Cancel(first));
    assert!(rig.is_stopping(first) && rig.serials(second).is_empty());
    rig.exit(first, 1, Exit::Interrupted);
    assert_eq!((rig.job(first).state(), rig.size(second)), (JobState::Cancelled, 1));
}

#[test]
fn a_drained_node_keeps_its_rigid_job_and_loses_its_malleable_one() {
    let mut rig = Rig::new(&[2]);
    let [rigid, malleable] =
        [Resize::Never, Resize::Restart].map(|mode| rig.submit(job("1", mode)));
    rig.add_node(2);
    rig.send(Event::Drain { node: "n1".into(), drained: true });
    assert!(!rig.is_stopping(rigid));
    rig.exit(malleable, 1, Exit::Interrupted);
    assert_eq!(rig.worker(malleable, 2).node.as_str(), "n2");
}
