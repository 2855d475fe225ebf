//! What the state machine assumes and how long it waits.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Device;
use crate::{Resize, Span, Watts, energy, placement};

/// The defaults suit a simulation, where agents answer at once and nothing fails unnoticed.
#[derive(Clone, Debug)]
pub struct Settings {
    pub budget: energy::Settings,
    pub placement: placement::Settings,
    /// By GPU type.
    pub ratings: BTreeMap<String, Rating>,
    /// 24 hours, or less when a past day is replayed fast.
    pub day: Span,
    /// What a start or a resize is taken to cost until it has been measured.
    pub in_place_cost: Span,
    pub restart_cost: Span,
    /// How long before a restriction jobs make way for it.
    pub restriction_lead: Span,
    /// How long before its allocation ends a node is emptied.
    pub time_limit_lead: Span,
    /// For each thousand jobs, how long after a repair the next one waits for further events.
    pub batch_pause: Span,
    /// With this, promises also keep slack for one failure.
    pub liveness: Option<Liveness>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            budget: energy::Settings::default(),
            placement: placement::Settings::default(),
            ratings: BTreeMap::new(),
            day: Span::from_hours(24),
            in_place_cost: Span::ZERO,
            restart_cost: Span::ZERO,
            restriction_lead: Span::ZERO,
            time_limit_lead: Span::ZERO,
            batch_pause: Span::ZERO,
            liveness: None,
        }
    }
}

/// How nodes that stop reporting are dealt with.
#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    /// After this long without a report, a node is silent: it gets no orders and no new work.
    pub silence: Span,
    /// After this long without orders, an agent stops its workers.
    pub grace: Span,
}

/// What a device of some type draws, for when it cannot be measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rating {
    pub watts: Option<Watts>,
    pub idle_watts: Option<Watts>,
}

/// A training GPU draws about this part of its power limit.
const TYPICAL_LOAD: f64 = 0.7;

impl Settings {
    pub(super) fn restart_cost(&self, resize: Resize) -> Span {
        if resize == Resize::InPlace { self.in_place_cost } else { self.restart_cost }
    }

    pub(super) fn busy_watts(&self, device: &Device) -> Watts {
        let fallback = if device.gpu_type.is_cpu_slot() { Watts(10.0) } else { Watts(250.0) };
        let typical = device.rated.map_or(fallback, |rated| rated * TYPICAL_LOAD);
        self.rating(device).watts.unwrap_or(typical)
    }

    pub(super) fn idle_watts(&self, device: &Device) -> Watts {
        let fallback = if device.gpu_type.is_cpu_slot() { Watts(1.0) } else { Watts(40.0) };
        self.rating(device).idle_watts.unwrap_or(fallback)
    }

    fn rating(&self, device: &Device) -> Rating {
        let mut ratings = self.ratings.iter();
        let named = ratings.find(|(name, _)| name.eq_ignore_ascii_case(device.gpu_type.as_str()));
        named.map(|(_, &rating)| rating).unwrap_or_default()
    }
}
