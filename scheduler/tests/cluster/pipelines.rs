//! Arrays, jobs that wait for others, and changes to a job.

#![allow(clippy::unwrap_used)]

use ebbtide_scheduler::cluster::*;
use ebbtide_scheduler::energy::Limit;
use ebbtide_scheduler::planning::EarliestFinish;
use ebbtide_scheduler::profile::Declared;
use ebbtide_scheduler::{Instant, JobId, Resize, Span};

use crate::rig::{Rig, crash, job};

/// With its margin, it is planned to take 12.5 hours.
fn stage(after: &[JobId]) -> JobSpec {
    JobSpec { after: after.into(), ..job("1", Resize::Restart) }
}

fn due_in(rig: &Rig, hours: i64, spec: JobSpec) -> JobSpec {
    JobSpec { deadline: Some(rig.now + Span::from_hours(hours)), ..spec }
}

fn running(rig: &Rig) -> Vec<u64> {
    rig.cluster.jobs().filter(|job| !job.workers().is_empty()).map(|job| job.id.0).collect()
}

fn amend(rig: &mut Rig, job: JobId, amendment: Amendment) -> Result<Admission, Refusal> {
    rig.try_send(Event::Amend { job, amendment }).map(Option::unwrap)
}

fn hold(rig: &mut Rig, job: JobId, held: bool) -> Result<Admission, Refusal> {
    amend(rig, job, Amendment { held: Some(held), ..Amendment::default() })
}

fn why(rig: &Rig, id: JobId) -> String {
    rig.cluster.why(rig.now, id).unwrap().to_string()
}

fn planned(rig: &Rig, id: JobId) -> (Instant, Instant) {
    let plan = rig.cluster.plan();
    (plan.next_start(id, rig.now).unwrap(), plan.finish(id).unwrap())
}

#[test]
fn an_array_never_runs_more_than_its_limit_and_any_end_lets_the_next_in() {
    let mut rig = Rig::new(&[8]);
    rig.submit_array("0-4%2", stage(&[])).unwrap();
    assert_eq!(running(&rig), [2, 3]);
    assert!(why(&rig, JobId(4)).contains("2 at a time"));
    rig.exit_all(JobId(3), &Exit::Success);
    assert_eq!(running(&rig), [2, 4]);
    rig.send(Event::Cancel(JobId(4)));
    assert_eq!(running(&rig), [2, 4], "its workers have yet to stop");
    rig.exit_all(JobId(4), &Exit::Interrupted);
    rig.restart_manager();
    rig.wait(Span::from_secs(1));
    assert_eq!(running(&rig), [2, 5]);
}

#[test]
fn a_released_member_does_not_take_the_turn_of_one_that_runs() {
    let mut rig = Rig::new(&[8]);
    rig.submit_array("0-2%1", JobSpec { held: true, ..stage(&[]) }).unwrap();
    assert_eq!(running(&rig), []);
    hold(&mut rig, JobId(4), false).unwrap();
    hold(&mut rig, JobId(1), false).unwrap();
    assert!(running(&rig) == [4] && !rig.is_stopping(JobId(4)));
}

#[test]
fn a_job_starts_only_when_every_member_of_the_array_before_it_has_succeeded() {
    let mut rig = Rig::new(&[8]);
    rig.submit_array("0-1", stage(&[])).unwrap();
    let summary = rig.submit(stage(&[JobId(1)]));
    rig.exit_all(JobId(2), &Exit::Success);
    assert_eq!((running(&rig), rig.job(summary).eligible), (vec![3], None));
    assert_eq!(why(&rig, summary), "it waits for job 1 to succeed");
    rig.exit_all(JobId(3), &Exit::Success);
    assert_eq!((running(&rig), rig.job(summary).eligible), (vec![4], Some(rig.now)));
}

#[test]
fn a_failure_ends_the_whole_chain_and_a_rerun_brings_it_back() {
    let mut rig = Rig::new(&[8]);
    let first = rig.submit(JobSpec { retries: 0, ..stage(&[]) });
    let second = rig.submit(stage(&[first]));
    let third = rig.submit(stage(&[second]));
    rig.exit_all(first, &crash());
    let cause = "it was to start after job 2, which has failed".into();
    assert_eq!(rig.job(third).ended().unwrap().1, &Outcome::Failed { cause, exit_code: None });
    let refusal = Refusal::AwaitsUnsuccessful { job: first, state: JobState::Failed };
    assert_eq!(rig.try_submit(stage(&[first])), Err(refusal.clone()));

    let rerun = |rig: &mut Rig, id| rig.try_send(Event::Rerun(vec![rig.job(id).clone()]));
    assert_eq!(rerun(&mut rig, second), Err(refusal));
    rerun(&mut rig, first).unwrap();
    rerun(&mut rig, second).unwrap();
    assert_eq!((running(&rig), rig.serials(first)), (vec![1], vec![2]));
    assert_eq!(rerun(&mut rig, first), Err(Refusal::StillLive(first)));
    rig.exit_all(first, &Exit::Success);
    assert_eq!(running(&rig), [2]);
}

#[test]
fn a_deadline_on_the_last_stage_is_promised_for_the_whole_chain_or_not_at_all() {
    let mut rig = Rig::new(&[1]);
    let first = rig.submit(stage(&[]));
    let second = rig.submit(stage(&[first]));
    let declined = rig.try_submit(due_in(&rig, 30, stage(&[second])));
    let Ok(Admission::Declined(EarliestFinish(Some(earliest)))) = declined else {
        panic!("{declined:?}");
    };
    assert!((37.5..38.0).contains(&(earliest - rig.now).hours()));
    let last = rig.submit(JobSpec { deadline: Some(earliest), ..stage(&[second]) });

    // The first two stages have no deadline of their own, and yet nothing takes their time.
    let rival = JobSpec { priority: 9, ..due_in(&rig, 20, stage(&[])) };
    assert!(matches!(rig.try_submit(rival), Ok(Admission::Declined(_))));
    rig.submit(JobSpec { priority: 9, ..stage(&[]) });
    rig.restart_manager();
    rig.wait(Span::from_secs(1));
    let [a, b, c] = [first, second, last].map(|id| planned(&rig, id));
    assert!(a.1 <= b.0 && b.1 <= c.0 && c.1 <= earliest, "{a:?} {b:?} {c:?}");
    assert_eq!((rig.job(last).promise, running(&rig)), (Some(Promise::Made), vec![1]));
}

#[test]
fn a_chain_that_must_wait_for_capacity_gives_that_time_to_its_first_stage() {
    let mut rig = Rig::new(&[1]);
    let long = Declared::Duration { length: Span::from_hours(80), size: 1 };
    rig.submit(JobSpec { declared: long, ..job("1", Resize::Never) });
    let first = rig.submit(stage(&[]));
    rig.submit(due_in(&rig, 127, stage(&[first])));
}

#[test]
fn a_chain_that_falls_behind_says_so_and_recovers() {
    let mut rig = Rig::new(&[2]);
    let first = rig.submit(stage(&[]));
    let last = rig.submit(due_in(&rig, 30, stage(&[first])));
    let mut promise_with_no_gpus_for = |hours| {
        rig.restrict_until(Limit::Gpus(0), rig.now + Span::from_hours(hours));
        rig.job(last).promise.unwrap()
    };
    assert_eq!(promise_with_no_gpus_for(4), Promise::Made, "past its window, but still in time");
    assert_eq!(promise_with_no_gpus_for(6), Promise::Broken);
    assert_eq!(promise_with_no_gpus_for(1), Promise::Made);
    assert!(planned(&rig, first).1 <= planned(&rig, last).0);
}

#[test]
fn an_arrays_deadline_counts_its_limit_and_is_promised_to_all_members_or_none() {
    let mut rig = Rig::new(&[3]);
    for indices in ["0-5%2", "0-6"] {
        let answer = rig.submit_array(indices, due_in(&rig, 30, stage(&[])));
        assert!(matches!(answer, Ok(Admission::Declined(EarliestFinish(Some(_))))), "{answer:?}");
        assert_eq!(rig.cluster.jobs().count(), 0);
    }
    assert_eq!(rig.submit_array("0-5%2", due_in(&rig, 40, stage(&[]))), Ok(Admission::Accepted));
    assert!(rig.cluster.jobs().all(|job| job.promise == Some(Promise::Made)));
    assert_eq!(running(&rig).len(), 2);
}

#[test]
fn a_stage_of_unknown_length_or_a_held_one_leaves_the_promise_unchecked() {
    let mut rig = Rig::new(&[2]);
    let unknown = rig.submit(JobSpec { declared: Declared::Unknown, ..stage(&[]) });
    let after_unknown = rig.submit(due_in(&rig, 30, stage(&[unknown])));
    assert_eq!(
        rig.cluster.doubt(rig.job(after_unknown)),
        Some(Doubt::AwaitsUnknownLength(unknown))
    );
    assert_eq!(rig.job(after_unknown).promise, Some(Promise::Pending));

    let first = rig.submit(stage(&[]));
    let last = rig.submit(due_in(&rig, 30, stage(&[first])));
    hold(&mut rig, first, true).unwrap();
    assert!(rig.is_stopping(first));
    assert_eq!(rig.cluster.doubt(rig.job(last)), Some(Doubt::AwaitsHeld(first)));
    rig.exit_all(first, &Exit::Interrupted);
    assert_eq!(
        (rig.job(first).state(), rig.job(last).promise),
        (JobState::Paused, Some(Promise::Pending))
    );
    hold(&mut rig, first, false).unwrap();
    assert_eq!((rig.size(first), rig.job(last).promise), (1, Some(Promise::Made)));
}

#[test]
fn a_rigid_job_that_runs_is_not_held() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(job("1", Resize::Never));
    assert_eq!(hold(&mut rig, id, true), Err(Refusal::CannotPause(id)));
}

#[test]
fn a_release_is_searched_for_at_once_though_the_last_search_was_slow() {
    let mut rig = Rig::new(&[1]);
    rig.search_takes = Span::from_secs(1);
    let other = rig.submit(stage(&[]));
    let id = rig.submit(JobSpec { held: true, ..stage(&[]) });
    let searches = rig.scopes.len();
    hold(&mut rig, other, true).unwrap();
    assert_eq!(rig.scopes.len(), searches);
    hold(&mut rig, id, false).unwrap();
    assert_eq!(rig.scopes.len(), searches + 1);
}

#[test]
fn a_search_that_began_before_a_release_does_not_settle_it() {
    let mut rig = Rig::new(&[1]);
    rig.submit(stage(&[]));
    let id = rig.submit(JobSpec { held: true, ..stage(&[]) });
    let mut hold = |held| {
        let amendment = Amendment { held: Some(held), ..Amendment::default() };
        rig.cluster.handle(rig.now, Event::Amend { job: id, amendment }).unwrap();
        rig.cluster.handle(rig.now, Event::Tick).unwrap().search
    };
    assert!(hold(true).is_some() && hold(false).is_none());
    rig.now = rig.now + Span::from_millis(500);
    let answer = Event::Planned(rig.cluster.plan().clone());
    rig.cluster.handle(rig.now, answer).unwrap();
    assert!(!rig.cluster.plan_is_settled());
    assert!(rig.cluster.handle(rig.now, Event::Tick).unwrap().search.is_some());
}

#[test]
fn the_time_that_planning_takes_leaves_no_hole_in_a_queue_and_keeps_its_order() {
    let mut rig = Rig::new(&[2]);
    rig.search_takes = Span::from_millis(5);
    rig.submit_array("0-5", job("1", Resize::Never)).unwrap();
    rig.wait(Span::from_secs(1));
    let finishes = rig.cluster.jobs().map(|job| rig.cluster.plan().finish(job.id).unwrap());
    let rounds: Vec<_> = finishes.map(|end| ((end - rig.now).hours() / 12.5).round()).collect();
    assert_eq!(rounds, [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
}

#[test]
fn a_new_deadline_is_judged_and_a_declined_one_changes_nothing() {
    let mut rig = Rig::new(&[1]);
    let [first, second] = [14, 40].map(|hours| rig.submit(due_in(&rig, hours, stage(&[]))));
    let (before, deadline) = (rig.job(second).spec.clone(), rig.now + Span::from_hours(15));
    let sooner = Amendment { deadline: Some(Some(deadline)), priority: Some(5), ..<_>::default() };
    assert!(matches!(amend(&mut rig, second, sooner), Ok(Admission::Declined(_))));
    assert_eq!((&rig.job(second).spec, rig.job(second).promise), (&before, Some(Promise::Made)));

    amend(&mut rig, first, Amendment { deadline: Some(None), ..<_>::default() }).unwrap();
    assert_eq!(amend(&mut rig, second, sooner), Ok(Admission::Accepted));
    assert!(rig.is_stopping(first) && rig.job(first).promise.is_none());
}

#[test]
fn a_job_that_waits_for_a_price_says_until_when_and_starts_once_it_is_urgent() {
    let mut rig = Rig::new(&[2]);
    rig.set_prices(&[500.0, 500.0, 500.0, 10.0]);
    let quote = rig.cluster.quote(rig.now, Submission::new(JobId(1), stage(&[]))).unwrap();
    let id = rig.submit(stage(&[]));
    let cheap_from = Some(rig.now + Span::from_hours(3));
    assert_eq!(rig.cluster.expected_start(rig.now, rig.job(id)), cheap_from);
    assert_eq!((quote.expected_start, quote.why.to_string()), (cheap_from, why(&rig, id)));

    let with_deadline = rig.submit(JobSpec { urgent: true, ..due_in(&rig, 40, stage(&[])) });
    assert_eq!(running(&rig), [with_deadline.0]);
    amend(&mut rig, id, Amendment { urgent: Some(true), ..Amendment::default() }).unwrap();
    assert_eq!(rig.size(id), 1);
}

#[test]
fn urgency_reaches_back_through_the_stages_that_a_job_waits_for() {
    let mut rig = Rig::new(&[2]);
    rig.set_prices(&[500.0, 500.0, 500.0, 10.0]);
    let [first, _unrelated] = [(); 2].map(|()| rig.submit(stage(&[])));
    let second = rig.submit(stage(&[first]));
    let last = rig.submit(stage(&[second]));
    assert_eq!(running(&rig), []);
    amend(&mut rig, last, Amendment { urgent: Some(true), ..Amendment::default() }).unwrap();
    assert_eq!(running(&rig), [first.0]);
    rig.exit_all(first, &Exit::Success);
    assert_eq!(running(&rig), [second.0]);
}

#[test]
fn a_deadline_that_no_release_could_meet_is_declined_though_a_stage_is_held() {
    let mut rig = Rig::new(&[4]);
    let held = |after: &[JobId]| JobSpec { held: true, ..stage(after) };
    let is_declined = |answer| matches!(answer, Ok(Admission::Declined(EarliestFinish(Some(_)))));
    assert!(is_declined(rig.try_submit(due_in(&rig, 5, held(&[])))));
    assert!(is_declined(rig.submit_array("0-3%2", due_in(&rig, 20, held(&[])))));
    let first = rig.submit(held(&[]));
    assert!(is_declined(rig.try_submit(due_in(&rig, 20, stage(&[first])))));
    let last = rig.submit(due_in(&rig, 30, stage(&[first])));
    assert_eq!((rig.job(last).promise, running(&rig)), (Some(Promise::Pending), vec![]));
    assert!(rig.job(first).spec.held && rig.cluster.plan().finish(last).is_none());
}

#[test]
fn a_job_that_is_held_after_its_start_is_eligible_from_its_release() {
    let mut rig = Rig::new(&[8]);
    let id = rig.submit(JobSpec { resize: Resize::Restart, ..stage(&[]) });
    assert_eq!(running(&rig), [1]);
    hold(&mut rig, id, true).unwrap();
    assert_eq!(rig.job(id).eligible, None);
    rig.wait(Span::from_secs(10));
    hold(&mut rig, id, false).unwrap();
    assert_eq!(rig.job(id).eligible, Some(rig.now));
}
