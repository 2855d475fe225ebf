//! Random histories. Every plan on the way must pass the checker.

use std::sync::Arc;

use super::random::Generator;
use crate::planning::{
    Arrival, GpuGroup, Limits, Obstacle, Plan, Reason, Settings, Snapshot, Task, broken_promises,
    budget, reason,
};
use crate::{Gpus, Instant, Span};

const SEEDS: u64 = 40;
const EVENTS: usize = 14;

fn submit(snapshot: &mut Snapshot, task: Task) {
    let window = task.deadline.map(|deadline| deadline - snapshot.now);
    let gpu_hours = window.unwrap_or(Span::from_secs(10)).hours();
    Arc::make_mut(&mut snapshot.arrivals).push(Arrival { at: snapshot.now, gpu_hours, window });
    if !task.promised || snapshot.admit(task.clone()).is_err() {
        snapshot.tasks.push(Task { promised: false, ..task });
    }
}

/// Jobs come and run exactly as forecast. Returns the last plan.
fn exact_history(seed: u64) -> Arc<Plan> {
    let mut generator = Generator::new(seed);
    let mut snapshot = generator.cluster();
    for _ in 0..EVENTS {
        let task = generator.task(snapshot.now);
        submit(&mut snapshot, task);
        assert_eq!(broken_promises(&snapshot, &snapshot.plan), [], "seed {seed}");
        snapshot = snapshot.planned();
        assert_eq!(broken_promises(&snapshot, &snapshot.plan), [], "seed {seed}");
        if generator.chance(0.7) {
            for (task, end) in snapshot.advance(snapshot.now + generator.hours(1.0)) {
                assert!(!task.promised || Some(end) <= task.deadline, "seed {seed}");
            }
        }
    }
    snapshot.plan
}

/// Holds a reason against the snapshot and its plan, without the search's help.
fn is_true(snapshot: &Snapshot, task: &Task, reason: Reason) -> bool {
    let Snapshot { now: at, plan, .. } = snapshot;
    let runs = plan.allotment_at(task.id, *at).is_some();
    let starts_in = |span| !runs && plan.next_start(task.id, *at) == Some(*at + span);
    let rates =
        |span| snapshot.rate.iter().flat_map(move |it| it.pieces(*at, *at + span)).map(|it| it.2);
    let is_limited =
        |limits: &Limits, when| limits.gpus.at(when).is_some() || limits.power.at(when).is_some();
    let is_in_force = |by, when| match by {
        Obstacle::Restriction => is_limited(&snapshot.restrictions, when),
        Obstacle::Ceiling => is_limited(&snapshot.ceiling, when),
        _ => {
            let others = snapshot.tasks.iter().filter(|other| other.id != task.id);
            let is_short = |group: &GpuGroup| group.capacity.at(when) < Gpus::whole(8);
            others.filter_map(|other| plan.allotment_at(other.id, when)).next().is_some()
                || snapshot.gpu_groups.iter().any(is_short)
        }
    };
    let moment = Span::from_millis(1);
    match reason {
        Reason::HeldBack { by, running, changes_in } => {
            let last = changes_in.map_or(*at, |span| *at + span - moment);
            running == runs && is_in_force(by, *at) && is_in_force(by, last)
        }
        Reason::NoGap { by, closes_in } => task.rigid && !runs && is_in_force(by, *at + closes_in),
        Reason::DearPower { running, now, then, cheaper_in, .. } => {
            let begins = plan.segments(task.id).iter().any(|it| it.start == *at + cheaper_in);
            running == runs
                && then < now
                && begins
                && rates(Instant::NEVER - *at).any(|it| it <= then + 1e-6)
        }
        Reason::CheapPower { now, due_in, .. } => {
            runs && rates(moment).eq([now]) && rates(due_in).all(|it| it >= now - 0.021 * it.abs())
        }
        Reason::CannotWait { now, lowest, due_in, .. } => {
            runs && lowest < now && rates(moment).eq([now]) && rates(due_in).any(|it| it == lowest)
        }
        Reason::AwaitingBetterGpus { starts_in: span } | Reason::NoGain { starts_in: span } => {
            starts_in(span)
        }
        Reason::RoomForArrivals { starts_in: span } => {
            starts_in(span) && snapshot.rate.is_some() && snapshot.arrivals.len() > 1
        }
        Reason::RaisesPeak { starts_in: span } => starts_in(span) && snapshot.peak.is_some(),
        Reason::NotYetFree { starts_in: span } => starts_in(span) && *at + span <= task.not_before,
        Reason::CannotFinish { running } => running == runs && plan.finish(task.id).is_none(),
        Reason::NoDevices => !runs,
        Reason::AboveCeiling => runs && is_limited(&snapshot.ceiling, *at),
        Reason::Rigid => runs && task.rigid,
        Reason::UnknownLength => runs && !task.forecast.length_known,
        Reason::Fastest
        | Reason::MoreWouldNotHelp
        | Reason::ResizeNotWorthIt
        | Reason::Thrifty { .. }
        | Reason::Damped { .. } => runs,
    }
}

/// Estimates change, capacity goes, restrictions come, and plans are old or missing.
fn disturbed_history(seed: u64) {
    let mut generator = Generator::new(seed);
    let mut snapshot = generator.cluster();
    for _ in 0..EVENTS {
        let (task, old_plan) = (generator.task(snapshot.now), snapshot.plan.clone());
        submit(&mut snapshot, task);
        snapshot = snapshot.planned();
        for task in &snapshot.tasks {
            let reason = reason(&snapshot, &Settings::default(), task.id);
            assert!(is_true(&snapshot, task, reason), "seed {seed}: job {} {reason:?}", task.id);
        }
        assert!(budget(&snapshot).at(snapshot.now) <= Gpus::whole(16), "seed {seed}");
        snapshot.advance(snapshot.now + generator.hours(1.0));

        if generator.chance(0.3) {
            generator.disturb(&mut snapshot);
        }
        for task in &mut snapshot.tasks {
            if generator.chance(0.3) {
                generator.perturb(task);
            }
        }
        if generator.chance(0.2) {
            snapshot.plan = if generator.chance(0.5) { old_plan } else { Arc::default() };
        }
        snapshot = snapshot.repaired();
    }
}

#[test]
fn with_exact_profiles_no_promise_is_broken() {
    (0..SEEDS).for_each(|seed| drop(exact_history(seed)));
}

#[test]
fn whatever_happens_no_plan_exceeds_capacity_or_a_restriction() {
    (0..SEEDS).for_each(disturbed_history);
}

#[test]
fn the_reasons_hold_where_a_limit_follows_other_jobs_or_a_running_job_is_to_stop() {
    [332, 492, 1028, 1303, 1389].into_iter().for_each(disturbed_history);
}

#[test]
#[ignore = "takes a minute"]
fn the_properties_hold_for_many_more_seeds() {
    for seed in SEEDS..8 * SEEDS {
        exact_history(seed);
        disturbed_history(seed);
    }
}

#[test]
fn a_seed_gives_one_result() {
    for seed in 0..4 {
        assert_eq!(exact_history(seed), exact_history(seed));
    }
}

#[test]
fn without_a_promise_no_job_is_planned_above_the_ceiling() {
    for seed in 0..SEEDS {
        let mut generator = Generator::new(seed);
        let mut snapshot = generator.cluster();
        let tasks = (0..8).map(|_| Task { promised: false, ..generator.task(Instant::EPOCH) });
        snapshot.tasks = tasks.collect();
        let snapshot = snapshot.planned();
        let mut as_restriction = Snapshot { restrictions: snapshot.ceiling.clone(), ..snapshot };
        as_restriction.adopt(Plan::clone(&as_restriction.plan));
    }
}

#[test]
fn the_finish_offered_in_place_of_a_deadline_can_be_promised() {
    let mut offers = 0;
    for seed in 0..SEEDS {
        let mut generator = Generator::new(seed);
        let mut snapshot = generator.cluster();
        for _ in 0..8 {
            let task = Task {
                promised: true,
                deadline: Some(snapshot.now + generator.hours(2.0)),
                ..generator.task(snapshot.now)
            };
            if let Some(offer) = snapshot.admit(task.clone()).err().and_then(|earliest| earliest.0)
            {
                assert!(Some(offer) > task.deadline, "seed {seed}");
                assert_eq!(
                    snapshot.admit(Task { deadline: Some(offer), ..task }),
                    Ok(()),
                    "seed {seed}"
                );
                offers += 1;
            }
        }
    }
    assert!(offers > SEEDS, "{offers}");
}
