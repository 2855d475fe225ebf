//! Nodes that are not held yet.

use ebbtide_scheduler::cluster::{
    Admission, Closing, Device, Doubt, Event, Exit, JobSpec, JobState, Lease, LeaseMove, LeaseNeed,
    LeaseParameters, LeasePool, LeaseStage, Promise, Refusal, Resources, Supply,
};
use ebbtide_scheduler::energy::{Account, Limit, Restriction};
use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::profile::{Declared, Row, TablePhase};
use ebbtide_scheduler::{Cpus, Demand, GpuNeed, Gpus, Instant, JobId, Mib, Resize, Span, Watts};
use itertools::Itertools;

use crate::rig::{Rig, job};

const WAIT: Span = Span::from_hours(1);
const USUAL: Resources = Resources { cpus: Some(Cpus::whole(8)), memory: Some(Mib(8192)) };

fn own_allocation() -> Supply {
    Supply { own_allocation: Some("1".into()), ..Supply::default() }
}

/// Up to three nodes of two GPUs.
fn pool(leases: Vec<Lease>) -> LeasePool {
    LeasePool {
        name: "p".into(),
        gpu_type: "v100".into(),
        gpus: 2,
        gpu_memory: None,
        sliced_gpus: None,
        usual: USUAL,
        most: Resources { memory: Some(Mib(32_768)), ..USUAL },
        most_nodes: 3,
        allows_gangs: true,
        parameters: LeaseParameters { wait: WAIT, time_limit: Some(Span::from_hours(24)) },
        linger: Span::from_mins(5),
        paused_until: Instant::EPOCH,
        earliest_start: Instant::EPOCH,
        fault: None,
        leases,
    }
}

fn held(allocation: &str) -> Lease {
    let (allocation, stage) = (allocation.into(), LeaseStage::Held);
    Lease { allocation, job: None, nodes: 1, resources: USUAL, stage }
}

fn awaited(allocation: &str, due: Instant) -> Lease {
    let (time_min, status) = (Span::from_hours(24), "it is pending on Priority".into());
    Lease { stage: LeaseStage::Awaited { due, time_min, status }, ..held(allocation) }
}

fn offer_pools(rig: &mut Rig, pools: Vec<LeasePool>) {
    rig.send(Event::Supply(Supply { pools, ..own_allocation() }));
}

fn offer(rig: &mut Rig, leases: Vec<Lease>) {
    offer_pools(rig, vec![pool(leases)]);
}

fn with_limit(time_limit: Span, leases: Vec<Lease>) -> LeasePool {
    let parameters = LeaseParameters { wait: Span::from_secs(10), time_limit: Some(time_limit) };
    LeasePool { parameters, ..pool(leases) }
}

fn attach_until(rig: &mut Rig, allocation: &str, ends_at: Option<Instant>) {
    rig.add_node_with(2, |node| {
        (node.allocation, node.ends_at) = (Some(allocation.into()), ends_at)
    });
}

fn attach(rig: &mut Rig, allocation: &str) {
    attach_until(rig, allocation, None);
}

/// The manager's own node, with one CPU slot.
fn attach_cpu_node(rig: &mut Rig, ends_at: Option<Instant>) {
    rig.add_node_with(0, |node| {
        (node.allocation, node.ends_at) = (Some("1".into()), ends_at);
        node.devices = vec![Device::new("0".into(), "cpu".into())];
    });
}

fn moves(rig: &Rig) -> Vec<LeaseMove> {
    rig.cluster.lease_moves(rig.now, Span::from_secs(5))
}

fn needs(rig: &Rig) -> Vec<LeaseNeed> {
    let need = |lease_move| match lease_move {
        LeaseMove::Acquire(need) => Some(need),
        _ => None,
    };
    moves(rig).into_iter().filter_map(need).collect()
}

fn nodes_asked_for(rig: &Rig) -> Vec<u32> {
    needs(rig).iter().map(|need| need.nodes).collect()
}

fn release(allocation: &str) -> LeaseMove {
    LeaseMove::Release { allocation: allocation.into() }
}

fn why(rig: &mut Rig, id: JobId) -> String {
    rig.cluster.why(rig.now, id).map(|why| why.to_string()).unwrap_or_default()
}

fn rigid(size: u32, length: Span) -> JobSpec {
    JobSpec {
        declared: Declared::Duration { length, size },
        ..job(&size.to_string(), Resize::Never)
    }
}

/// Its length is exact, so only the nodes can make its promise provisional.
fn exact(hours: f64, deadline: Instant) -> JobSpec {
    let allotment = Allotment::new("v100".into(), 2);
    let rows = vec![Row { allotment, step_s: 3600.0, watts: None, restart: None }];
    let declared = Declared::Table { phases: vec![TablePhase { steps: hours, rows }], error: 0.0 };
    JobSpec { declared, deadline: Some(deadline), ..job("2", Resize::Restart) }
}

#[test]
fn as_many_nodes_are_asked_for_as_the_plan_needs_and_only_once() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    assert_eq!(moves(&rig), []);
    rig.submit(job("1..4", Resize::Restart));
    assert_eq!(nodes_asked_for(&rig), [1, 1]);
    let due = rig.now + WAIT;
    offer(&mut rig, vec![awaited("7", due), awaited("8", due)]);
    assert_eq!(moves(&rig), []);
}

#[test]
fn nodes_that_are_useful_only_together_are_asked_for_together() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    rig.submit(job("3", Resize::Never));
    assert_eq!(nodes_asked_for(&rig), [2]);
    let gang = Lease { nodes: 2, ..awaited("7", rig.now + WAIT) };
    offer(&mut rig, vec![gang]);
    assert_eq!(moves(&rig), []);

    // An idle node is not kept waiting for another.
    attach(&mut rig, "8");
    offer(&mut rig, vec![held("8")]);
    assert_eq!(nodes_asked_for(&rig), [2]);
    assert!(moves(&rig).contains(&LeaseMove::Drain("n1".into())));

    offer_pools(&mut rig, vec![LeasePool { allows_gangs: false, ..pool(vec![held("8")]) }]);
    assert_eq!((nodes_asked_for(&rig), moves(&rig).len()), (vec![1], 1));
}

#[test]
fn a_promise_allows_for_the_queue_wait_and_is_provisional_until_the_node_is_held() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    let too_soon = exact(1.0, rig.now + Span::from_mins(90));
    assert!(matches!(rig.try_submit(too_soon), Ok(Admission::Declined(_))));
    let id = rig.submit(exact(1.0, rig.now + Span::from_hours(3)));
    assert_eq!(rig.cluster.doubt(rig.job(id)), Some(Doubt::NodesNotHeld));
    offer(&mut rig, vec![held("7")]);
    attach(&mut rig, "7");
    assert_eq!((rig.size(id), rig.cluster.doubt(rig.job(id))), (2, None));
}

#[test]
fn a_lease_keeps_its_place_however_late_slurm_expects_it_and_the_promise_follows() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    let id = rig.submit(exact(1.0, rig.now + Span::from_hours(3)));
    let due = rig.now + Span::from_hours(12);
    offer_pools(&mut rig, vec![LeasePool { earliest_start: due, ..pool(vec![awaited("7", due)]) }]);
    assert_eq!((moves(&rig), rig.job(id).promise), (vec![], Some(Promise::Broken)));
    assert!(why(&mut rig, id).contains("pending on Priority"));

    rig.send(Event::Cancel(id));
    assert_eq!(moves(&rig), [release("7")]);
}

/// A rigid job of three hours, whose lease maintenance holds back for ten.
fn behind_maintenance(most_nodes: u32, deadline: Option<Span>) -> (Rig, JobId) {
    let mut rig = Rig::new(&[]);
    let pool = |leases| LeasePool { most_nodes, ..with_limit(Span::from_hours(24), leases) };
    offer_pools(&mut rig, vec![pool(vec![])]);
    let deadline = deadline.map(|span| rig.now + span);
    let long = rig.submit(JobSpec { deadline, ..rigid(2, Span::from_hours(3)) });
    let (due, time_min) = (rig.now + Span::from_hours(10), needs(&rig)[0].least_time);
    let stage = LeaseStage::Awaited { due, time_min, status: "it is reserved".into() };
    offer_pools(&mut rig, vec![pool(vec![Lease { job: Some(long), stage, ..held("7") }])]);
    (rig, long)
}

#[test]
fn a_lease_that_waits_for_its_length_holds_up_its_own_job_and_no_shorter_one() {
    let (mut rig, long) = behind_maintenance(2, Some(Span::from_hours(8)));
    assert_eq!((moves(&rig), rig.job(long).promise), (vec![], Some(Promise::Broken)));
    let short = rig.submit(rigid(1, Span::from_secs(30)));
    assert_eq!(needs(&rig).iter().map(|need| need.job).collect_vec(), [short]);
    assert_eq!(moves(&rig).len(), 1);
}

#[test]
fn in_a_full_pool_such_a_lease_is_shortened_unless_a_deadline_rests_on_it() {
    for (deadline, count) in [(None, 1), (Some(Span::from_hours(48)), 0)] {
        let (mut rig, _) = behind_maintenance(1, deadline);
        let end = rig.now + Span::from_hours(5);
        attach_cpu_node(&mut rig, Some(end));
        rig.submit(JobSpec { priority: -5, ..rigid(1, Span::from_secs(30)) });
        let is_short = |it: &LeaseMove| matches!(it, LeaseMove::Shorten { least_time, .. } if *least_time < WAIT);
        assert_eq!((moves(&rig).len(), moves(&rig).iter().all(is_short)), (count, true));
    }
}

#[test]
fn a_late_lease_is_kept_while_a_job_could_grow_on_it_but_not_under_a_restriction() {
    let mut rig = Rig::new(&[]);
    attach(&mut rig, "7");
    let due = rig.now + Span::from_hours(48);
    let leases = vec![held("7"), awaited("8", due)];
    offer_pools(&mut rig, vec![LeasePool { earliest_start: due, ..pool(leases) }]);
    let id = rig.train("1..4");
    assert_eq!((rig.size(id), moves(&rig)), (2, vec![]));
    rig.restrict(Some(Limit::Gpus(2)));
    assert_eq!(moves(&rig), [release("8")]);
}

#[test]
fn a_late_lease_is_given_up_once_its_job_has_all_that_it_can_use_of_another_type() {
    let mut rig = Rig::new(&[2]);
    let late = pool(vec![awaited("8", rig.now + Span::from_hours(48))]);
    offer_pools(&mut rig, vec![LeasePool { gpu_type: "a100".into(), most_nodes: 1, ..late }]);
    rig.train("1..2");
    assert_eq!(moves(&rig), [release("8")]);
}

#[test]
fn a_pool_that_cannot_start_a_lease_leaves_the_work_to_the_next() {
    let mut rig = Rig::new(&[]);
    let stuck = pool(vec![awaited("7", Instant::NEVER)]);
    let blocked = LeasePool { paused_until: Instant::NEVER, ..stuck };
    offer_pools(&mut rig, vec![blocked.clone()]);
    let id = rig.submit(job("2", Resize::Never));
    assert_eq!(moves(&rig), []);
    assert!(why(&mut rig, id).contains("pending on Priority"));
    offer_pools(&mut rig, vec![blocked, LeasePool { name: "next".into(), ..pool(vec![]) }]);
    assert_eq!(needs(&rig).iter().map(|need| &need.pool).collect_vec(), ["next"]);
}

#[test]
fn a_lease_asks_for_the_memory_that_the_work_needs_in_place_of_one_that_lacks_it() {
    let mut rig = Rig::new(&[]);
    attach(&mut rig, "7");
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(24), vec![held("7")])]);
    let demand = Demand { memory: Mib(10_000), ..Demand::default() };
    rig.submit(JobSpec { demand, ..job("2", Resize::Never) });
    let memory = needs(&rig).iter().map(|need| need.resources.memory).collect_vec();
    assert_eq!(memory, [Some(Mib(20_000))]);
    assert!(moves(&rig).contains(&LeaseMove::Drain("n1".into())));
}

#[test]
fn slices_of_one_gpu_serve_a_job_as_one() {
    let mut rig = Rig::new(&[]);
    offer_pools(&mut rig, vec![LeasePool { sliced_gpus: Some(1), ..pool(vec![]) }]);
    rig.submit(job("1..2", Resize::Restart));
    assert_eq!(nodes_asked_for(&rig), [1, 1]);
}

#[test]
fn a_rigid_job_is_refused_with_the_limit_unless_only_its_margin_exceeds_that() {
    let mut rig = Rig::new(&[]);
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(1), vec![])]);
    let refusal = rig.try_submit(rigid(2, Span::from_hours(3)));
    assert!(matches!(refusal, Err(Refusal::TooLong { time_limit, .. }) if time_limit == WAIT));
    for spec in
        [rigid(2, Span::from_mins(55)), JobSpec::new(job("2", Resize::Never).sizes, Resize::Never)]
    {
        let id = rig.submit(spec);
        assert_eq!(nodes_asked_for(&rig), [1]);
        rig.send(Event::Cancel(id));
    }

    let id = rig.submit(rigid(2, Span::from_mins(40)));
    offer_pools(&mut rig, vec![with_limit(Span::from_mins(20), vec![])]);
    assert_eq!(moves(&rig), []);
    assert!(why(&mut rig, id).contains("time limit of 20m"));
}

#[test]
fn a_rigid_job_waits_for_a_new_lease_and_does_not_start_on_one_that_ends_too_soon() {
    let mut rig = Rig::new(&[]);
    let soon = rig.now + Span::from_mins(20);
    attach_until(&mut rig, "7", Some(soon));
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(1), vec![held("7")])]);
    let id = rig.submit(rigid(2, Span::from_mins(40)));
    assert_eq!((rig.size(id), nodes_asked_for(&rig)), (0, vec![1]));
    assert!(needs(&rig)[0].least_time > Span::from_mins(40));

    let later = rig.now + Span::from_mins(59);
    attach_until(&mut rig, "8", Some(later));
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(1), vec![held("7"), held("8")])]);
    assert_eq!((rig.size(id), rig.worker(id, 1).node.to_string()), (2, "n2".into()));
}

#[test]
fn a_rigid_job_that_runs_into_its_leases_limit_has_failed_once() {
    let mut rig = Rig::new(&[]);
    let end = rig.now + Span::from_mins(5);
    attach_until(&mut rig, "7", Some(end));
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(1), vec![held("7")])]);
    let id = rig.submit(JobSpec { retries: 0, ..rigid(2, Span::from_mins(1)) });
    rig.wait(Span::from_secs(299));
    assert_eq!(rig.job(id).state(), JobState::Running);
    rig.wait(Span::from_secs(2));
    assert_eq!(rig.job(id).state(), JobState::Failed);
}

#[test]
fn a_lease_is_replaced_one_queue_wait_before_its_time_is_up() {
    let mut rig = Rig::new(&[]);
    let end = rig.now + Span::from_secs(60);
    attach_until(&mut rig, "7", Some(end));
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(1), vec![held("7")])]);
    rig.train("2");
    assert_eq!(moves(&rig), []);
    rig.wait(Span::from_secs(50));
    assert_eq!((nodes_asked_for(&rig), moves(&rig).len()), (vec![1], 1));
}

#[test]
fn a_node_that_is_no_longer_needed_is_closed_and_then_released() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![held("7")]);
    attach(&mut rig, "7");
    let id = rig.submit(job("2", Resize::Never));
    assert_eq!(moves(&rig), []);
    rig.exit_all(id, &Exit::Success);
    assert_eq!(moves(&rig), [LeaseMove::Drain("n1".into())]);
    rig.send(Event::Drain { node: "n1".into(), drained: true });
    assert_eq!(moves(&rig), [release("7")]);
}

#[test]
fn a_leased_gpu_that_is_faulty_or_silent_cannot_be_had_but_one_on_its_way_back_can() {
    let mut rig = Rig::new(&[]);
    offer_pools(&mut rig, vec![LeasePool { most_nodes: 2, ..pool(vec![held("7"), held("8")]) }]);
    attach(&mut rig, "7");
    attach(&mut rig, "8");
    let reachable = |rig: &Rig| rig.cluster.reachable_gpus().values().sum::<u32>();
    rig.send(Event::Drain { node: "n1".into(), drained: true });
    assert_eq!(reachable(&rig), 4);
    rig.agents.get_mut(&"n2".into()).unwrap().inventory.devices[0].faulty = true;
    rig.report_all();
    assert_eq!(reachable(&rig), 3);
    rig.unplugged.insert("n2".into());
    rig.wait(crate::rig::SILENCE + Span::from_secs(2));
    assert_eq!(reachable(&rig), 2);
}

#[test]
fn two_half_used_nodes_become_one_if_a_job_can_move() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![held("7")]);
    attach(&mut rig, "7");
    let [first, _] = [(); 2].map(|()| rig.submit(job("1", Resize::Never)));
    offer(&mut rig, vec![held("7"), held("8")]);
    attach(&mut rig, "8");
    rig.submit(job("1", Resize::Restart));
    assert_eq!(moves(&rig), []);
    rig.exit_all(first, &Exit::Success);
    assert_eq!(moves(&rig), [LeaseMove::Drain("n2".into())]);
}

#[test]
fn a_deadline_beyond_the_allocation_is_promised_only_with_a_successor() {
    let mut rig = Rig::new(&[]);
    let end = rig.now + Span::from_hours(2);
    attach_until(&mut rig, "1", Some(end));
    offer(&mut rig, vec![]);
    let long = exact(5.0, rig.now + Span::from_hours(12));
    assert!(matches!(rig.try_submit(long.clone()), Ok(Admission::Declined(_))));
    let successor = Some(LeaseParameters { wait: WAIT, time_limit: Some(Span::from_hours(2)) });
    rig.send(Event::Supply(Supply { successor, ..own_allocation() }));
    let id = rig.submit(long);
    assert_eq!(rig.cluster.doubt(rig.job(id)), Some(Doubt::NodesNotHeld));
}

#[test]
fn no_plan_runs_past_the_signal_that_ends_a_manager_without_a_successor() {
    let mut rig = Rig::new(&[]);
    let end = rig.now + Span::from_mins(64);
    attach_cpu_node(&mut rig, Some(end));
    attach(&mut rig, "7");
    let (pools, own_signal_lead) = (vec![pool(vec![held("7")])], Span::from_mins(6));
    rig.send(Event::Supply(Supply { pools, own_signal_lead, ..own_allocation() }));
    let deadline = rig.now + Span::from_hours(9);
    assert!(matches!(rig.try_submit(exact(1.0, deadline)), Ok(Admission::Declined(_))));
    assert_eq!(rig.try_submit(exact(0.9, deadline)), Ok(Admission::Accepted));
}

#[test]
fn a_handover_stops_only_the_jobs_on_the_managers_own_nodes() {
    let mut rig = Rig::new(&[]);
    attach(&mut rig, "1");
    let own = rig.submit(job("2", Resize::Never));
    offer(&mut rig, vec![held("7")]);
    attach(&mut rig, "7");
    let leased = rig.submit(job("2", Resize::Never));
    rig.send(Event::Close(Closing::Handover));
    assert_eq!((rig.is_stopping(own), rig.size(leased), moves(&rig)), (true, 2, vec![]));
}

#[test]
fn beside_gpus_a_cpu_slot_is_no_gpu_in_capacity_limits_or_usage() {
    let mut rig = Rig::new(&[]);
    attach_cpu_node(&mut rig, None);
    offer_pools(&mut rig, vec![LeasePool { most_nodes: 1, ..pool(vec![]) }]);
    let on_gpu = rig.submit(job("1", Resize::Never));
    let demand = Demand { gpu_types: vec!["cpu".into()], ..Demand::default() };
    let on_slot = rig.submit(JobSpec { demand, ..job("1", Resize::Never) });
    assert_eq!((rig.size(on_gpu), rig.size(on_slot)), (0, 1));

    offer_pools(&mut rig, vec![LeasePool { most_nodes: 1, ..pool(vec![held("7")]) }]);
    attach(&mut rig, "7");
    rig.restrict(Some(Limit::Gpus(1)));
    rig.wait(Span::from_secs(10));
    assert_eq!((rig.size(on_gpu), rig.size(on_slot)), (1, 1));
    assert_eq!(rig.cluster.capacity_ahead(rig.now).at(rig.now), Gpus::whole(2));
    let usage = rig.cluster.take_usage();
    assert_eq!(usage.iter().map(|row| row.usage.gpu_seconds).sum::<f64>(), 20.0);
    assert!(usage.iter().all(|row| row.account != Account::Job(on_slot)));
}

#[test]
fn gpus_are_leased_for_a_job_that_needs_none_only_if_it_can_run_nowhere_else() {
    let mut rig = Rig::new(&[]);
    offer_pools(&mut rig, vec![with_limit(Span::from_hours(24), vec![])]);
    let demand = Demand { gpu: GpuNeed::None, cpus: Cpus::whole(8), ..Demand::default() };
    let spec = JobSpec { demand, ..job("1", Resize::Never) };
    rig.submit(spec.clone());
    assert_eq!(nodes_asked_for(&rig), [1]);
    attach_cpu_node(&mut rig, None);
    rig.submit(spec);
    assert_eq!(moves(&rig), []);
}

#[test]
fn a_job_without_a_gpu_is_planned_and_promised_for_when_a_node_can_take_it() {
    for (own_cpus, drained) in [(0, false), (1, false), (8, true)] {
        let mut rig = Rig::new(&[]);
        offer(&mut rig, vec![]);
        if own_cpus > 0 {
            rig.add_node_with(0, |node| {
                (node.allocation, node.cpus) = (Some("1".into()), Cpus::whole(own_cpus));
                node.devices = vec![Device::new("0".into(), "cpu".into())];
            });
            let node = rig.cluster.nodes()[0].name.clone();
            rig.send(Event::Drain { node, drained });
        }
        let demand = Demand { gpu: GpuNeed::None, cpus: Cpus::whole(2), ..Demand::default() };
        let spec = JobSpec { demand, ..rigid(1, Span::from_mins(1)) };
        let hasty = JobSpec { deadline: Some(rig.now + WAIT * 0.5), ..spec.clone() };
        assert!(matches!(rig.try_submit(hasty), Ok(Admission::Declined(_))));

        let id = rig.submit(spec);
        let start = |rig: &Rig| rig.cluster.expected_start(rig.now, rig.cluster.job(id).unwrap());
        assert_eq!((start(&rig), nodes_asked_for(&rig)), (Some(rig.now + WAIT), vec![1]));
        assert!(why(&mut rig, id).contains("a node from Slurm"), "{}", why(&mut rig, id));
        let due = rig.now + WAIT * 0.5;
        offer(&mut rig, vec![awaited("7", due)]);
        assert_eq!((start(&rig), moves(&rig)), (Some(due), vec![]));
        assert!(why(&mut rig, id).contains("pending on Priority"), "{}", why(&mut rig, id));
        offer(&mut rig, vec![held("7")]);
        attach(&mut rig, "7");
        assert_eq!(rig.cluster.job(id).unwrap().state(), JobState::Running);
    }
}

#[test]
fn nothing_is_promised_to_a_job_without_a_gpu_while_the_only_node_is_drained() {
    let mut rig = Rig::new(&[2]);
    let node = rig.cluster.nodes()[0].name.clone();
    rig.send(Event::Drain { node: node.clone(), drained: true });
    let demand = Demand { gpu: GpuNeed::None, ..Demand::default() };
    let spec = JobSpec { demand, ..rigid(1, Span::from_mins(1)) };
    let due = JobSpec { deadline: Some(rig.now + Span::from_hours(1)), ..spec.clone() };
    assert!(matches!(rig.try_submit(due), Ok(Admission::Declined(_))));

    let id = rig.submit(spec);
    assert_eq!(rig.cluster.expected_start(rig.now, rig.cluster.job(id).unwrap()), None);
    assert_eq!(why(&mut rig, id), "the cluster has no devices that it can run on");
    rig.send(Event::Drain { node, drained: false });
    assert_eq!(rig.cluster.job(id).unwrap().state(), JobState::Running);
}

#[test]
fn nothing_is_promised_on_nodes_that_would_have_to_be_leased_while_no_manager_runs() {
    let mut rig = Rig::new(&[]);
    let handover = Some((rig.now + WAIT, rig.now + Span::from_hours(10)));
    rig.send(Event::Supply(Supply { pools: vec![pool(vec![])], handover, ..own_allocation() }));
    let [during, after] = [9, 12].map(|hours| exact(1.0, rig.now + Span::from_hours(hours)));
    assert!(matches!(rig.try_submit(during), Ok(Admission::Declined(_))));
    assert_eq!(rig.try_submit(after), Ok(Admission::Accepted));
}

#[test]
fn a_job_for_one_node_gets_a_lease_although_two_held_nodes_have_its_gpus() {
    for (one_node, leases) in [(false, &[][..]), (true, &[1])] {
        let mut rig = Rig::new(&[]);
        offer_pools(&mut rig, vec![with_limit(Span::from_hours(24), vec![])]);
        for _ in 0..2 {
            rig.add_node_with(1, |node| node.allocation = Some("1".into()));
        }
        let demand = Demand { one_node, ..Demand::default() };
        rig.submit(JobSpec { demand, ..job("2", Resize::Never) });
        assert_eq!(nodes_asked_for(&rig), leases);
    }
}

#[test]
fn a_job_that_outlasts_the_manager_by_far_gets_its_nodes() {
    for (most_nodes, hours) in [(2, 100), (2, 10_000), (32, 10_000)] {
        let mut rig = Rig::new(&[]);
        let end = rig.now + Span::from_hours(5);
        attach_cpu_node(&mut rig, Some(end));
        offer_pools(
            &mut rig,
            vec![LeasePool { most_nodes, ..with_limit(Span::from_hours(1), vec![]) }],
        );
        let declared = Declared::Duration { length: Span::from_hours(hours), size: 1 };
        rig.submit(JobSpec { declared, ..job("1..400", Resize::Restart) });
        assert_eq!(needs(&rig).len(), most_nodes as usize, "{hours} h");
    }
}

#[test]
fn a_limit_on_whole_nodes_that_allows_none_is_given_as_the_reason() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    let id = rig.submit(job("1..4", Resize::Restart));
    rig.restrict(Some(Limit::SitePower(Watts(100.0))));
    assert_eq!(why(&mut rig, id), "a restriction leaves no GPUs for it");
}

#[test]
fn a_long_job_gets_a_node_for_a_loan_also_while_it_is_still_starting() {
    for age in [2, 60].map(Span::from_secs) {
        let mut rig = Rig::new(&[]);
        attach(&mut rig, "7");
        offer_pools(&mut rig, vec![with_limit(Span::from_hours(48), vec![held("7")])]);
        rig.restrict(Some(Limit::Gpus(2)));
        let row = |size: u32| Row {
            allotment: Allotment::new("v100".into(), size),
            step_s: 3600.0 / f64::from(size),
            watts: None,
            restart: Some(Span::from_secs(30)),
        };
        let phases = vec![TablePhase { steps: 40.0, rows: (1..=4).map(row).collect() }];
        let declared = Declared::Table { phases, error: 0.0 };
        let id = rig.submit(JobSpec { declared, ..job("1..4", Resize::Restart) });
        rig.wait(age);
        let gpus =
            |gpus, from, until| Restriction { limit: Limit::Gpus(gpus), from, until, every: None };
        let back = Some(rig.now + Span::from_mins(25));
        rig.send(Event::Guarantee(vec![gpus(2, None, None)]));
        rig.send(Event::Restrictions(vec![gpus(4, None, back), gpus(2, back, None)]));
        assert_eq!((rig.size(id), nodes_asked_for(&rig)), (2, vec![1]), "after {age}");
    }
}

#[test]
fn a_job_that_may_ask_for_no_lease_keeps_no_room_from_another() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, vec![]);
    let [first, second] = [1, 5].map(|hours| rig.submit(rigid(6, Span::from_hours(hours))));
    assert_eq!(needs(&rig)[0].job, first);
    let stalled = [(first, rig.now + WAIT * 9.0)].into();
    rig.send(Event::Supply(Supply { pools: vec![pool(vec![])], stalled, ..own_allocation() }));
    assert_eq!(needs(&rig)[0].job, second);
}
