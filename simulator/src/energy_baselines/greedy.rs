//! One job's choice of hours and sizes, as if the cluster were its own.

use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::{Instant, Span, Steps, Watts};
use itertools::Itertools;

use crate::scenario::Speed;

/// A restart is not worth less than this.
const SHORTEST_RUN: Span = Span::from_mins(5);

/// How a job would like to run from now `until`, best first. Empty if it would rather wait.
pub(super) struct Wish<'a> {
    pub speeds: Vec<&'a Speed>,
    pub until: Instant,
}

/// What a job has left to do.
pub(super) struct Work<'a, 'b> {
    pub speeds: &'b [&'a Speed],
    pub steps: f64,
    pub due: Instant,
    pub held: Option<&'b Allotment>,
}

/// What one size adds to the size below it.
struct Rung<'a> {
    speed: &'a Speed,
    more_steps_a_second: f64,
    joules_a_step: f64,
}

/// The cheapest way to do the work on one type of GPU.
struct Purchase<'a> {
    enough: bool,
    cost: f64,
    /// The size for the present, and until when it is needed.
    now: Option<(&'a Speed, Instant)>,
}

impl<'a> Work<'a, '_> {
    pub fn wish(
        &self,
        now: Instant,
        rate: &Steps<f64>,
        above_idle: impl Fn(&Speed) -> Option<Watts>,
    ) -> Wish<'a> {
        let by_type = self.speeds.iter().copied().sorted_by_key(|s| &s.allotment.gpu_type);
        let by_type = by_type.collect_vec();
        let purchases = by_type
            .chunk_by(|a, b| a.allotment.gpu_type == b.allotment.gpu_type)
            .map(|speeds| self.buy(&ladder(speeds, &above_idle), now, rate))
            .sorted_by(|a, b| b.enough.cmp(&a.enough).then(a.cost.total_cmp(&b.cost)))
            .collect_vec();
        let Some((best, until)) = purchases.first().and_then(|purchase| purchase.now) else {
            let until = rate.next_change(now).unwrap_or(Instant::NEVER).min(self.due);
            return Wish { speeds: Vec::new(), until };
        };
        // Failing the best, the fastest of what is no larger.
        let others =
            self.speeds.iter().copied().filter(|s| s.allotment.size <= best.allotment.size);
        let others = others.sorted_by(|a, b| a.step_s.total_cmp(&b.step_s));
        Wish { speeds: [best].into_iter().chain(others).collect(), until }
    }

    fn buy(&self, ladder: &[Rung<'a>], now: Instant, rate: &Steps<f64>) -> Purchase<'a> {
        let mut offers = Vec::new();
        for (start, end, rate) in rate.pieces(now, self.due) {
            let mut price = f64::NEG_INFINITY;
            for rung in ladder {
                // Below zero the wasteful sizes pay best, but a ladder is climbed from its foot.
                price = price.max(rate * rung.joules_a_step);
                offers.push((price, start, end, rung));
            }
        }
        offers.sort_by(|a, b| a.0.total_cmp(&b.0));

        let (mut left, mut cost, mut present) = (self.steps, 0.0, None);
        for (price, start, end, rung) in offers {
            let carries_on = start == now && self.held == Some(&rung.speed.allotment);
            let working = if carries_on { start } else { start + rung.speed.restart };
            let steps = left.min((end - working).secs().max(0.0) * rung.more_steps_a_second);
            left -= steps;
            cost += steps * price;
            if start == now && steps > 0.0 {
                let needed = Span::from_secs_f64(steps / rung.more_steps_a_second);
                present = Some((rung.speed, end.min(working + needed.max(SHORTEST_RUN))));
            }
            if left <= 0.0 {
                return Purchase { enough: true, cost, now: present };
            }
        }
        // Too late to choose: the sooner it ends, the better.
        let fastest = ladder.last().map(|rung| rung.speed);
        let cost = fastest.map_or(f64::INFINITY, |speed| speed.step_s);
        Purchase { enough: false, cost, now: fastest.map(|speed| (speed, Instant::NEVER)) }
    }
}

/// The sizes worth using, each faster than the last and dearer for each step that it adds. The
/// rule assumes such a curve; sizes that fall below it are skipped.
fn ladder<'a>(speeds: &[&'a Speed], above_idle: impl Fn(&Speed) -> Option<Watts>) -> Vec<Rung<'a>> {
    let watts = |speed: &Speed| above_idle(speed).map_or(speed.allotment.size.into(), |w| w.0);
    let rung_above = |below: Option<&Speed>| {
        let (pace, draw) = below.map_or((0.0, 0.0), |below| (below.step_s.recip(), watts(below)));
        let faster = speeds.iter().filter(|speed| speed.step_s.recip() > pace);
        let rungs = faster.map(|&speed| {
            let more_steps_a_second = speed.step_s.recip() - pace;
            let joules_a_step = (watts(speed) - draw) / more_steps_a_second;
            Rung { speed, more_steps_a_second, joules_a_step }
        });
        rungs.min_by(|a, b| a.joules_a_step.total_cmp(&b.joules_a_step))
    };
    std::iter::successors(rung_above(None), |rung| rung_above(Some(rung.speed))).collect()
}
