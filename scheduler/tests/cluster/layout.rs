//! Jobs that book RAM, CPUs or a share of a GPU. Each node has 8 CPUs and 8,192 MiB.

use ebbtide_scheduler::cluster::{Admission, Doubt, Event, Exit, JobSpec, Promise};
use ebbtide_scheduler::planning::EarliestFinish;
use ebbtide_scheduler::profile::Declared;
use ebbtide_scheduler::{Demand, GpuNeed, Gpus, JobId, Mib, Resize, Span};

use crate::rig::{Rig, job};

/// A rigid job of one GPU. With its margin, it is planned for a quarter longer.
fn hungry(percent: u64, hours: i64) -> JobSpec {
    JobSpec {
        demand: Demand { memory: Mib(8192 * percent / 100), ..Demand::default() },
        declared: Declared::Duration { length: Span::from_hours(hours), size: 1 },
        ..job("1", Resize::Never)
    }
}

#[test]
fn room_is_reserved_for_a_large_job_and_only_short_ones_backfill() {
    for deadline in [None, Some(Span::from_hours(8))] {
        let mut rig = Rig::new(&[8]);
        let small = [4, 2, 2].map(|hours| rig.submit(hungry(22, hours)));
        let deadline = deadline.map(|window| rig.now + window);
        let large = rig.submit(JobSpec { deadline, priority: 10, ..hungry(85, 1) });
        let [long, short] = [9, 1].map(|hours| rig.submit(hungry(22, hours)));
        assert_eq!([large, long, short].map(|id| rig.size(id)), [0, 0, 1]);
        assert!(rig.cluster.why(rig.now, large).unwrap().to_string().contains("RAM"));
        small.into_iter().chain([short]).for_each(|id| rig.exit_all(id, &Exit::Success));
        assert_eq!([large, long].map(|id| rig.size(id)), [1, 0]);
    }
}

#[test]
fn gpus_do_not_idle_behind_jobs_that_wait_for_ram() {
    for nodes in [&[8][..], &[4, 4]] {
        let mut rig = Rig::new(nodes);
        rig.submit_array("1-12", hungry(42, 2)).unwrap();
        let plain = rig.submit(job("4", Resize::Never));
        assert_eq!(rig.size(plain), 4);
        assert_eq!(
            rig.cluster.jobs().filter(|job| job.working().is_some()).count(),
            1 + 2 * nodes.len()
        );
    }
}

#[test]
fn a_promise_counts_how_shares_lie_on_gpus() {
    let mut rig = Rig::new(&[2]);
    let demand = Demand { gpu: GpuNeed::Share(Gpus::from_milli(600)), ..Demand::default() };
    let deadline = Some(rig.now + Span::from_hours(14));
    let spec = JobSpec { demand, deadline, ..job("1", Resize::Never) };
    let first = [(); 2].map(|()| rig.submit(spec.clone()));
    let answer = rig.try_submit(spec.clone());
    let Ok(Admission::Declined(EarliestFinish(Some(earliest)))) = answer else {
        panic!("{answer:?}")
    };
    assert!((25.0..25.5).contains(&(earliest - rig.now).hours()));
    let third = rig.submit(JobSpec { deadline: Some(earliest), ..spec });
    rig.restart_manager();
    rig.wait(Span::from_secs(1));
    assert_eq!(rig.job(third).promise, Some(Promise::Made));
    assert_eq!(rig.cluster.doubt(rig.job(first[0])), Some(Doubt::GuessedLength));
}

#[test]
fn a_running_job_moves_when_that_lets_a_waiting_one_in() {
    let mut rig = Rig::new(&[2, 2]);
    let movable = |percent| JobSpec { resize: Resize::Restart, ..hungry(percent, 50) };
    let ids = [40, 55, 40].map(|percent| rig.submit(movable(percent)));
    rig.send(Event::Cancel(ids[1]));
    rig.obey_stop_orders();
    let node = |rig: &Rig, id: JobId| rig.job(id).workers()[0].node.clone();
    assert_ne!(node(&rig, ids[0]), node(&rig, ids[2]));

    let large = rig.submit(hungry(90, 20));
    for _ in 0..3 {
        rig.obey_stop_orders();
        rig.wait(Span::from_secs(1));
    }
    assert_eq!([ids[0], ids[2], large].map(|id| rig.size(id)), [1, 1, 1]);
    assert_eq!(node(&rig, ids[0]), node(&rig, ids[2]));
}
