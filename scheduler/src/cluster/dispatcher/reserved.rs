//! Dispatching under a plan that has reserved slots.

use itertools::Itertools;

use super::Round;
use crate::JobId;
use crate::cluster::{Job, WorkerId};
use crate::placement::{Host, Misfit, Placer, Request, Slot};
use crate::planning::{Allotment, Slots, Snapshot, check_hosts};

type Answer = Result<Vec<Slot>, Misfit>;

/// Placement chooses, unless it takes what is reserved for another job. Then the plan's slots hold.
pub fn place(
    placer: &mut Placer,
    round: &Round,
    snapshot: &Snapshot,
    wanted: &[((JobId, &Allotment), Request)],
) -> Vec<Answer> {
    let whole = |id: JobId, request: &Request, new: &[Slot]| -> (JobId, Slots) {
        (id, round.nodes.node_slots(request.held.iter().chain(new).copied()))
    };
    // A job that may never end was cleared to start on the plan's slots alone.
    let is_cleared = |id| round.jobs.get(id).is_some_and(Job::is_open_ended);
    let has_promises = round.jobs.live().any(|job| !job.reserved.is_empty());
    if !(has_promises && wanted.iter().any(|&((id, _), _)| is_cleared(id))) {
        let requests = wanted.iter().map(|(_, request)| request.clone()).collect_vec();
        let answers = placer.place(round.nodes.hosts(), &requests);
        let starts = wanted
            .iter()
            .zip(&answers)
            .map(|(((id, _), request), answer)| Some(whole(*id, request, answer.as_ref().ok()?)));
        let starts: Option<Vec<_>> = starts.collect();
        if starts.is_some_and(|starts| check_hosts(snapshot, round.plan, &starts).is_ok()) {
            return answers;
        }
    }
    let (mut hosts, mut starts) = (round.nodes.hosts().to_vec(), Vec::new());
    let answers = wanted.iter().map(|((id, _), request)| {
        let taken = Misfit::NoRoom { asked: request.ranks, room: 0 };
        let slots = match planned(round, *id, request) {
            Some(slots) if are_free(&hosts, request, &slots) => slots,
            Some(_) => return Err(taken),
            None => {
                let slots = placer.place(&hosts, std::slice::from_ref(request)).swap_remove(0)?;
                starts.push(whole(*id, request, &slots));
                if check_hosts(snapshot, round.plan, &starts).is_err() {
                    starts.pop();
                    return Err(taken);
                }
                slots
            }
        };
        request.book(&mut hosts, &slots);
        Ok(slots)
    });
    answers.collect()
}

/// The plan's slots for the ranks that the job lacks.
fn planned(round: &Round, id: JobId, request: &Request) -> Option<Vec<Slot>> {
    let mut slots = round.nodes.find_slots(round.plan.slots_at(id, round.now)?.1);
    for held in &request.held {
        slots.remove(slots.iter().position(|slot| slot == held)?);
    }
    Some(slots).filter(|slots| slots.len() == request.ranks as usize)
}

fn are_free(hosts: &[Host], request: &Request, slots: &[Slot]) -> bool {
    slots.chunk_by(|a, b| a.host == b.host).all(|slots| {
        let mut host = hosts[slots[0].host].clone();
        slots.iter().all(|slot| {
            let has_room = host.has_room_on(&request.demand, slot.device);
            host.book(&request.demand, slot.device);
            has_room
        })
    })
}

/// The workers that are not on the slots of the job's new segment.
pub fn displaced(round: &Round, job: &Job) -> Vec<WorkerId> {
    let planned = round.plan.slots_at(job.id, round.now).zip(job.run());
    let Some(((_, slots), _)) = planned.filter(|((segment, _), run)| segment.start > run.since)
    else {
        return Vec::new();
    };
    let mut left = round.nodes.find_slots(slots);
    let mut stays =
        |slot: Slot| left.iter().position(|&it| it == slot).map(|it| left.remove(it)).is_some();
    let displaced = job.group.wanted().filter(|worker| !round.nodes.slots(worker).all(&mut stays));
    displaced.map(|worker| worker.id).collect()
}
