//! Which of NVML's devices are ours.

use ebbtide_proto::v1::{Device, DeviceKind};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{Unavailable, gpu_type, reason};
use crate::GrantedGpu;

/// A whole GPU or a MIG instance.
#[derive(Clone)]
pub struct Found {
    index: u32,
    instance: Option<u32>,
    /// What does not change.
    pub device: Device,
}

impl Found {
    pub fn handle<'a>(&self, nvml: &'a Nvml) -> Result<nvml_wrapper::Device<'a>, NvmlError> {
        let gpu = nvml.device_by_index(self.index)?;
        match self.instance {
            Some(instance) => gpu.mig_device_by_index(instance),
            None => Ok(gpu),
        }
    }

    pub fn is_mig_instance(&self) -> bool {
        self.instance.is_some()
    }

    fn new(index: u32, instance: Option<u32>, handle: &nvml_wrapper::Device) -> Self {
        let model = handle.name().unwrap_or_default();
        let mut found = Self::unidentified(index, instance);
        match handle.uuid() {
            Ok(uuid) => found.device.id = uuid,
            Err(error) => found.device.fault = reason(&error),
        }
        found.device.gpu_type = gpu_type::of(&model);
        found.device.model = model;
        found
    }

    fn unidentified(index: u32, instance: Option<u32>) -> Self {
        let id = match instance {
            Some(instance) => format!("gpu{index}.{instance}"),
            None => format!("gpu{index}"),
        };
        let (gpu_type, kind) = (gpu_type::of(""), DeviceKind::Gpu.into());
        Self { index, instance, device: Device { id, gpu_type, kind, ..Device::default() } }
    }
}

pub fn granted(nvml: &Nvml, grants: Option<&[GrantedGpu]>) -> Result<Vec<Found>, Unavailable> {
    let gpus = accessible(nvml)?;
    let ours = match grants {
        None => gpus.concat(),
        Some(grants) => {
            let mut ours = Vec::<Found>::new();
            for grant in grants {
                for mut found in named(&gpus, &grant.cuda_name)? {
                    // A type that was given to a whole GPU does not describe its instances.
                    let exact = !found.is_mig_instance() || grant.cuda_name.starts_with("MIG-");
                    if let Some(gpu_type) = grant.gpu_type.as_ref().filter(|_| exact) {
                        found.device.gpu_type.clone_from(gpu_type);
                    }
                    if ours.iter().all(|other| other.device.id != found.device.id) {
                        ours.push(found);
                    }
                }
            }
            ours
        }
    };
    if ours.is_empty() { Err(Unavailable::NoGpu) } else { Ok(ours) }
}

/// Slurm numbers GPUs in NVML's order, and under a device cgroup counts only the accessible ones.
/// CUDA takes the start of a UUID for the whole.
fn named(gpus: &[Vec<Found>], cuda_name: &str) -> Result<Vec<Found>, Unavailable> {
    let found = match cuda_name.parse::<usize>() {
        Ok(position) => gpus.get(position).cloned(),
        Err(_) => {
            let found = gpus.iter().flatten().find(|found| found.device.id.starts_with(cuda_name));
            found.map(|found| vec![found.clone()])
        }
    };
    found.ok_or_else(|| Unavailable::NotShown(cuda_name.into()))
}

/// For each GPU that this process may open: itself, or its MIG instances.
fn accessible(nvml: &Nvml) -> Result<Vec<Vec<Found>>, NvmlError> {
    let devices = |index| match nvml.device_by_index(index) {
        Ok(gpu) if gpu.mig_mode().is_ok_and(|mode| mode.current == 1) => {
            Some(instances(index, &gpu))
        }
        Ok(gpu) => Some(vec![Found::new(index, None, &gpu)]),
        Err(NvmlError::NoPermission | NvmlError::OperatingSystem) => None,
        // A broken GPU keeps its place in the numbering.
        Err(error) => {
            let mut broken = Found::unidentified(index, None);
            broken.device.fault = reason(&error);
            Some(vec![broken])
        }
    };
    Ok((0..nvml.device_count()?).filter_map(devices).collect())
}

fn instances(index: u32, gpu: &nvml_wrapper::Device) -> Vec<Found> {
    let instance = |slot| Some(Found::new(index, Some(slot), &gpu.mig_device_by_index(slot).ok()?));
    (0..gpu.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
}
