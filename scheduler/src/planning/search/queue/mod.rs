//! Waiting rigid jobs of one width, seen as queues for sets of devices.
//!
//! In a queue, moving one job shifts all those behind it at no cost, which a timeline cannot do.
//! The queues ignore limits on the whole cluster, so what they find is only a proposal: it is
//! booked on the timeline and kept if the draft's own cost falls.

mod anneal;
mod order;
mod rounds;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use rand::rngs::ChaCha8Rng;

use self::order::{BranchAndBound, Ticket};
use super::cost::{Cost, Duty};
use super::draft::Draft;
use super::problem::Problem;
use super::route::{Goal, Route};
use super::timeline::{Reach, Timeline};
use super::work::{Leg, length_of};
use crate::planning::{Prunings, Tally};
use crate::{Instant, Span};

/// Moves and swaps tried for each job that no search has seen, for each other job, and in all.
const MOVES_PER_NEW_JOB: f64 = 6000.0;
const MOVES_PER_OLD_JOB: f64 = 40.0;
const MAX_MOVES: f64 = 2.5e6;
/// For the last ordering of each queue.
const MAX_NODES: u64 = 2000;

#[derive(Clone, Debug)]
struct Queue {
    pool: usize,
    /// When its devices are free.
    opens: f64,
    /// Shortest first, whatever their best order is.
    tickets: Vec<Ticket>,
    cost: Cost,
}

/// The jobs to be queued: for each, its ticket and shape for each pool that it can use.
struct Waiting {
    jobs: Vec<usize>,
    gpu_groups: usize,
    tickets: Vec<Option<(Ticket, usize)>>,
}

impl Waiting {
    fn new(problem: &Problem, jobs: Vec<usize>, width: i64) -> Self {
        let gpu_groups = problem.snapshot.gpu_groups.len();
        let mut tickets = vec![None; jobs.len() * gpu_groups];
        for (place, job) in jobs.iter().map(|&job| &problem.jobs[job]).enumerate() {
            let duty = if job.duty.is_deadline() { job.duty } else { Duty::None };
            for pace in job.work.blended(&job.origin).paces {
                let need = job.work.need(pace.shape);
                let Some(pool) = need.pool.filter(|_| need.milli_gpus == width) else { continue };
                let ticket = Ticket {
                    job: place,
                    length: (pace.restart + length_of(1.0, &pace)).millis() as f64,
                    weight: job.weight,
                    duty,
                    due: if duty == Duty::None {
                        f64::INFINITY
                    } else {
                        (job.due - problem.now).millis() as f64
                    },
                    slack: job.task.slack.millis() as f64,
                };
                tickets[place * gpu_groups + pool] = Some((ticket, pace.shape));
            }
        }
        Self { jobs, gpu_groups, tickets }
    }

    fn ticket(&self, job: usize, pool: usize) -> Option<&Ticket> {
        self.tickets[job * self.gpu_groups + pool].as_ref().map(|(ticket, _)| ticket)
    }
}

impl Queue {
    /// Writes its tickets to `tickets`, without the one at `leaving` and with `joining`.
    fn with(&self, leaving: Option<usize>, joining: Option<&Ticket>, tickets: &mut Vec<Ticket>) {
        tickets.clone_from(&self.tickets);
        if let Some(place) = leaving {
            tickets.remove(place);
        }
        if let Some(joining) = joining {
            tickets
                .insert(tickets.partition_point(|ticket| ticket.order(joining).is_le()), *joining);
        }
    }
}

impl Draft<'_> {
    /// Queues each group of waiting rigid jobs anew.
    pub fn requeue(&mut self, random: &mut ChaCha8Rng, tally: &mut Tally) {
        let problem = self.problem;
        let mut groups = BTreeMap::<i64, Vec<usize>>::new();
        for index in problem.open_jobs().filter(|&job| self.route(job).finish.is_some()) {
            let job = &problem.jobs[index];
            if job.task.rigid {
                let width = job.work.need(self.route(index).legs[0].shape).milli_gpus;
                groups.entry(width).or_default().push(index);
            }
        }
        let total: usize = groups.values().map(Vec::len).sum();
        for (width, jobs) in groups {
            // With a signal, jobs wait for cheap hours, and queues can only help with deadlines.
            let late = jobs.iter().any(|&job| self.route(job).cost.misses_a_deadline());
            if width > 0 && jobs.len() > 1 && (late || problem.tariff.is_none()) {
                let share = jobs.len() as f64 / total as f64;
                self.requeue_group(Waiting::new(problem, jobs, width), width, share, random, tally);
            }
        }
    }

    fn requeue_group(
        &mut self,
        waiting: Waiting,
        width: i64,
        share: f64,
        random: &mut ChaCha8Rng,
        tally: &mut Tally,
    ) {
        let problem = self.problem;
        let (settings, jobs) = (problem.settings, &waiting.jobs);
        let until =
            jobs.iter().filter_map(|&job| self.route(job).finish).max().unwrap_or(problem.now);
        let mut draft = self.without(jobs);
        let empty = queues_in(&draft.timeline, problem.now..until, width, &waiting);

        let memory = problem.snapshot.plan.memory();
        let is_new = |&&job: &&usize| !memory.has_seen(problem.jobs[job].task);
        let new = jobs.iter().filter(is_new).count() as f64;
        let moves = MOVES_PER_NEW_JOB * new + MOVES_PER_OLD_JOB * jobs.len() as f64;
        let neighbours = (jobs.len() * (jobs.len() + empty.len())) as f64;
        let moves = moves.min(50.0 * neighbours).min(MAX_MOVES * share) * settings.effort;

        let planned = self.as_queues(&waiting, empty.clone());
        let drawn =
            (new > 0.0).then(|| rounds::draw(&waiting, empty, settings.prunings, moves, tally));
        let total = |queues: &Vec<Queue>| queues.iter().map(|queue| queue.cost).sum::<Cost>();
        let starts = planned.into_iter().chain(drawn.flatten());
        let Some(mut queues) = starts.min_by(|a, b| total(a).order(&total(b))) else { return };
        anneal::improve(&waiting, &mut queues, moves as u64, new / jobs.len() as f64, random);

        let mut legs = Vec::with_capacity(jobs.len());
        for queue in queues {
            legs.extend(in_best_order(&waiting, queue, problem.now, settings.prunings, tally));
        }
        legs.sort_by_key(|(_, leg)| leg.start);
        for (job, leg) in legs {
            let route = Route::along(problem, &problem.jobs[job], [leg]);
            if leg.start >= problem.jobs[job].release && draft.fits(job, &route, Reach::Ceiling) {
                draft.put(job, route);
            } else {
                draft.place(job, Goal::Haste);
            }
        }
        self.keep_if_better(draft);
    }

    /// The waiting jobs as this draft has them: each in its pool's queue that is free first.
    fn as_queues(&self, waiting: &Waiting, mut queues: Vec<Queue>) -> Option<Vec<Queue>> {
        let leg = |place: usize| self.route(waiting.jobs[place]).legs[0];
        let mut places: Vec<_> = (0..waiting.jobs.len()).collect();
        places.sort_by_key(|&place| leg(place).start);
        let mut ends: Vec<_> = queues.iter().map(|queue| queue.opens).collect();
        for place in places {
            let pool = self.problem.jobs[waiting.jobs[place]].work.need(leg(place).shape).pool?;
            let in_pool = (0..queues.len()).filter(|&queue| queues[queue].pool == pool);
            let queue = in_pool.min_by(|&a, &b| ends[a].total_cmp(&ends[b]))?;
            let ticket = *waiting.ticket(place, pool)?;
            ends[queue] += ticket.length;
            queues[queue].tickets.push(ticket);
        }
        for queue in &mut queues {
            queue.tickets.sort_by(Ticket::order);
            queue.cost = order::order_backwards(queue.opens, &mut queue.tickets.clone());
        }
        Some(queues)
    }
}

/// An empty queue for each `width` of a pool that is free from some instant to the end of `time`.
fn queues_in(
    timeline: &Timeline,
    time: std::ops::Range<Instant>,
    width: i64,
    waiting: &Waiting,
) -> Vec<Queue> {
    let mut queues = Vec::new();
    for (pool, track) in timeline.tracks().iter().take(waiting.gpu_groups).enumerate() {
        // Latest first: the instants from which on at least so many are free.
        let mut opens = Vec::new();
        let mut lasting = usize::MAX;
        for segment in timeline.segments(&time).rev() {
            lasting =
                lasting.min((track.free[segment].max(0) / width) as usize).min(waiting.jobs.len());
            opens.resize(opens.len().max(lasting), 0.0);
            opens[..lasting].fill((timeline.span(segment).start - time.start).millis() as f64);
        }
        let empty = |opens| Queue { pool, opens, tickets: Vec::new(), cost: Cost::default() };
        queues.extend(opens.into_iter().map(empty));
    }
    queues
}

fn in_best_order(
    waiting: &Waiting,
    queue: Queue,
    now: Instant,
    prunings: Prunings,
    tally: &mut Tally,
) -> Vec<(usize, Leg)> {
    let most_nodes = MAX_NODES.min(20 * MAX_NODES / queue.tickets.len().max(1) as u64);
    let (_, tickets) = BranchAndBound::run(queue.opens, queue.tickets, prunings, most_nodes, tally);
    let mut end = now + Span::from_millis(queue.opens as i64);
    let legs = tickets.iter().filter_map(|ticket| {
        let (_, shape) = waiting.tickets[ticket.job * waiting.gpu_groups + queue.pool]?;
        let start = end;
        end = start + Span::from_millis(ticket.length as i64);
        Some((waiting.jobs[ticket.job], Leg { start, end, shape }))
    });
    legs.collect()
}
