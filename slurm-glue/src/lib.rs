//! All that Ebbtide knows about Slurm.

mod settings;

pub use settings::Settings;
