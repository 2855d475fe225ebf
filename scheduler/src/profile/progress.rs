//! What a training script tells about itself.

use crate::Sizes;

/// One report. What it leaves out stays as it was.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// Steps completed since the very beginning. It goes back when a checkpoint is resumed.
    pub step: u64,
    pub total_steps: Option<u64>,
    /// What recent steps took.
    pub step_s: Option<f64>,
    /// The global batch size. Step times are learned for each batch size apart.
    pub batch: Option<u64>,
    /// Replaces what was announced before.
    pub announced: Option<Vec<AnnouncedPhase>>,
}

/// A change that an evolving job will make later. What it leaves out stays as it was.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AnnouncedPhase {
    pub from_step: u64,
    pub batch: Option<u64>,
    pub sizes: Option<Sizes>,
}
