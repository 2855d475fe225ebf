use super::fixtures::{at, cluster, malleable, rigid};
use crate::planning::{EarliestFinish, Task, broken_promises};
use crate::{Gpus, Instant, JobId, Span};

#[test]
fn a_hopeless_deadline_is_refused_with_the_earliest_finish() {
    let refusal = cluster(4, []).admit(malleable(1, 400.0, &[1, 2, 4]).promised_by(50.0));
    assert_eq!(refusal, Err(EarliestFinish(Some(at(100.0)))));
}

#[test]
fn a_newcomer_waits_for_a_promise_that_has_no_time_to_spare() {
    let mut snapshot = cluster(4, [malleable(1, 400.0, &[4]).promised_by(100.0)]).planned();
    let refusal = snapshot.admit(malleable(2, 40.0, &[4]).promised_by(50.0));
    assert_eq!(refusal, Err(EarliestFinish(Some(at(110.0)))));
}

#[test]
fn a_promise_with_time_to_spare_makes_way() {
    let mut snapshot = cluster(4, [malleable(1, 400.0, &[4]).promised_by(200.0)]).planned();
    let refusal = snapshot.admit(malleable(2, 40.0, &[4]).promised_by(5.0));
    assert_eq!(refusal, Err(EarliestFinish(Some(at(10.0)))));
    snapshot.admit(malleable(2, 40.0, &[4]).promised_by(10.0)).unwrap();
    assert_eq!((snapshot.finish(2), snapshot.finish(1)), (Some(10.0), Some(110.0)));
}

#[test]
fn a_running_rigid_job_is_not_stopped_for_a_promise() {
    let mut snapshot = cluster(4, [rigid(1, 100.0, 4).running_on(4)]).planned();
    let refusal = snapshot.admit(rigid(2, 10.0, 1).promised_by(50.0));
    assert_eq!(refusal, Err(EarliestFinish(Some(at(110.0)))));
}

#[test]
fn a_promise_includes_its_slack() {
    let task = Task { slack: Span::from_secs(20), ..rigid(1, 100.0, 1).promised_by(110.0) };
    assert_eq!(cluster(1, []).admit(task), Err(EarliestFinish(Some(at(120.0)))));
}

#[test]
fn nothing_is_offered_when_the_capacity_ends_first() {
    let mut snapshot = cluster(1, []);
    snapshot.gpu_groups[0].capacity.update(at(50.0), Instant::NEVER, |_| Gpus::ZERO);
    assert_eq!(snapshot.admit(rigid(1, 100.0, 1).promised_by(500.0)), Err(EarliestFinish(None)));
}

#[test]
fn a_deadline_job_of_unknown_length_runs_at_once() {
    let mut snapshot = cluster(4, [malleable(1, 400.0, &[4]).running_on(4)]).planned();
    snapshot.admit(malleable(2, 1e6, &[1, 4]).of_unknown_length().promised_by(60.0)).unwrap();
    let snapshot = snapshot.planned();
    assert_eq!((snapshot.size(2), broken_promises(&snapshot, &snapshot.plan)), (4, vec![]));
}

#[test]
fn among_jobs_of_unknown_length_the_nearer_deadline_goes_first() {
    let unknown = |id, guess, deadline| {
        malleable(id, guess, &[1, 2, 4]).of_unknown_length().promised_by(deadline)
    };
    for guess in [400.0, 14_400.0, 40_000.0] {
        let (near, far) = (unknown(1, 14_400.0, 600.0), unknown(2, guess, 172_800.0));
        for tasks in [[near.clone().running_on(4), far.clone()], [near, far.running_on(4)]] {
            let snapshot = cluster(4, tasks).planned();
            assert_eq!((snapshot.size(1), snapshot.size(2)), (4, 0), "{guess}");
        }
    }
}

#[test]
fn lost_capacity_breaks_as_few_promises_as_it_must() {
    let tasks = [(1, 100.0), (2, 100.0), (3, 300.0)];
    let tasks = tasks.map(|(id, deadline)| malleable(id, 100.0, &[1]).promised_by(deadline));
    let mut snapshot = cluster(3, tasks).planned();
    snapshot.gpu_groups[0].capacity.update(Instant::DAWN, Instant::NEVER, |_| Gpus::ONE);
    let snapshot = snapshot.planned();
    let broken = broken_promises(&snapshot, &snapshot.plan);
    let [JobId(late)] = broken[..] else { panic!("{broken:?}") };
    assert_eq!((snapshot.finish(late), snapshot.finish(3)), (Some(200.0), Some(300.0)));
}
