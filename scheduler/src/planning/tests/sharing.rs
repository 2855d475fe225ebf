//! Without a signal: completion time, priorities, and jobs of every kind together.

use super::fixtures::{at, cluster, configuration, group, malleable, rigid, task};
use crate::planning::{CostSearch, Phase, Settings, Snapshot, Task};
use crate::{Gpus, Instant};

#[test]
fn jobs_take_the_gpu_types_that_keep_their_deadlines_soonest() {
    let job = |id, fast_s, slow_s, deadline| {
        let configurations = vec![configuration("a", 1, fast_s), configuration("b", 1, slow_s)];
        Task {
            rigid: true,
            deadline: Some(at(deadline)),
            ..task(id, vec![Phase { steps: 1.0, configurations }])
        }
    };
    let tasks = [job(1, 6.0, 20.0, 6.0), job(2, 3.0, 12.0, 30.0), job(3, 8.0, 9.0, 30.0)];
    let snapshot =
        Snapshot { gpu_groups: vec![group("a", 1), group("b", 1)], ..cluster(0, tasks) }.planned();
    assert_eq!([1, 2, 3].map(|job| snapshot.finish(job).unwrap()), [6.0, 9.0, 9.0]);
}

#[test]
fn a_finite_weight_trades_tardiness_for_completion_time() {
    let first_to_run = |tardiness_weight| {
        let long = Task { deadline: Some(at(100.0)), ..rigid(1, 100.0, 1) };
        let mut snapshot = cluster(1, [long, rigid(2, 10.0, 1)]);
        snapshot.replan(&CostSearch::new(Settings { tardiness_weight, ..Settings::default() }));
        [1, 2].into_iter().find(|&job| snapshot.size(job) > 0)
    };
    assert_eq!([None, Some(10.0), Some(8.0)].map(first_to_run), [Some(1), Some(1), Some(2)]);
}

#[test]
fn a_higher_priority_goes_before_a_shorter_job() {
    let urgent = Task { priority: 1, ..rigid(2, 500.0, 1) };
    assert_eq!(cluster(1, [rigid(1, 10.0, 1), urgent]).planned().size(2), 1);
}

#[test]
fn jobs_that_scale_poorly_share_the_cluster() {
    let job = |id| {
        malleable(id, 1000.0, &[1, 2, 4]).with_configurations(|configuration| {
            configuration.step_s = configuration.step_s.powf(0.3)
        })
    };
    let snapshot = cluster(4, [job(1), job(2)]).planned();
    assert_eq!((snapshot.size(1), snapshot.size(2)), (2, 2));
}

#[test]
fn a_malleable_job_grows_when_a_rigid_one_ends() {
    let snapshot = cluster(4, [rigid(1, 100.0, 3).running_on(3), malleable(2, 500.0, &[1, 4])]);
    assert_eq!(snapshot.planned().segments(2), [(0.0, 100.0, 1), (100.0, 200.0, 4)]);
}

#[test]
fn an_evolving_job_changes_size_with_its_phases() {
    let phase = |size| Phase { steps: 100.0, configurations: vec![configuration("a", size, 1.0)] };
    let snapshot = cluster(4, [task(1, vec![phase(1), phase(4)]), rigid(2, 100.0, 3)]).planned();
    assert_eq!(snapshot.segments(1), [(0.0, 100.0, 1), (100.0, 200.0, 4)]);
    assert_eq!(snapshot.finish(2), Some(100.0));
}

#[test]
fn jobs_that_need_part_of_a_gpu_share_one() {
    let job = |id| {
        rigid(id, 100.0, 1)
            .with_configurations(|configuration| configuration.gpus = Gpus::from_milli(400))
    };
    let snapshot = cluster(1, [1, 2, 3].map(job)).planned();
    assert_eq!([1, 2, 3].map(|job| snapshot.size(job)).iter().sum::<u32>(), 2);
}

#[test]
fn a_range_of_hundreds_of_sizes_still_reaches_the_largest() {
    let sizes: Vec<_> = (1..=500).collect();
    assert_eq!(cluster(300, [malleable(1, 1e6, &sizes)]).planned().size(1), 300);
}

#[test]
fn a_stream_of_short_jobs_does_not_starve_a_long_wide_one() {
    let mut snapshot = cluster(2, [rigid(1, 200.0, 2)]);
    let started = (2..1000).any(|id| {
        snapshot.tasks.push(Task { submitted: snapshot.now, ..rigid(id, 20.0, 1) });
        snapshot.replan(&CostSearch::default());
        snapshot.advance(snapshot.now + crate::Span::from_secs(10));
        snapshot.tasks[0].running.is_some()
    });
    assert!(started && snapshot.now < at(2000.0), "{:?}", snapshot.now);
}

#[test]
fn a_job_that_outlasts_the_capacity_does_what_it_can_after_those_that_fit() {
    let mut snapshot = cluster(2, [malleable(1, 1000.0, &[1, 2]), malleable(2, 20.0, &[2])]);
    snapshot.gpu_groups[0].capacity.update(at(100.0), Instant::NEVER, |_| Gpus::ZERO);
    let snapshot = snapshot.planned();
    assert_eq!((snapshot.finish(1), snapshot.finish(2)), (None, Some(10.0)));
    assert_eq!(snapshot.segments(1), [(10.0, 100.0, 2)]);
}

#[test]
fn with_no_effort_every_job_still_has_a_plan() {
    let mut snapshot = cluster(2, (1..20).map(|id| rigid(id, 10.0 * id as f64, 1)));
    snapshot.replan(&CostSearch::new(Settings { effort: 0.0, ..Settings::default() }));
    assert!((1..20).all(|job| snapshot.finish(job).is_some()));
}

#[test]
fn absurd_figures_give_a_valid_plan() {
    for rate in
        [None, super::fixtures::rate(1.0, &[0.0]), super::fixtures::rate(1.0, &[1e300, -1e300])]
    {
        let tasks = [
            malleable(1, 1e300, &[1, 2]),
            malleable(2, 0.0, &[1]).promised_by(1e300),
            rigid(3, 10.0, 1).with_configurations(|configuration| configuration.step_s = 0.0),
            rigid(4, 1e300, 1),
            rigid(5, 10.0, 64),
            task(6, Vec::new()),
            Task { priority: i32::MIN, ..rigid(7, 10.0, 1).promised_by(-5.0) },
        ];
        let snapshot = Snapshot { rate, ..cluster(4, tasks) }.planned();
        assert!(snapshot.finish(7).is_some() && snapshot.finish(5).is_none());
    }
}
