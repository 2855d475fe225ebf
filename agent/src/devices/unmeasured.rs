//! Devices that cannot be read.

use ebbtide_proto::v1::{Device, DeviceKind};
use tracing::warn;

use super::{GpuName, GrantedGpu, no_readings};

const MISSING: &str = "Slurm granted it to the job, but the agent's step does not see it; give \
    the job cores on each socket that has one of its GPUs, as --exclusive does";

/// Why a GPU has no readings.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unread {
    #[error("only NVIDIA's GPUs are measured")]
    NotNvidia,
    /// The trouble is NVML's, and the GPU may well work.
    #[error("{0}")]
    Nvml(String),
    #[error("{0}")]
    Fault(String),
}

pub struct Unmeasured {
    pub device: Device,
    pub name: Option<GpuName>,
}

impl Unmeasured {
    pub fn cpu_slot(index: u32) -> Self {
        let device = Device {
            id: format!("cpu{index}"),
            gpu_type: "cpu".into(),
            model: "CPU slot".into(),
            kind: DeviceKind::CpuSlot.into(),
            readings: Some(no_readings("it is no GPU")),
            ..Device::default()
        };
        Self { device, name: None }
    }

    pub fn gpu(GrantedGpu { name, gpu_type }: GrantedGpu, why: &Unread) -> Self {
        let (id, why) = match &name {
            GpuName::Missing(index) => (format!("missing{index}"), &Unread::Fault(MISSING.into())),
            GpuName::Cuda(name) | GpuName::Rocr(name) => match name.parse::<u32>() {
                Ok(_) => (format!("gpu{name}"), why),
                Err(_) => (name.clone(), why),
            },
        };
        let mut device = Device {
            gpu_type: gpu_type.unwrap_or_else(|| "gpu".into()),
            kind: DeviceKind::Gpu.into(),
            readings: Some(no_readings(&why.to_string())),
            // Only NVML could tell that two slices are of different GPUs.
            parent: if id.starts_with("MIG-") { "unknown".into() } else { String::new() },
            id,
            ..Device::default()
        };
        if let Unread::Fault(fault) = why {
            warn!("{} is out of use: {fault}", device.id);
            device.fault.clone_from(fault);
        } else {
            warn!("offering {} with unknown readings and configured watts: {why}", device.id);
        }
        Self { device, name: Some(name) }
    }
}
