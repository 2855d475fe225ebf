//! The signals in force.

use crate::{Signal, SignalError, SignalKind, SignalUnit};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signals {
    pub price: Option<Signal>,
    pub carbon: Option<Signal>,
}

impl Signals {
    pub fn get(&self, kind: SignalKind) -> Option<&Signal> {
        match kind {
            SignalKind::Price => self.price.as_ref(),
            SignalKind::Carbon => self.carbon.as_ref(),
        }
    }

    /// Lays `newer` over the signal of its kind. On an error nothing changes.
    pub fn add(&mut self, newer: &Signal) -> Result<(), SignalError> {
        let in_force = match newer.kind() {
            SignalKind::Price => &mut self.price,
            SignalKind::Carbon => &mut self.carbon,
        };
        match in_force {
            Some(older) => older.overlay(newer)?,
            None => *in_force = Some(newer.clone()),
        }
        Ok(())
    }

    pub fn currency(&self) -> Option<&str> {
        match self.price.as_ref()?.unit() {
            SignalUnit::PerMwh(currency) => Some(currency),
            SignalUnit::GramsPerKwh => None,
        }
    }
}
