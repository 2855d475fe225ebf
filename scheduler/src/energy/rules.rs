//! The rules that an admin can predict, as a ceiling on capacity.

use super::estimate::times;
use super::{Settings, SignalForecast, Signals};
use crate::planning::Limits;
use crate::{Gpus, Instant, Signal, SignalKind, Span, Watts};

/// The whole cluster's size and draw.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClusterTotals {
    pub gpus: Gpus,
    /// With every device idle.
    pub idle: Watts,
    /// With every device working.
    pub busy: Watts,
}

impl ClusterTotals {
    fn draw_with(self, working: Gpus) -> Watts {
        let share = (working.as_f64() / self.gpus.as_f64()).min(1.0);
        self.idle + (self.busy - self.idle) * share
    }
}

pub(super) struct Rules<'a> {
    pub settings: &'a Settings,
    pub signals: &'a Signals,
    pub totals: ClusterTotals,
    pub now: Instant,
    pub day: Span,
}

impl Rules<'_> {
    /// Lowers `ceiling` by the rules that follow the signal of `kind`.
    pub fn apply(&self, kind: SignalKind, forecast: &SignalForecast, ceiling: &mut Limits) {
        let floor = self.settings.floor.of(self.totals.gpus);
        let steps = self.thresholds(kind, forecast);
        for (start, end, value) in forecast.values.pieces(self.now, Instant::NEVER) {
            let passed = steps.iter().filter(|(threshold, _)| value > *threshold);
            let mut gpus = passed.map(|&(_, gpus)| gpus.max(floor)).min();
            match self.affordable(kind, value) {
                Some(power) if floor > Gpus::ZERO && power < self.totals.draw_with(floor) => {
                    gpus = Some(floor);
                }
                Some(power) => ceiling.power.update(start, end, |old| lower(old, power)),
                None => {}
            }
            if let Some(gpus) = gpus {
                ceiling.gpus.update(start, end, |old| lower(old, gpus));
            }
        }
    }

    fn thresholds(&self, kind: SignalKind, forecast: &SignalForecast) -> Vec<(f64, Gpus)> {
        let steps = self.settings.steps.iter().filter(|step| step.signal == kind);
        steps
            .filter_map(|step| {
                let ranked =
                    || self.percentile(self.signals.get(kind)?, forecast, step.above_percentile?);
                Some((step.above.or_else(ranked)?, step.gpus.of(self.totals.gpus)))
            })
            .collect()
    }

    /// The least value that is not exceeded for `percent` of the past week and the coming day.
    fn percentile(&self, signal: &Signal, forecast: &SignalForecast, percent: f64) -> Option<f64> {
        let past = signal.within(self.now - times(self.day, 7), self.now);
        let mut pieces: Vec<_> = past
            .map(|interval| (interval.start, interval.end, interval.value))
            .chain(forecast.values.pieces(self.now, self.now + self.day))
            .map(|(start, end, value)| (value, (end - start).millis()))
            .collect();
        pieces.sort_by(|a, b| a.0.total_cmp(&b.0));
        let wanted = pieces.iter().map(|piece| piece.1).sum::<i64>() as f64 * percent / 100.0;
        let mut covered = 0;
        pieces.into_iter().find_map(|(value, length)| {
            covered += length;
            (covered as f64 >= wanted).then_some(value)
        })
    }

    /// The power at which an hour costs, or emits, its maximum. Free power has no limit.
    fn affordable(&self, kind: SignalKind, value: f64) -> Option<Watts> {
        let settings = self.settings;
        let (max, per_kwh) = match kind {
            SignalKind::Price => (settings.max_cost_per_hour?, settings.cost_per_kwh(value)),
            SignalKind::Carbon => (settings.max_kg_co2_per_hour?, settings.kg_per_kwh(value)),
        };
        (per_kwh > 0.0).then(|| Watts(1000.0 * max / per_kwh))
    }
}

/// The tighter of a bound that may be absent and a new one.
pub(super) fn lower<T: PartialOrd>(old: Option<T>, new: T) -> Option<T> {
    old.filter(|old| *old < new).or(Some(new))
}
