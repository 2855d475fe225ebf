//! What is kept from one job for the next of the same name.

use super::power::Draws;
use super::speed::Speeds;
use crate::Span;

/// What running a job has shown about it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub speeds: Speeds,
    pub draws: Draws,
    pub restart: Option<Span>,
    pub length: Option<Length>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Steps(f64),
    /// For a script that does not count its steps.
    Time {
        length: Span,
        size: u32,
    },
}

impl Profile {
    /// A longer pause replaces the estimate, and a much shorter one moves it half way. Returns
    /// whether the estimate changed.
    pub(super) fn record_restart(&mut self, pause: Span) -> bool {
        let pause = pause.clamp(Span::ZERO, Span::from_hours(24));
        let Some(known) = self.restart.filter(|&known| pause <= known) else {
            self.restart = Some(pause * 1.1);
            return true;
        };
        let much_shorter = pause < known * 0.6;
        if much_shorter {
            self.restart = Some((known + pause) * 0.5);
        }
        much_shorter
    }
}
