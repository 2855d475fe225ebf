//! Nodes that are not held yet.

use ebbtide_scheduler::cluster::{
    Admission, Doubt, Event, Exit, JobSpec, Lease, LeaseMove, LeasePool, Supply, Terms,
};
use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::profile::{Declared, Row, TablePhase};
use ebbtide_scheduler::{Instant, Resize, Span};

use crate::rig::{Rig, job};

const WAIT: Span = Span::from_hours(1);
const ACQUIRE: LeaseMove = LeaseMove::Acquire { pool: 0 };

fn own_allocation() -> Supply {
    Supply { own_allocation: Some("1".into()), ..Supply::default() }
}

/// Up to three nodes of two GPUs, of which `leases` have been asked for.
fn offer(rig: &mut Rig, leases: &[&str]) {
    let lease = |id: &&str| Lease { allocation: (*id).into(), due: rig.now + WAIT };
    let pool = LeasePool {
        gpu_type: "v100".into(),
        gpus: 2,
        gpu_memory: None,
        cpus: None,
        memory: None,
        most_nodes: 3,
        terms: Terms { wait: WAIT, time_limit: Some(Span::from_hours(24)) },
        linger: Span::from_mins(5),
        paused_until: Instant::EPOCH,
        leases: leases.iter().map(lease).collect(),
    };
    rig.send(Event::Supply(Supply { pools: vec![pool], ..own_allocation() }));
}

fn attach(rig: &mut Rig, allocation: &str) {
    rig.add_node(2);
    if let Some(agent) = rig.agents.values_mut().last() {
        agent.inventory.allocation = Some(allocation.into());
    }
    rig.wait(Span::from_secs(1));
}

fn moves(rig: &Rig) -> Vec<LeaseMove> {
    rig.cluster.lease_moves(rig.now, Span::from_secs(5))
}

/// Its length is exact, so only the nodes can make its promise provisional.
fn exact(hours: f64, deadline: Instant) -> JobSpec {
    let allotment = Allotment { gpu_type: "v100".into(), size: 2 };
    let rows = vec![Row { allotment, step_s: 3600.0, watts: None, restart: None }];
    let declared = Declared::Table { phases: vec![TablePhase { steps: hours, rows }], error: 0.0 };
    JobSpec { declared, deadline: Some(deadline), ..job("2", Resize::Restart) }
}

#[test]
fn as_many_nodes_are_asked_for_as_the_plan_needs_and_only_once() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, &[]);
    assert_eq!(moves(&rig), []);
    rig.submit(job("3", Resize::Never));
    assert_eq!(moves(&rig), [ACQUIRE, ACQUIRE]);
    offer(&mut rig, &["7", "8"]);
    assert_eq!(moves(&rig), []);
}

#[test]
fn a_promise_allows_for_the_queue_wait_and_is_provisional_until_the_node_is_held() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, &[]);
    let too_soon = exact(1.0, rig.now + Span::from_mins(90));
    assert!(matches!(rig.try_submit(too_soon), Ok(Admission::Declined(_))));
    let id = rig.submit(exact(1.0, rig.now + Span::from_hours(3)));
    assert_eq!(rig.cluster.doubt(rig.job(id)), Some(Doubt::NodesNotHeld));
    offer(&mut rig, &["7"]);
    attach(&mut rig, "7");
    assert_eq!((rig.size(id), rig.cluster.doubt(rig.job(id))), (2, None));
}

#[test]
fn a_node_that_is_no_longer_needed_is_closed_and_then_released() {
    let mut rig = Rig::new(&[]);
    offer(&mut rig, &["7"]);
    attach(&mut rig, "7");
    let id = rig.submit(job("2", Resize::Never));
    assert_eq!(moves(&rig), []);
    rig.exit_all(id, &Exit::Success);
    assert_eq!(moves(&rig), [LeaseMove::Drain("n1".into())]);
    rig.send(Event::Drain { node: "n1".into(), drained: true });
    assert_eq!(moves(&rig), [LeaseMove::Release { allocation: "7".into() }]);
}

#[test]
fn a_deadline_beyond_the_allocation_is_promised_only_with_a_successor() {
    let mut rig = Rig::new(&[]);
    attach(&mut rig, "1");
    let ends_at = Some(rig.now + Span::from_hours(2));
    rig.agents.values_mut().for_each(|agent| agent.inventory.ends_at = ends_at);
    rig.wait(Span::from_secs(1));
    offer(&mut rig, &[]);
    let long = exact(5.0, rig.now + Span::from_hours(12));
    assert!(matches!(rig.try_submit(long.clone()), Ok(Admission::Declined(_))));
    let successor = Some(Terms { wait: WAIT, time_limit: Some(Span::from_hours(2)) });
    rig.send(Event::Supply(Supply { successor, ..own_allocation() }));
    let id = rig.submit(long);
    assert_eq!(rig.cluster.doubt(rig.job(id)), Some(Doubt::NodesNotHeld));
}
