//! Names that are cheap to clone and cannot be mistaken for each other.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(name: &str) -> Self {
                Self(name.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name! {
    /// A kind of device whose members are interchangeable, such as `a100`.
    GpuType
}

name! {
    /// Unique within the cluster.
    NodeName
}

name! {
    /// Unique on its node.
    DeviceId
}

impl GpuType {
    /// Whether this is what a node without GPUs offers in their place.
    pub fn is_cpu_slot(&self) -> bool {
        self.as_str() == "cpu"
    }
}
