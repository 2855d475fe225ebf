//! Lowering a GPU's power limit, and making sure that it comes back.
//!
//! A limit outlasts the process that set it. So the original is written to the state folder before
//! the first change, and an agent that finds such a note undoes what a killed one left.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use ebbtide_proto::StateDir;
use nvml_wrapper::Nvml;
use tracing::{info, warn};

use super::discovery::Found;
use super::probe::from_milli;
use super::reason;

/// Restores the original limit when dropped. All figures are milliwatts.
pub struct PowerLimit<'a> {
    gpu: nvml_wrapper::Device<'a>,
    uuid: String,
    note: PathBuf,
    least: u32,
    original: u32,
    current: u32,
    /// The last limit that could not be set, so that retries are not logged.
    refused: Option<u32>,
}

impl<'a> PowerLimit<'a> {
    /// Undoes what an earlier agent left, even if not `allowed`. `None` means that limits cannot be set.
    pub fn take_over(nvml: &'a Nvml, found: &Found, allowed: bool, dir: &StateDir) -> Option<Self> {
        let uuid = found.device.id.clone();
        let note = dir.path().join("power-limits").join(&uuid);
        let noted = fs::read_to_string(&note).ok().and_then(|text| text.trim().parse().ok());
        if found.is_mig_instance() || !(allowed || noted.is_some()) {
            return None;
        }
        let taken = found.handle(nvml).and_then(|mut gpu| {
            let original = noted.map_or_else(|| gpu.power_management_limit(), Ok)?;
            let least = gpu.power_management_limit_constraints()?.min_limit.min(original);
            // This also shows whether the driver lets this user set limits.
            gpu.set_power_management_limit(original)?;
            Ok((gpu, least, original))
        });
        let (gpu, least, original) = taken
            .inspect_err(|error| warn!("cannot set the power limit of {uuid}: {}", reason(error)))
            .ok()?;
        if noted.is_some() {
            info!("restored the power limit of {uuid} to {} W", from_milli(original));
            fs::remove_file(&note).ok();
        }
        allowed.then(|| Self { gpu, uuid, note, least, original, current: original, refused: None })
    }

    pub fn least_watts(&self) -> f64 {
        from_milli(self.least)
    }

    /// `None` stands for the original limit, in the argument and in the limit that now holds.
    pub fn set(&mut self, watts: Option<f64>) -> Option<f64> {
        let wanted = watts.map_or(self.original, |watts| (watts * 1000.0) as u32);
        let wanted = wanted.clamp(self.least, self.original);
        if wanted != self.current
            && let Err(error) = self.change(wanted)
            && self.refused.replace(wanted) != Some(wanted)
        {
            warn!(
                "cannot set the power limit of {} to {} W: {error}",
                self.uuid,
                from_milli(wanted)
            );
        }
        (self.current != self.original).then(|| from_milli(self.current))
    }

    fn change(&mut self, limit: u32) -> io::Result<()> {
        if self.current == self.original {
            self.write_note()?;
        }
        self.gpu
            .set_power_management_limit(limit)
            .map_err(|error| io::Error::other(reason(&error)))?;
        self.current = limit;
        if limit == self.original {
            fs::remove_file(&self.note).ok();
        }
        Ok(())
    }

    fn write_note(&self) -> io::Result<()> {
        self.note.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create(&self.note)?;
        writeln!(file, "{}", self.original)?;
        file.sync_all()
    }
}

impl Drop for PowerLimit<'_> {
    fn drop(&mut self) {
        self.set(None);
    }
}
