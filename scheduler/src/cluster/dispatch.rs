//! Starting and stopping workers, so that each job holds what the plan gives it now.

use itertools::Itertools;

use super::replan::Staleness;
use super::throttle::hungriest_way;
use super::tick::outlives;
use super::{Closing, Cluster, Job, Node, ON_TIME, Worker};
use crate::placement::{self, Request, Slot};
use crate::planning::{Allotment, Segment};
use crate::{GpuNeed, GpuType, Gpus, Instant, JobId, Resize, Span};

/// How long others may use the turn of a job that found no seats, unless a worker ends first.
const RESEAT_DELAY: Span = Span::from_secs(30);

type Target = (JobId, Option<Allotment>);

impl Cluster {
    pub(super) fn dispatch(&mut self, now: Instant) {
        let has_begun = |stretches: &[Segment]| stretches.first().is_some_and(|s| s.start <= now);
        let mut targets = (self.planned_jobs())
            .filter(|(job, plan)| job.is_live() && (job.allotment().is_some() || has_begun(plan)))
            .map(|(job, _)| (job, self.target(now, job)))
            .filter(|(job, target)| job.allotment().is_some() || target.is_some())
            .map(|(job, target)| (job.id, target.cloned()))
            .collect_vec();
        if self.replanning.is_unsound {
            self.cut_to_limits(now, &mut targets);
        }
        for (id, target) in &targets {
            self.shed(now, *id, target.as_ref());
        }
        self.hire(now, &targets);
    }

    fn target<'a>(&'a self, now: Instant, job: &'a Job) -> Option<&'a Allotment> {
        if self.closing.is_some() {
            job.allotment().filter(|_| self.outlasts_manager(job))
        } else if outlives(job.id, &self.plan, now) {
            job.allotment()
        } else {
            self.plan.allotment_at(job.id, now)
        }
    }

    fn outlasts_manager(&self, job: &Job) -> bool {
        let is_leased = |worker: &Worker| self.fleet.get(&worker.node).is_some_and(|n| n.is_leased);
        self.closing == Some(Closing::Handover) && job.group.wanted().all(is_leased)
    }

    pub(super) fn is_restricted(&self, now: Instant) -> bool {
        self.limits.gpus.at(now).is_some() || self.limits.power.at(now).is_some()
    }

    /// A plan that is out of date knows nothing of a new restriction, which must hold regardless.
    fn cut_to_limits(&mut self, now: Instant, targets: &mut [Target]) {
        let tasks = self.refresh(now).tasks;
        let task =
            |id: &JobId| tasks.binary_search_by_key(id, |task| task.id).ok().map(|i| &tasks[i]);
        let (mut gpus, mut watts) = (Gpus::ZERO, self.idle_watts());
        targets.sort_by_key(|(id, _)| task(id).map(|task| (task.running.is_none(), !task.rigid)));
        for (id, target) in targets {
            let way = task(id).zip(target.as_ref()).and_then(|(task, to)| hungriest_way(task, to));
            let (more_gpus, more_watts) = way.map(|way| (way.gpus, way.watts)).unwrap_or_default();
            if way.is_none() && self.is_restricted(now)
                || self.limits.gpus.at(now).is_some_and(|limit| gpus + more_gpus > limit)
                || self.limits.power.at(now).is_some_and(|limit| watts + more_watts > limit)
            {
                *target = None;
            } else {
                (gpus, watts) = (gpus + more_gpus, watts + more_watts);
            }
        }
    }

    /// Lets go of the workers that `target` has no use for.
    fn shed(&mut self, now: Instant, id: JobId, target: Option<&Allotment>) {
        let Some((job, held)) = self.jobs.get(&id).and_then(|j| Some((j, j.allotment()?))) else {
            return;
        };
        let moves = |worker: &&Worker| match job.keeps_its_size() {
            true => self.fleet.must_vacate(worker),
            false => self.fleet.should_vacate(worker),
        };
        let (moving, staying): (Vec<_>, Vec<_>) = job.group.wanted().partition(moves);
        let can_wait =
            job.join_deadline().is_some() && self.closing.is_none() && !self.is_restricted(now)
                || job.finish_deadline().is_some_and(|deadline| now < deadline);
        if moving.is_empty() && (target == Some(held) || can_wait) {
            return;
        }
        let keeps_state = staying.iter().any(|worker| job.group.is_member(worker.id.serial))
            || !staying.is_empty() && job.generation().members.is_empty();
        let in_place = job.group.has_joined && !job.group.finishing && keeps_state;
        let leaving = target.filter(|t| in_place && t.gpu_type == held.gpu_type).map(|target| {
            let surplus = self.surplus(job, &staying, target.size);
            moving.iter().map(|worker| worker.id.serial).chain(surplus).collect_vec()
        });
        let nodes = moving.iter().filter_map(|worker| self.fleet.get(&worker.node));
        let timed_out = nodes.filter(|node| node.is_leased).find(|node| node.ending);
        let timed_out = timed_out.map(|node| format!("{} reached its time limit", node.name));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let was_pinned = job.is_pinned();
        // It starts from nothing, so a job that is longer than any lease would do so for ever.
        if let Some(cause) = timed_out.filter(|_| was_pinned && !job.group.finishing) {
            job.fail(now, format!("{cause}, and the job cannot pause"), None);
        }
        match leaving {
            Some(leaving) if leaving.is_empty() => return,
            Some(leaving) => leaving.into_iter().for_each(|serial| job.group.preempt(now, serial)),
            None => job.group.preempt_all(now),
        }
        self.settle(now, id);
        if was_pinned {
            self.unsettle(now, Staleness::Disturbed);
        }
    }

    /// Those of `workers` to give up for `size`: newcomers first, then so that nodes come free.
    fn surplus(&self, job: &Job, workers: &[&Worker], size: u32) -> Vec<u32> {
        let excess = workers.len().saturating_sub(size as usize);
        let (members, newcomers): (Vec<&Worker>, Vec<&Worker>) =
            workers.iter().partition(|worker| job.group.is_member(worker.id.serial));
        let mut surplus = newcomers.into_iter().rev().take(excess).collect_vec();
        let seats = members.iter().flat_map(|member| self.fleet.seats(member)).collect_vec();
        let chosen = placement::surplus(self.fleet.hosts(), &seats, excess - surplus.len());
        surplus.extend(chosen.into_iter().filter_map(|index| members.get(index)));
        surplus.iter().map(|worker| worker.id.serial).collect()
    }

    /// Seats the ranks that the targets still lack, as one batch.
    fn hire(&mut self, now: Instant, targets: &[Target]) {
        let (hires, requests): (Vec<_>, Vec<_>) = (targets.iter())
            .filter_map(|(id, target)| Some((self.jobs.get(id)?, target.as_ref()?)))
            .filter_map(|(job, target)| Some(((job.id, target), self.request(now, job, target)?)))
            .unzip();
        if requests.is_empty() {
            return;
        }
        let is_draining = self.jobs.values().any(|job| job.group.is_winding_down());
        let room_is_coming = is_draining || self.has_overstayers(now);
        // Workers that have yet to make room still count against a limit.
        if room_is_coming && self.is_restricted(now) {
            return;
        }
        let free = self.fleet.free_gpus();
        let mut batch = (Vec::new(), Vec::new());
        for (hire @ (id, target), request) in hires.into_iter().zip(requests) {
            let free = free.get(&target.gpu_type).copied().unwrap_or_default();
            // Hundreds may be waiting for others to stop, and would be placed at every exit.
            if room_is_coming && request.gpus(self.fleet.hosts()) > free {
                continue;
            }
            match self.lasting_seats(id, &request) {
                Some(Ok(seats)) => self.seat(now, id, target, &seats),
                Some(Err(refusal)) if self.can_lease(&target.gpu_type) => {
                    self.put_off(now, id, refusal);
                }
                _ => batch.extend([(hire, request)]),
            }
        }
        let (hires, requests) = batch;
        let answers = self.placer.place(self.fleet.hosts(), &requests);
        for ((id, target), answer) in hires.into_iter().zip(answers) {
            match answer {
                Ok(seats) => self.seat(now, id, target, &seats),
                Err(_) if room_is_coming => {}
                Err(refusal) => self.put_off(now, id, refusal),
            }
        }
    }

    fn put_off(&mut self, now: Instant, id: JobId, refusal: placement::Misfit) {
        self.unseated.insert(id, (now + RESEAT_DELAY, refusal));
        self.unsettle(now, Staleness::Disturbed);
    }

    fn can_lease(&self, gpu_type: &GpuType) -> bool {
        self.supply.pools.iter().any(|pool| pool.gpu_type == *gpu_type)
    }

    /// A rigid job loses its work with its node, so it avoids nodes that end before it does.
    /// `None` if no node does.
    fn lasting_seats(
        &mut self,
        id: JobId,
        request: &Request,
    ) -> Option<Result<Vec<Slot>, placement::Misfit>> {
        self.jobs.get(&id).filter(|job| job.spec.resize == Resize::Never)?;
        let finish = self.plan.finish(id)?;
        let ends_early = |node: &Node| self.usable_until(node) < finish;
        self.fleet.nodes().iter().find(|node| ends_early(node))?;
        let mut hosts = self.fleet.hosts().to_vec();
        for (host, node) in hosts.iter_mut().zip(self.fleet.nodes()) {
            host.open &= !ends_early(node);
        }
        self.placer.place(&hosts, std::slice::from_ref(request)).pop()
    }

    /// Whether a job holds more than the plan gives it, which does not last.
    fn has_overstayers(&self, now: Instant) -> bool {
        self.jobs.values().any(|job| {
            job.allotment().is_some_and(|held| {
                let planned = self.plan.allotment_at(job.id, now);
                planned.is_none_or(|to| to.gpu_type != held.gpu_type || to.size < held.size)
            })
        })
    }

    fn request(&self, now: Instant, job: &Job, target: &Allotment) -> Option<Request> {
        let held = match job.allotment() {
            None if !job.group.is_winding_down() => 0,
            Some(held) if job.group.has_joined && !job.is_pinned() => {
                Some(held.size).filter(|_| held.gpu_type == target.gpu_type)?
            }
            _ => return None,
        };
        let waits = self.unseated.get(&job.id).is_some_and(|&(retry, _)| retry > now);
        (target.size > held && !waits).then(|| Request {
            gpu_type: Some(target.gpu_type.clone())
                .filter(|_| job.spec.demand.gpu != GpuNeed::None),
            priority: job.spec.priority,
            held: job.group.wanted().flat_map(|worker| self.fleet.seats(worker)).collect(),
            ..Request::new(job.spec.demand.clone(), target.size - held)
        })
    }

    fn seat(&mut self, now: Instant, id: JobId, target: &Allotment, seats: &[Slot]) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let spots = seats.iter().map(|&seat| self.fleet.spot(seat)).collect();
        for worker in job.group.launch(id, &target.gpu_type, spots, job.spec.per_node) {
            self.fleet.bind(now, worker, &job.spec.demand);
        }
        self.unseated.remove(&id);
        // Dispatching ends with seating, so another tick would find nothing to do.
        let wake_at = self.wake_at;
        self.settle(now, id);
        self.wake_at = wake_at;
        let starts = self.plan.segments(id).iter().map(|stretch| stretch.start);
        if starts.take_while(|&start| start <= now).last().is_none_or(|start| start + ON_TIME < now)
        {
            self.unsettle(now, Staleness::Slipped);
        }
    }
}
