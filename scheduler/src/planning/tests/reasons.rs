use super::fixtures::{at, cluster, malleable, rate, rigid};
use super::limits::gpu_limit;
use crate::planning::{Peak, RateUnit, Settings, Snapshot, reason};
use crate::{JobId, Watts};

fn why(snapshot: Snapshot) -> String {
    reason(&snapshot.planned(), &Settings::default(), JobId(1))
        .words(&RateUnit::money("EUR"))
        .to_string()
}

#[test]
fn a_size_is_explained_by_speed() {
    let job = malleable(1, 100.0, &[1, 2]);
    assert_eq!(why(cluster(2, [job.clone()])), "no other size would finish sooner");
    let flat = job
        .clone()
        .with_configurations(|configuration| configuration.step_s = 1.0 / configuration.step_s);
    assert_eq!(why(cluster(2, [flat])), "more GPUs would not make it faster");
    let settled = job.restarting_in(60.0).running_on(1);
    assert_eq!(
        why(cluster(2, [settled])),
        "another size would gain too little to pay for the resize"
    );
}

#[test]
fn a_wait_names_what_is_in_the_way_and_for_how_long() {
    let alone = cluster(2, [malleable(1, 1000.0, &[1, 2])]);
    let mut taken = alone.clone();
    taken.tasks.push(rigid(2, 90.0, 2).running_on(2));
    assert_eq!(why(taken), "the GPUs that it could use are taken for another 1m 30s");
    let restricted = Snapshot { restrictions: gpu_limit(1, 0.0, 60.0), ..alone.clone() };
    assert_eq!(why(restricted), "a restriction leaves no more GPUs for it for another 1m");
    let ruled = Snapshot { ceiling: gpu_limit(0, 0.0, 3590.0), ..alone };
    assert_eq!(why(ruled), "the budget leaves no GPUs for it for another 1h");
    assert_eq!(
        why(cluster(2, [rigid(1, 10.0, 4)])),
        "the cluster has no devices that it can run on"
    );
}

#[test]
fn a_price_is_given_as_the_reason_and_an_estimate_is_labelled() {
    let due = |seconds| Snapshot {
        rate: rate(3600.0, &[200.0, 20.0]),
        rate_known_until: at(7200.0),
        ..cluster(1, [malleable(1, 3600.0, &[1]).promised_by(seconds)])
    };
    assert_eq!(
        why(due(7200.0)),
        "it waits for cheaper power: 20.0 EUR/MWh in 1h, against 200 EUR/MWh now"
    );
    assert!(why(due(9000.0)).ends_with("(the plan rests on an estimate of the signal)"));
    assert!(
        why(due(3600.0)).ends_with("at 200 EUR/MWh, since power gets no cheaper in the next 1h")
    );
    let too_few = "it runs at 200 EUR/MWh: the cheaper hours (down to 20.0 EUR/MWh) in the 1h 1m";
    let snapshot = Snapshot { now: at(1.0), ..due(3661.0) };
    let tasks = vec![malleable(1, 3660.0, &[1]).promised_by(3661.0)];
    assert!(why(Snapshot { tasks, ..snapshot }).starts_with(too_few));
}

#[test]
fn a_short_restriction_is_not_blamed_for_a_long_wait() {
    let snapshot = Snapshot {
        rate: rate(36e3, &[200.0, 20.0]),
        restrictions: gpu_limit(0, 0.0, 180.0),
        ..cluster(1, [malleable(1, 3600.0, &[1]).promised_by(1e5)])
    };
    assert_eq!(why(snapshot), "a restriction leaves no GPUs for it for another 3m");
}

#[test]
fn a_rigid_job_is_told_that_the_gap_is_too_short() {
    let snapshot =
        Snapshot { restrictions: gpu_limit(0, 60.0, 180.0), ..cluster(1, [rigid(1, 99.0, 1)]) };
    assert!(
        why(snapshot).ends_with("would not end before a restriction leaves no GPUs for it in 1m")
    );
}

#[test]
fn an_exceeded_budget_is_visible() {
    let snapshot = cluster(2, [malleable(1, 200.0, &[1, 2]).promised_by(100.0)]);
    let snapshot = Snapshot { ceiling: gpu_limit(1, 0.0, 1000.0), ..snapshot };
    assert_eq!(why(snapshot), "the budget is exceeded to keep its deadline");
}

#[test]
fn other_jobs_are_blamed_only_if_the_job_would_run_without_them() {
    let beside_another = |rates: &[f64]| Snapshot {
        rate: rate(36e3, rates),
        ..cluster(
            1,
            [malleable(1, 3600.0, &[1]).promised_by(1e5), rigid(2, 600.0, 1).running_on(1)],
        )
    };
    let dear = "it waits for cheaper power: 20.0 EUR/MWh in 10h, against 200 EUR/MWh now";
    assert!(why(beside_another(&[200.0, 20.0])).starts_with(dear));
    let taken = "the GPUs that it could use are taken for another 10m";
    assert_eq!(why(beside_another(&[20.0, 200.0])), taken);
}

#[test]
fn a_wait_at_a_flat_price_is_put_down_to_the_demand_charge() {
    let tasks = [rigid(1, 3600.0, 1).promised_by(9000.0), rigid(2, 3600.0, 1).running_on(1)];
    let snapshot = Snapshot {
        rate: rate(36e3, &[100.0]),
        peak: Some(Peak { charge: 15.0, paid: Watts(0.0), period_end: at(1e5) }),
        ..cluster(2, tasks)
    };
    assert!(why(snapshot).ends_with("the peak that the demand charge is paid on; it starts in 1h"));
}

#[test]
fn a_restriction_that_leaves_room_for_a_smaller_size_is_not_blamed() {
    let tasks = [malleable(1, 1000.0, &[1, 2]), rigid(2, 90.0, 2).running_on(2)];
    let snapshot = Snapshot { restrictions: gpu_limit(3, 0.0, 600.0), ..cluster(2, tasks) };
    assert_eq!(why(snapshot), "the GPUs that it could use are taken for another 1m 30s");
}

#[test]
fn a_limit_that_follows_is_not_counted_as_time_that_the_gpus_are_taken() {
    let tasks = [malleable(1, 1000.0, &[1, 2]), rigid(2, 90.0, 2).running_on(2)];
    let snapshot = Snapshot { restrictions: gpu_limit(0, 90.0, 600.0), ..cluster(2, tasks) };
    assert_eq!(why(snapshot), "the GPUs that it could use are taken for another 1m 30s");
}
