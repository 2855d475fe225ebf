//! Restrictions and the admin's ceiling.

use super::fixtures::{at, cluster, configuration, malleable, rigid, task};
use crate::planning::{Configuration, Limits, Phase, Snapshot, Task, broken_promises, budget};
use crate::{Gpus, JobId, Watts};

pub fn gpu_limit(gpus: u32, from: f64, until: f64) -> Limits {
    let mut limits = Limits::default();
    limits.gpus.update(at(from), at(until), |_| Some(Gpus::whole(gpus)));
    limits
}

#[test]
fn a_sudden_restriction_shrinks_then_pauses_and_only_then_stops_rigid_jobs() {
    let flexible = |id| malleable(id, 1000.0, &[1, 2, 3]).running_on(3);
    let busy = cluster(8, [rigid(1, 1000.0, 2).running_on(2), flexible(2), flexible(3)]).planned();
    for (gpus, rigid_size, running) in [(4, 2, 2), (3, 2, 1), (2, 2, 0), (1, 0, 1), (0, 0, 0)] {
        let repaired =
            Snapshot { restrictions: gpu_limit(gpus, 0.0, 500.0), ..busy.clone() }.repaired();
        for snapshot in [repaired.clone(), repaired.planned()] {
            let found = [2, 3].into_iter().filter(|&job| snapshot.size(job) > 0).count();
            assert_eq!((snapshot.size(1), found), (rigid_size, running), "{gpus} GPUs");
        }
    }
}

#[test]
fn a_restriction_is_met_beside_a_rigid_job_whose_draw_will_rise() {
    let phases = [100.0, 400.0].map(|watts| {
        let configuration = Configuration { watts: Watts(watts), ..configuration("a", 1, 1.0) };
        Phase { steps: 100.0, configurations: vec![configuration] }
    });
    let evolving = Task { rigid: true, priority: 1, ..task(1, phases.into()) };
    let tasks = [evolving, rigid(2, 500.0, 1), malleable(3, 500.0, &[1])];
    let mut snapshot = cluster(3, tasks.map(|task| task.running_on(1))).planned();
    snapshot.restrictions.power.update(at(0.0), at(500.0), |_| Some(Watts(550.0)));
    let repaired = snapshot.repaired();
    assert_eq!([1, 2, 3].map(|job| repaired.size(job)), [1, 0, 0]);
}

#[test]
fn a_restriction_wins_over_a_promised_deadline() {
    let task = malleable(1, 400.0, &[1, 4]).promised_by(100.0);
    let snapshot =
        Snapshot { restrictions: gpu_limit(1, 0.0, 40.0), ..cluster(4, [task]) }.planned();
    assert_eq!(snapshot.segments(1), [(0.0, 40.0, 1), (40.0, 130.0, 4)]);
    assert_eq!(broken_promises(&snapshot, &snapshot.plan), [JobId(1)]);
}

#[test]
fn a_rigid_job_is_not_started_into_a_known_restriction() {
    let tasks = [rigid(1, 100.0, 1), rigid(2, 30.0, 1)];
    let snapshot =
        Snapshot { restrictions: gpu_limit(0, 50.0, 60.0), ..cluster(2, tasks) }.planned();
    assert_eq!((snapshot.segments(1), snapshot.finish(2)), (vec![(60.0, 160.0, 1)], Some(30.0)));
}

#[test]
fn a_limit_on_power_counts_the_idle_gpus() {
    let mut snapshot = cluster(4, [malleable(1, 100.0, &[1, 2, 3, 4])]);
    snapshot.restrictions.power.update(at(0.0), at(1000.0), |_| Some(Watts(799.0)));
    assert_eq!(snapshot.planned().size(1), 2);
}

#[test]
fn the_ceiling_is_exceeded_only_for_a_promise_and_by_as_little_as_possible() {
    let promised = malleable(1, 250.0, &[1, 2, 3, 4]).promised_by(100.0);
    let hopeful = Task { deadline: Some(at(50.0)), ..malleable(2, 100.0, &[1, 2, 3, 4]) };
    let snapshot =
        Snapshot { ceiling: gpu_limit(2, 0.0, 1000.0), ..cluster(8, [promised, hopeful]) }
            .planned();
    let excess =
        |(start, end, size): (f64, f64, u32)| (end - start) * f64::from(size.saturating_sub(2));
    let excess: f64 = snapshot.segments(1).into_iter().map(excess).sum();
    assert!((excess - 50.0).abs() < 0.1, "{:?}", snapshot.segments(1));
    assert!(snapshot.finish(1) <= Some(100.0) && snapshot.size(2) == 0);
    assert_eq!(budget(&snapshot).at(at(1.0)), Gpus::whole(2));
}

#[test]
fn a_promise_that_can_wait_stays_under_a_new_ceiling() {
    let task = malleable(1, 400.0, &[1, 4]).promised_by(1000.0).running_on(4);
    let snapshot = Snapshot { ceiling: gpu_limit(1, 0.0, 100.0), ..cluster(4, [task]).planned() };
    assert_eq!(snapshot.repaired().size(1), 1);
}
