//! Nodes, agents and managers that fail.

use ebbtide_scheduler::cluster::{Event, Exit, NodeReport, Refusal, WorkerReport};
use ebbtide_scheduler::{Resize, Span};

use crate::rig::{GRACE, Rig, SILENCE, job};

#[test]
fn a_cut_off_job_starts_elsewhere_only_once_its_agent_must_have_killed_it() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(job("1", Resize::Restart));
    rig.add_node(1);
    rig.unplugged.insert("n1".into());
    rig.wait(SILENCE + GRACE + rig.job(id).spec.stop_grace);
    assert_eq!(rig.serials(id), [1]);
    rig.wait(Span::from_secs(3));
    assert_eq!((rig.worker(id, 2).node.as_str(), rig.job(id).failures()), ("n2", 0));
}

#[test]
fn a_node_that_returns_within_the_grace_has_lost_nothing() {
    let mut rig = Rig::new(&[1, 1]);
    let id = rig.submit(job("2", Resize::Never));
    rig.unplugged.insert("n1".into());
    rig.wait(GRACE);
    rig.unplugged.clear();
    rig.wait(Span::from_secs(2));
    assert_eq!((rig.serials(id), rig.is_stopping(id)), (vec![1, 2], false));
}

#[test]
fn an_in_place_job_goes_on_without_a_silent_node() {
    let mut rig = Rig::new(&[1, 1]);
    let id = rig.train("1..2");
    rig.unplugged.insert("n1".into());
    rig.wait(SILENCE);
    assert_eq!(rig.members(id), [2]);
}

#[test]
fn a_new_agent_means_that_the_old_one_s_workers_are_dead() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(job("1", Resize::Never));
    let old = rig.agents[&"n1".into()].clone();
    rig.send(Event::Report(NodeReport { incarnation: 2, ..old.clone() }.into()));
    assert_eq!((rig.serials(id), rig.job(id).failures()), (vec![2], 0));
    let late = Event::Report(NodeReport { sequence: 99, ..old }.into());
    assert_eq!(rig.try_send(late), Err(Refusal::Superseded("n1".into())));
}

#[test]
fn a_node_takes_no_work_while_it_runs_a_worker_that_was_written_off() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(job("1", Resize::Never));
    let (stray, agent) = (rig.worker(id, 1).id, rig.agents[&"n1".into()].clone());
    rig.send(Event::NodeGone("n1".into()));
    for (sequence, exit, serials) in [(10, None, vec![]), (11, Some(Exit::Interrupted), vec![2])] {
        let workers = vec![WorkerReport { id: stray, exit }];
        rig.send(Event::Report(NodeReport { sequence, workers, ..agent.clone() }.into()));
        assert_eq!(rig.serials(id), serials);
    }
}

#[test]
fn a_new_manager_takes_the_workers_over_as_they_are() {
    let mut rig = Rig::new(&[2, 2]);
    let (in_place, rigid) = (rig.train("3"), rig.submit(job("1", Resize::Never)));
    let generation = rig.job(in_place).generation().clone();
    rig.restart_manager();
    rig.wait(Span::from_secs(20));
    assert_eq!(*rig.job(in_place).generation(), generation);
    assert_eq!((rig.serials(rigid), rig.is_stopping(rigid)), (vec![1], false));
}

#[test]
fn a_generation_that_had_not_formed_meets_again_under_a_new_manager() {
    let mut rig = Rig::new(&[2]);
    let id = rig.submit(job("2", Resize::InPlace));
    rig.join_all(id);
    let before = rig.job(id).generation().number;
    rig.restart_manager();
    assert_eq!((rig.job(id).generation().number, rig.members(id)), (before + 1, vec![1, 2]));
}

#[test]
fn work_moves_off_a_device_that_fails() {
    let mut rig = Rig::new(&[2]);
    let id = rig.submit(job("1", Resize::Never));
    let failed = rig.worker(id, 1).devices().next().cloned();
    for device in rig.agents.values_mut().flat_map(|agent| &mut agent.inventory.devices) {
        device.faulty = Some(&device.id) == failed.as_ref();
    }
    rig.wait(Span::from_secs(1));
    assert!(rig.is_stopping(id));
    rig.exit(id, 1, Exit::Interrupted);
    assert_ne!(rig.worker(id, 2).devices().next(), failed.as_ref());
}

#[test]
fn a_job_is_paused_before_its_allocation_ends() {
    let mut rig = Rig::new(&[1]);
    let id = rig.train("1");
    let ends_at = rig.now + Span::from_secs(60);
    rig.agents.values_mut().for_each(|agent| agent.inventory.ends_at = Some(ends_at));
    rig.wait(Span::from_secs(59));
    assert_eq!(rig.size(id), 1);
    rig.wait(Span::from_secs(1));
    assert_eq!(rig.size(id), 0);
}

#[test]
fn a_rigid_job_avoids_a_node_that_would_end_under_it() {
    for ending in ["n1", "n2"] {
        let mut rig = Rig::new(&[1, 1]);
        let ends_at = Some(rig.now + Span::from_hours(1));
        rig.agents.entry(ending.into()).and_modify(|agent| agent.inventory.ends_at = ends_at);
        rig.wait(Span::from_secs(1));
        let id = rig.submit(job("1", Resize::Never));
        assert_ne!(rig.worker(id, 1).node.as_str(), ending);
    }
}

#[test]
fn an_outage_is_no_progress_but_a_managers_absence_alone_is() {
    let done_after = |hours: i64, agent_survives: bool| {
        let mut rig = Rig::new(&[1]);
        let id = rig.submit(job("1", Resize::Restart));
        rig.now = rig.now + Span::from_hours(5);
        rig.report(&"n1".into(), None);
        rig.now = rig.now + Span::from_hours(hours);
        rig.restart_manager();
        rig.agents.values_mut().for_each(|agent| agent.incarnation += u64::from(!agent_survives));
        rig.wait(Span::from_secs(1));
        (rig.job(id).workload.fraction_done(rig.now).unwrap() * 12.5).round()
    };
    assert_eq!([done_after(3, true), done_after(3, false), done_after(30, false)], [8.0, 5.0, 5.0]);
}

#[test]
fn a_lost_nodes_silence_is_no_progress() {
    let mut rig = Rig::new(&[1]);
    let id = rig.submit(job("1", Resize::Restart));
    rig.wait(Span::from_secs(10));
    let before = rig.job(id).workload.steps_done(rig.now);
    rig.unplugged.insert("n1".into());
    rig.wait(Span::from_mins(3));
    assert_eq!((rig.size(id), rig.job(id).workload.steps_done(rig.now)), (0, before));
}
