//! What one job's processes do together in a beat.

use std::collections::BTreeSet;

use ebbtide_scheduler::cluster::{Event, Exit, Generation, TrainingReport};
use ebbtide_scheduler::profile::Progress;
use ebbtide_scheduler::{Instant, Resize, Span};

use crate::agent::Process;
use crate::network::Network;

/// Scripts repeat what they have to say once in this many beats.
const REPEAT: u64 = 5;
const REGROUP_TIMEOUT: Span = Span::from_secs(8);

pub struct Training {
    pub resize: Resize,
    pub total_steps: u64,
    pub reports: bool,
    pub checkpoint: u64,
    pub was_completed: bool,
}

/// What a job's processes can reach in this beat.
pub struct Surroundings<'a> {
    pub now: Instant,
    pub beat: u64,
    pub manager_is_up: bool,
    pub network: &'a mut Network,
}

impl Training {
    /// `processes` are those that are alive.
    pub fn beat(
        &mut self,
        processes: &mut [&mut Process],
        at: &mut Surroundings,
    ) -> Result<(), String> {
        if self.resize == Resize::InPlace {
            self.regroup(processes, at);
        } else {
            self.start_together(processes, at.now)?;
        }
        let groups = processes.iter().filter_map(|process| Some(&process.trained.as_ref()?.0));
        let mut whole = groups.filter(|group| is_whole(group, processes, at));
        let Some(group) = whole.next().cloned() else { return Ok(()) };
        if let Some(other) = whole.find(|other| other.number != group.number) {
            return Err(format!("{group:?} and {other:?} both train"));
        }
        self.step(&group, processes, at);
        Ok(())
    }

    /// An unchanged script meets its peers once, through the environment.
    fn start_together(&self, processes: &mut [&mut Process], now: Instant) -> Result<(), String> {
        let starts: BTreeSet<_> = processes.iter().map(|p| p.worker.position.generation).collect();
        let number = match starts.iter().collect::<Vec<_>>()[..] {
            [] => return Ok(()),
            [&number] => number,
            _ => return Err(format!("the starts {starts:?} are alive together")),
        };
        let ready = processes.iter().filter(|p| p.can_train(now) && p.trained.is_none());
        let members: Vec<_> = ready.map(|process| process.worker.id.serial).collect();
        if members.len() as u32 == processes[0].worker.position.world_size {
            let trained = Some((Generation { number, members, broken: 0 }, self.checkpoint));
            processes.iter_mut().for_each(|process| process.trained.clone_from(&trained));
        }
        Ok(())
    }

    fn regroup(&mut self, processes: &mut [&mut Process], at: &mut Surroundings) {
        for index in 0..processes.len() {
            let process = &processes[index];
            let (worker, node, latest) =
                (process.worker.id, process.node, process.generation.clone());
            let repeats = at.beat.is_multiple_of(REPEAT);
            if process.can_train(at.now) && (repeats || latest.number == 0) {
                at.network.tell_manager(at.now, node, Event::Join { worker, max_ranks: None });
            }
            let trained = process.trained.clone();
            let is_stuck =
                trained.as_ref().is_some_and(|(group, _)| !is_whole(group, processes, at));
            match trained {
                Some((group, _)) if group.number == latest.number && is_stuck && repeats => {
                    let (generation, timeout) = (group.number, REGROUP_TIMEOUT);
                    at.network.tell_manager(
                        at.now,
                        node,
                        Event::Regroup { worker, generation, timeout },
                    );
                }
                Some((group, step)) if group.number < latest.number => {
                    // The notice travels with the next step's collective.
                    for peer in processes.iter_mut().filter(|peer| !is_stuck && is_in(peer, &group))
                    {
                        if peer.generation.number < latest.number {
                            peer.generation = latest.clone();
                        }
                    }
                    if !latest.members.contains(&worker.serial) {
                        self.checkpoint =
                            if latest.members.is_empty() { step } else { self.checkpoint };
                        processes[index].exit = Some(Exit::Success);
                    }
                }
                _ => {}
            }
            self.form(&latest, processes, at);
        }
    }

    /// Members meet through the manager.
    fn form(&self, next: &Generation, processes: &mut [&mut Process], at: &Surroundings) {
        let waits = |process: &Process| {
            process.can_train(at.now)
                && process.generation.number == next.number
                && next.members.contains(&process.worker.id.serial)
                && !is_in(process, next)
                && !at.network.is_cut(at.now, process.node)
        };
        let mut waiting: Vec<_> = processes.iter_mut().filter(|process| waits(process)).collect();
        if at.manager_is_up && waiting.len() == next.members.len() {
            let steps = waiting.iter().filter_map(|process| Some(process.trained.as_ref()?.1));
            let trained = Some((next.clone(), steps.max().unwrap_or(self.checkpoint)));
            waiting.iter_mut().for_each(|process| process.trained.clone_from(&trained));
        }
    }

    fn step(&mut self, group: &Generation, processes: &mut [&mut Process], at: &mut Surroundings) {
        for process in processes.iter_mut().filter(|process| is_in(process, group)) {
            let Some((_, step)) = &mut process.trained else { continue };
            *step = self.total_steps.min(*step + group.members.len() as u64);
            let (step, finished) = (*step, *step == self.total_steps);
            if self.resize != Resize::Never && (finished || at.beat.is_multiple_of(REPEAT)) {
                self.checkpoint = step;
            }
            let leads = group.members[0] == process.worker.id.serial;
            if leads && self.reports && (finished || at.beat.is_multiple_of(2)) {
                let report = TrainingReport {
                    worker: process.worker.id,
                    generation: if self.resize == Resize::InPlace { group.number } else { 0 },
                    progress: Progress {
                        step,
                        total_steps: Some(self.total_steps),
                        ..<_>::default()
                    },
                    pause: None,
                    max_ranks: None,
                    finished,
                };
                at.network.tell_manager(at.now, process.node, Event::Progress(Box::new(report)));
            }
            if finished {
                (self.was_completed, process.exit) = (true, Some(Exit::Success));
            }
        }
    }
}

fn is_in(process: &Process, group: &Generation) -> bool {
    process.trained.as_ref().is_some_and(|(own, _)| own.number == group.number)
}

/// Whether all members are there and reach each other. A cut link isolates its node.
fn is_whole(group: &Generation, processes: &[&mut Process], at: &Surroundings) -> bool {
    let members = || processes.iter().filter(|process| process.is_alive() && is_in(process, group));
    let on_one_node = members().all(|a| members().all(|b| a.node == b.node));
    members().count() == group.members.len()
        && (on_one_node || members().all(|process| !at.network.is_cut(at.now, process.node)))
}
