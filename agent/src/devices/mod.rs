//! What a node has to work on, and what it shows.

mod nvml;
mod simulated;
mod unmeasured;

use std::collections::BTreeMap;
use std::path::PathBuf;

use ebbtide_proto::v1::{Device, Readings};
use nix::unistd::Pid;
use tracing::{info, warn};

use self::nvml::Gpus;
pub use self::simulated::SimulatedGpus;
use self::simulated::Simulation;
use crate::Options;

#[derive(Clone, Debug)]
pub enum DeviceSource {
    /// The machine's GPUs, or CPU slots if it has none.
    Hardware(Hardware),
    Simulated(SimulatedGpus),
}

#[derive(Clone, Debug, Default)]
pub struct Hardware {
    /// The only GPUs that may be used. `None` allows all that NVML finds.
    pub granted: Option<Vec<GrantedGpu>>,
    /// How many slots a node without GPUs offers. `None` is one for each CPU.
    pub cpu_slots: Option<u32>,
    pub set_power_limits: bool,
    /// `None` leaves the search to the dynamic linker.
    pub nvml_library: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GrantedGpu {
    /// As in `CUDA_VISIBLE_DEVICES`: an index or a UUID.
    pub cuda_name: String,
    /// The batch system's name for its type.
    pub gpu_type: Option<String>,
}

/// What `CUDA_VISIBLE_DEVICES` calls each device, by id. `None` is for one that is no real GPU.
pub type CudaNames = BTreeMap<String, Option<String>>;

/// The part of each device, by id, that running workers have booked.
pub type Load = BTreeMap<String, f64>;

/// What the devices show at one moment.
#[derive(Default)]
pub struct Survey {
    pub devices: Vec<Device>,
    /// By device id, where NVML tells.
    tenants: BTreeMap<String, Vec<Tenant>>,
}

/// A process on a GPU.
#[derive(Clone)]
struct Tenant {
    ancestors: Vec<Pid>,
    memory_mib: u64,
}

impl Survey {
    pub fn memory_total_mib(&self, id: &str) -> Option<u64> {
        self.devices.iter().find(|device| device.id == id)?.memory_total_mib
    }

    /// What the descendants of `ancestor` hold on a device, in MiB.
    pub fn memory_held_under(&self, ancestor: Pid, id: &str) -> Option<u64> {
        let tenants = self.tenants.get(id)?.iter();
        let descendants = tenants.filter(|tenant| tenant.ancestors.contains(&ancestor));
        Some(descendants.map(|tenant| tenant.memory_mib).sum())
    }
}

pub enum Devices {
    Measured(Gpus),
    Unmeasured(Vec<Device>, CudaNames),
    Simulated(Simulation),
}

impl Devices {
    /// Never fails: without NVML there are fewer readings, and without GPUs there are CPU slots.
    pub async fn open(options: &Options) -> Self {
        let hardware = match &options.devices {
            DeviceSource::Hardware(hardware) => hardware,
            DeviceSource::Simulated(gpus) => {
                info!("offering {} simulated GPUs of type {}", gpus.count, gpus.gpu_type);
                return Self::Simulated(Simulation::new(gpus.clone()));
            }
        };
        let cpu_slots = |reason: &dyn std::fmt::Display| {
            let slots = hardware.cpu_slots.unwrap_or(options.cpus);
            info!("offering {slots} CPU slots: {reason}");
            unmeasured::cpu_slots(slots)
        };
        if hardware.granted.as_ref().is_some_and(Vec::is_empty) {
            return cpu_slots(&"no GPU was granted");
        }
        match (Gpus::open(hardware, &options.dir).await, &hardware.granted) {
            (Ok(gpus), _) => Self::Measured(gpus),
            (Err(reason), None) => cpu_slots(&reason),
            (Err(reason), Some(granted)) => {
                let count = granted.len();
                warn!("offering {count} GPUs with unknown readings and configured watts: {reason}");
                unmeasured::gpus(granted, &reason.to_string())
            }
        }
    }

    pub fn cuda_names(&self) -> CudaNames {
        match self {
            Self::Measured(gpus) => gpus.cuda_names(),
            Self::Unmeasured(_, names) => names.clone(),
            Self::Simulated(simulation) => simulation.ids().map(|id| (id, None)).collect(),
        }
    }

    /// Sets the power limits where that is allowed, then reads every device.
    pub async fn survey(&mut self, load: &Load, power_limits: &BTreeMap<String, f64>) -> Survey {
        let devices = match self {
            Self::Measured(gpus) => return gpus.survey(power_limits).await,
            Self::Unmeasured(devices, _) => devices.clone(),
            Self::Simulated(simulation) => simulation.read(load),
        };
        Survey { devices, ..Survey::default() }
    }

    /// Restores the power limits.
    pub async fn close(self) {
        if let Self::Measured(gpus) = self {
            gpus.close().await;
        }
    }
}

fn no_readings(reason: &str) -> Readings {
    let quantities = ["memory", "utilization", "power", "energy"];
    Readings {
        absent: quantities.map(|quantity| (quantity.into(), reason.into())).into(),
        ..Readings::default()
    }
}
