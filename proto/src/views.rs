//! Readings of the messages that the command line and the dashboard must agree on.

use crate::v1;

/// An enum's value as people see it: `in-place` for `RESIZE_MODE_IN_PLACE`.
pub trait Word {
    fn word(self) -> String;
}

macro_rules! words {
    ($($kind:ident after $prefix:literal),*) => {$(
        impl Word for v1::$kind {
            fn word(self) -> String {
                self.as_str_name().trim_start_matches($prefix).to_lowercase().replace('_', "-")
            }
        }
    )*};
}

words!(
    DeviceKind after "DEVICE_KIND_",
    JobState after "JOB_STATE_",
    NodeState after "NODE_STATE_",
    Promise after "PROMISE_",
    ResizeMode after "RESIZE_MODE_",
    Role after "ROLE_"
);

impl v1::Node {
    pub fn has_simulated_devices(&self) -> bool {
        let mut devices = self.devices.iter().flat_map(|booked| &booked.device);
        devices.any(|device| device.kind() == v1::DeviceKind::Simulated)
    }
}

impl v1::Members {
    pub fn total(&self) -> u32 {
        self.counts().iter().map(|&(_, count)| count).sum()
    }

    pub fn counts(&self) -> [(v1::JobState, u32); 6] {
        use v1::JobState::*;
        let Self { queued, running, paused, succeeded, failed, cancelled } = *self;
        [
            (Running, running),
            (Paused, paused),
            (Queued, queued),
            (Succeeded, succeeded),
            (Failed, failed),
            (Cancelled, cancelled),
        ]
    }
}

impl v1::Job {
    /// With the index of an array's member: `sweep[3]`.
    pub fn full_name(&self) -> String {
        self.array_index
            .map_or_else(|| self.name.clone(), |index| format!("{}[{index}]", self.name))
    }
}

/// Users' text on one line, with everything spelled out that could steer a terminal.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}
