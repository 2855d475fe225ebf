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
