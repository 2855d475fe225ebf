//! The schedulers that the cost search is compared with. None of them makes promises, follows a
//! signal or resizes a job.

mod hydra;
mod queue;

use ebbtide_scheduler::planning::{Allotment, Configuration, Phase, Segment, Task};
use ebbtide_scheduler::{Instant, Span};

pub(crate) use hydra::Hydra;
pub(crate) use queue::QueuePolicy;

/// The phases that a task has yet to finish, each with the steps left of it.
fn phases_left(task: &Task) -> impl Iterator<Item = (f64, &Phase)> {
    let mut end = 0.0;
    task.forecast.phases.iter().filter_map(move |phase| {
        end += phase.steps;
        (end > task.steps_done).then(|| (phase.steps.min(end - task.steps_done), phase))
    })
}

/// A task's remaining work, done in one segment.
#[derive(Clone, Copy)]
struct UnbrokenRun<'a> {
    /// The configuration of the phase that draws the most.
    configuration: &'a Configuration,
    restart: Span,
    working: Span,
}

impl<'a> UnbrokenRun<'a> {
    fn on(task: &'a Task, allotment: &Allotment) -> Option<Self> {
        let (mut first, mut highest_draw, mut seconds) = (None, None::<&Configuration>, 0.0);
        for (steps, phase) in phases_left(task) {
            let configuration = phase
                .configurations
                .iter()
                .find(|configuration| configuration.allotment == *allotment)?;
            first = first.or(Some(configuration));
            highest_draw = highest_draw
                .filter(|other| other.watts >= configuration.watts)
                .or(Some(configuration));
            seconds += steps * configuration.step_s;
        }
        let working = Span::from_secs_f64(seconds).max(Span::from_millis(1));
        Some(Self { configuration: highest_draw?, restart: first?.restart, working })
    }

    fn all(task: &'a Task) -> impl Iterator<Item = Self> {
        let configurations = phases_left(task).take(1).flat_map(|(_, phase)| &phase.configurations);
        configurations.filter_map(|configuration| Self::on(task, &configuration.allotment))
    }

    /// The run that a task is in the middle of, and its end.
    fn current(task: &'a Task, now: Instant) -> Option<(Self, Instant)> {
        let running = task.running.as_ref()?;
        let run = Self::on(task, &running.allotment)?;
        Some((run, running.working_from.max(now) + run.working))
    }

    fn length(&self) -> Span {
        self.restart + self.working
    }

    fn segment(&self, start: Instant, end: Instant) -> Vec<Segment> {
        vec![Segment { start, end, allotment: self.configuration.allotment.clone() }]
    }
}
