//! One job's choice of hours and sizes, as if the cluster were its own.

use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::{Instant, Span, Steps, Watts};
use itertools::Itertools;

use crate::scenario::Speed;

/// A restart is not worth less than this.
const SHORTEST_RUN: Span = Span::from_mins(5);

/// How a job would like to run from now `until`, best first. Empty if it would rather wait.
pub(super) struct Preference<'a> {
    pub speeds: Vec<&'a Speed>,
    pub until: Instant,
}

/// What a job has left to do.
pub(super) struct JobRemainder<'a, 'b> {
    pub speeds: &'b [&'a Speed],
    pub steps: f64,
    pub due: Instant,
    pub held: Option<&'b Allotment>,
}

/// What one size adds to the size below it.
struct SizeIncrement<'a> {
    speed: &'a Speed,
    more_steps_a_second: f64,
    joules_a_step: f64,
}

/// The cheapest way to do the work on one type of GPU.
struct GreedyChoice<'a> {
    enough: bool,
    cost: f64,
    /// The size for the present, and until when it is needed.
    now: Option<(&'a Speed, Instant)>,
}

impl<'a> JobRemainder<'a, '_> {
    pub fn preference(
        &self,
        now: Instant,
        rate: &Steps<f64>,
        above_idle: impl Fn(&Speed) -> Option<Watts>,
    ) -> Preference<'a> {
        let by_type = self.speeds.iter().copied().sorted_by_key(|s| &s.allotment.gpu_type);
        let by_type = by_type.collect_vec();
        let choices = by_type
            .chunk_by(|a, b| a.allotment.gpu_type == b.allotment.gpu_type)
            .map(|speeds| self.choose(&increments(speeds, &above_idle), now, rate))
            .sorted_by(|a, b| b.enough.cmp(&a.enough).then(a.cost.total_cmp(&b.cost)))
            .collect_vec();
        let Some((best, until)) = choices.first().and_then(|choice| choice.now) else {
            let until = rate.next_change(now).unwrap_or(Instant::NEVER).min(self.due);
            return Preference { speeds: Vec::new(), until };
        };
        // Failing the best, the fastest of what is no larger.
        let others =
            self.speeds.iter().copied().filter(|s| s.allotment.size <= best.allotment.size);
        let others = others.sorted_by(|a, b| a.step_s.total_cmp(&b.step_s));
        Preference { speeds: [best].into_iter().chain(others).collect(), until }
    }

    fn choose(
        &self,
        increments: &[SizeIncrement<'a>],
        now: Instant,
        rate: &Steps<f64>,
    ) -> GreedyChoice<'a> {
        let mut options = Vec::new();
        for (start, end, rate) in rate.pieces(now, self.due) {
            let mut price = f64::NEG_INFINITY;
            for increment in increments {
                // Below zero the wasteful sizes pay best, but a size can only be added to the one
                // below it.
                price = price.max(rate * increment.joules_a_step);
                options.push((price, start, end, increment));
            }
        }
        options.sort_by(|a, b| a.0.total_cmp(&b.0));

        let (mut left, mut cost, mut present) = (self.steps, 0.0, None);
        for (price, start, end, increment) in options {
            let carries_on = start == now && self.held == Some(&increment.speed.allotment);
            let working = if carries_on { start } else { start + increment.speed.restart };
            let steps = left.min((end - working).secs().max(0.0) * increment.more_steps_a_second);
            left -= steps;
            cost += steps * price;
            if start == now && steps > 0.0 {
                let needed = Span::from_secs_f64(steps / increment.more_steps_a_second);
                present = Some((increment.speed, end.min(working + needed.max(SHORTEST_RUN))));
            }
            if left <= 0.0 {
                return GreedyChoice { enough: true, cost, now: present };
            }
        }
        // Too late to choose: the sooner it ends, the better.
        let fastest = increments.last().map(|increment| increment.speed);
        let cost = fastest.map_or(f64::INFINITY, |speed| speed.step_s);
        GreedyChoice { enough: false, cost, now: fastest.map(|speed| (speed, Instant::NEVER)) }
    }
}

/// The lower convex hull of draw against speed: each size is faster than the last, and each step
/// that it adds costs more. CarbonScaler's rule assumes such a curve, so other sizes are skipped.
fn increments<'a>(
    speeds: &[&'a Speed],
    above_idle: impl Fn(&Speed) -> Option<Watts>,
) -> Vec<SizeIncrement<'a>> {
    let watts = |speed: &Speed| above_idle(speed).map_or(speed.allotment.size.into(), |w| w.0);
    let increment_above = |below: Option<&Speed>| {
        let (steps_a_second, draw) =
            below.map_or((0.0, 0.0), |below| (below.step_s.recip(), watts(below)));
        let faster = speeds.iter().filter(|speed| speed.step_s.recip() > steps_a_second);
        let increments = faster.map(|&speed| {
            let more_steps_a_second = speed.step_s.recip() - steps_a_second;
            let joules_a_step = (watts(speed) - draw) / more_steps_a_second;
            SizeIncrement { speed, more_steps_a_second, joules_a_step }
        });
        increments.min_by(|a, b| a.joules_a_step.total_cmp(&b.joules_a_step))
    };
    std::iter::successors(increment_above(None), |increment| increment_above(Some(increment.speed)))
        .collect()
}
