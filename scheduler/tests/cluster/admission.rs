//! Promises, and jobs that are turned away.

use ebbtide_scheduler::cluster::{Admission, Event, Exit, JobSpec, Promise, Refusal, Why};
use ebbtide_scheduler::energy::Limit;
use ebbtide_scheduler::planning::EarliestFinish;
use ebbtide_scheduler::profile::Declared;
use ebbtide_scheduler::{Demand, JobId, Resize, Span};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::rig::{Rig, job};

fn due_in(rig: &Rig, hours: i64) -> JobSpec {
    JobSpec { deadline: Some(rig.now + Span::from_hours(hours)), ..job("1", Resize::Restart) }
}

#[test]
fn the_alternative_to_a_hopeless_deadline_is_then_promised() {
    let mut rig = Rig::new(&[1]);
    let Ok(Admission::Declined(EarliestFinish(Some(earliest)))) = rig.try_submit(due_in(&rig, 1))
    else {
        panic!("the job was not declined with an alternative");
    };
    assert!(rig.cluster.job(JobId(1)).is_none());
    let id = rig.submit(JobSpec { deadline: Some(earliest), ..due_in(&rig, 1) });
    assert_eq!(rig.job(id).promise, Some(Promise::Made));
}

#[test]
fn a_new_job_never_breaks_an_old_promise() {
    let mut rig = Rig::new(&[1]);
    let first = rig.submit(due_in(&rig, 19));
    let second = JobSpec { priority: 9, run_if_late: true, ..due_in(&rig, 18) };
    assert!(matches!(rig.try_submit(second), Ok(Admission::AcceptedLate(_))));
    assert_eq!((rig.job(first).promise, rig.size(first)), (Some(Promise::Made), 1));
}

#[test]
fn a_restriction_wins_over_a_promised_deadline_and_the_job_says_so() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(due_in(&rig, 19));
    rig.restrict(Some(Limit::Gpus(0)));
    assert!(rig.is_stopping(id) && rig.job(id).promise == Some(Promise::Broken));
    rig.restrict(None);
    assert_eq!(rig.job(id).promise, Some(Promise::Made));
}

#[test]
fn a_job_submitted_before_any_node_is_judged_when_one_joins() {
    let mut rig = Rig::new(&[]);
    let [possible, hopeless] = [19, 1].map(|hours| rig.submit(due_in(&rig, hours)));
    rig.add_node(1);
    let promises = [possible, hopeless].map(|id| rig.job(id).promise);
    assert_eq!(promises, [Some(Promise::Made), Some(Promise::NotMade)]);
}

#[test]
fn a_job_that_can_never_fit_is_told_what_the_cluster_offers() {
    let mut rig = Rig::new(&[2, 2]);
    let refusal = |rig: &mut Rig, spec| rig.try_submit(spec).unwrap_err().to_string();
    assert!(refusal(&mut rig, job("5..8", Resize::InPlace)).contains("room for 4"));
    let demand = Demand { gpu_types: vec!["h100".into()], ..Demand::default() };
    assert!(refusal(&mut rig, JobSpec { demand, ..job("1", Resize::Never) }).contains("v100"));
}

#[test]
fn a_running_rigid_job_refuses_a_new_size() {
    let mut rig = Rig::new(&[2]);
    let id = rig.submit(job("1", Resize::Never));
    let resize = Event::Resize { job: id, sizes: "2".parse().unwrap() };
    assert_eq!(rig.try_send(resize), Err(Refusal::AlreadyRunsRigid(id)));
}

#[test]
fn a_job_for_one_node_waits_for_a_whole_one_and_is_refused_if_none_is_large_enough() {
    let mut rig = Rig::new(&[2, 2]);
    let demand = Demand { one_node: true, ..Demand::default() };
    let together = |size| JobSpec { demand: demand.clone(), ..job(size, Resize::Never) };
    let refusal = rig.try_submit(together("3")).unwrap_err().to_string();
    assert!(refusal.contains("one node, and the largest has room for 2"), "{refusal}");

    // Only one of these fits in a node's memory, so each node keeps one free GPU.
    let large = Demand { memory: ebbtide_scheduler::Mib(8000), ..Demand::default() };
    for _ in 0..2 {
        rig.submit(JobSpec { demand: large.clone(), ..job("1", Resize::Never) });
    }
    let id = rig.submit(together("2"));
    assert_eq!(rig.size(id), 0);
    rig.add_node(2);
    assert_eq!(rig.size(id), 2);
}

#[test]
fn a_restart_changes_no_promise_on_a_fully_booked_cluster() {
    for seed in 0..3 {
        let (mut rig, mut random) = (Rig::new(&[8]), ChaCha8Rng::seed_from_u64(seed));
        rig.set_prices(&[80.0, 110.0, 120.0, 90.0, 50.0, 40.0, 60.0]);
        for _ in 0..50 {
            let size = [1, 1, 2, 4, 8][random.random_range(0..5)];
            let length = Span::from_mins(random.random_range(10..240));
            let spec = match random.random() {
                true => job(&format!("1..{size}"), Resize::Restart),
                false => job(&size.to_string(), Resize::Never),
            };
            let declared = Declared::Duration { length, size: spec.sizes.min() };
            let deadline = Some(rig.now + Span::from_mins(random.random_range(240..1200)));
            rig.try_submit(JobSpec { declared, deadline, ..spec }).unwrap();
            rig.obey_stop_orders();
        }
        rig.now = rig.now + Span::from_secs(10);
        rig.restart_manager();
        rig.wait(Span::from_secs(1));
        assert!(rig.cluster.jobs().count() < 50, "the cluster is not full");
        assert!(rig.cluster.jobs().all(|job| job.promise == Some(Promise::Made)), "seed {seed}");
    }
}

fn open_ended() -> JobSpec {
    JobSpec { declared: Declared::Unknown, ..job("1", Resize::Never) }
}

#[test]
fn a_job_that_may_never_end_takes_only_what_no_promise_needs() {
    let mut rig = Rig::new(&[2]);
    rig.set_prices(&[500.0, 500.0, 500.0, 10.0]);
    let promised = [(); 2].map(|()| rig.submit(due_in(&rig, 30)));
    assert_eq!(promised.map(|id| rig.size(id)), [0, 0]);
    rig.submit_array("0-2", open_ended()).unwrap();
    assert_eq!([4, 5, 6].map(|id| rig.size(JobId(id))), [1, 0, 0]);
    let why = rig.cluster.why(rig.now, JobId(6)).unwrap().to_string();
    assert!(why.contains("its length is unknown") && why.contains("--duration"), "{why}");

    let can_pause = rig.submit(JobSpec { resize: Resize::Restart, ..open_ended() });
    assert_eq!(rig.size(can_pause), 1);
    while promised.iter().any(|&id| rig.job(id).is_live()) {
        rig.run_until_a_job_ends(&promised);
    }
    assert_eq!(promised.map(|id| rig.job(id).promise), [Some(Promise::Made); 2]);
}

#[test]
fn no_promise_counts_on_the_end_of_a_job_of_unknown_length() {
    let mut rig = Rig::new(&[1]);
    let plain = rig.submit(open_ended());
    assert_eq!(rig.try_submit(due_in(&rig, 100)), Ok(Admission::Declined(EarliestFinish(None))));
    rig.try_submit(JobSpec { run_if_late: true, ..due_in(&rig, 100) }).unwrap();
    assert_eq!(rig.job(JobId(3)).promise, Some(Promise::NotMade));
    rig.exit_all(plain, &Exit::Success);
    assert_eq!(rig.job(JobId(3)).promise, Some(Promise::Made));
}

#[test]
fn a_script_that_never_joins_is_stopped_if_a_promise_counted_on_pausing_it() {
    let mut rig = Rig::new(&[1]);
    rig.set_prices(&[500.0, 500.0, 500.0, 10.0]);
    let promised = rig.submit(due_in(&rig, 30));
    let unchanged = rig.submit(JobSpec { resize: Resize::InPlace, ..open_ended() });
    assert_eq!(rig.size(unchanged), 1);
    rig.wait(Span::from_mins(3));
    rig.obey_stop_orders();
    assert_eq!((rig.size(unchanged), rig.job(promised).promise), (0, Some(Promise::Made)));
}

#[test]
fn a_burst_on_a_large_cluster_shares_one_repair_and_is_promised_no_more_than_fits() {
    let mut rig = Rig::new(&[4]);
    rig.submit_array("1-200", job("1", Resize::Restart)).unwrap();
    rig.now = rig.now + Span::from_millis(1);
    let answers = [(); 9].map(|()| rig.try_submit(due_in(&rig, 27)).unwrap());
    assert_eq!(
        answers.map(|it| it == Admission::Accepted).map(u8::from),
        [1, 1, 1, 1, 1, 1, 1, 1, 0]
    );
    assert_eq!(rig.cluster.why(rig.now, JobId(202)), Some(Why::AwaitingBatch));

    rig.wait(Span::from_secs(1));
    assert_eq!(rig.cluster.jobs().filter(|job| job.promise == Some(Promise::Made)).count(), 8);
    assert_eq!(rig.cluster.rejection(), None);
}
