//! Which of NVML's devices are ours.

use std::slice;

use ebbtide_proto::v1::{Device, DeviceKind};
use itertools::Itertools;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{Unlisted, gpu_type, reason};
use crate::devices::{GpuName, GrantedGpu, Hardware, Unread};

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
            Some(instance) => format!("nvml{index}.{instance}"),
            None => format!("nvml{index}"),
        };
        let (gpu_type, kind) = (gpu_type::of(""), DeviceKind::Gpu.into());
        Self { index, instance, device: Device { id, gpu_type, kind, ..Device::default() } }
    }
}

pub fn ours(nvml: &Nvml, hardware: &Hardware) -> Result<(Vec<Found>, Unlisted), NvmlError> {
    let gpus = accessible(nvml)?;
    let typed = |found: &Found, gpu_type: Option<&String>| {
        let mut found = found.clone();
        if let Some(gpu_type) = gpu_type.cloned().or_else(|| hardware.assumed_type()) {
            found.device.gpu_type = gpu_type;
        }
        found
    };
    let Some(grants) = &hardware.granted else {
        return Ok((gpus.iter().flatten().map(|found| typed(found, None)).collect(), Vec::new()));
    };
    let numbered = numbering(&gpus, grants);
    let (mut ours, mut unlisted) = (Vec::new(), Vec::new());
    for grant in grants {
        let name = cuda_name(grant);
        let named = name.map(|name| named(&gpus, &numbered, name)).unwrap_or_default();
        let names_slice = name.is_some_and(|name| name.starts_with("MIG-"));
        if named.is_empty() {
            unlisted.push((grant.clone(), why_unlisted(name.unwrap_or_default())));
        }
        ours.extend(named.iter().map(|found| match &grant.gpu_type {
            // A type that was given to a whole GPU does not describe its instances.
            Some(_) if found.is_mig_instance() && !names_slice => found.clone(),
            gpu_type => typed(found, gpu_type.as_ref()),
        }));
    }
    Ok((ours.into_iter().unique_by(|found| found.device.id.clone()).collect(), unlisted))
}

fn cuda_name(grant: &GrantedGpu) -> Option<&str> {
    match &grant.name {
        GpuName::Cuda(name) => Some(name),
        GpuName::Rocr(_) | GpuName::Missing(_) => None,
    }
}

fn why_unlisted(cuda_name: &str) -> Unread {
    // Before R470 a slice is named MIG-GPU/INSTANCE/INSTANCE, which NVML cannot be asked for.
    match cuda_name.contains('/') {
        true => Unread::Nvml("the driver is too old".into()),
        false => Unread::Fault("it was granted, but NVML does not show it; see nvidia-smi".into()),
    }
}

/// What each number stands for. Slurm numbers GPUs in NVML's order, and under a device cgroup
/// counts only the accessible ones.
///
/// It names MIG instances by UUID, but counts them too: in their GPU's place, or after all whole
/// GPUs, by its version and `gres.conf`. The order that holds gives each number a whole GPU. If
/// neither does, Slurm knows nothing of MIG, and a number stands for all of a GPU's instances.
fn numbering<'a>(gpus: &'a [Vec<Found>], grants: &[GrantedGpu]) -> Vec<&'a [Found]> {
    let is_whole = |gpu: &[Found]| gpu.iter().all(|found| !found.is_mig_instance());
    let in_place = gpus.iter().flatten().map(slice::from_ref).collect_vec();
    let whole_first = in_place.iter().copied().filter(|gpu| is_whole(gpu)).collect_vec();
    let holds = |order: &Vec<&[Found]>| {
        let mut numbers = grants.iter().filter_map(|gpu| cuda_name(gpu)?.parse::<usize>().ok());
        numbers.all(|number| order.get(number).is_some_and(|gpu| is_whole(gpu)))
    };
    let by_gpu = || gpus.iter().map(Vec::as_slice).collect();
    [in_place, whole_first].into_iter().find(holds).unwrap_or_else(by_gpu)
}

/// CUDA takes the start of a UUID for the whole.
fn named<'a>(gpus: &'a [Vec<Found>], numbered: &[&'a [Found]], name: &str) -> &'a [Found] {
    let by_uuid = |gpu: &'a Vec<Found>| {
        let itself = gpu.iter().find(|found| found.device.id.starts_with(name));
        let is_parent = gpu.iter().any(|found| found.device.parent.starts_with(name));
        itself.map(slice::from_ref).or(is_parent.then_some(gpu.as_slice()))
    };
    let found = match name.parse::<usize>() {
        Ok(number) => numbered.get(number).copied(),
        Err(_) => gpus.iter().find_map(by_uuid),
    };
    found.unwrap_or_default()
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
    let parent = Found::new(index, None, gpu).device.id;
    let instance = |slot| {
        let mut found = Found::new(index, Some(slot), &gpu.mig_device_by_index(slot).ok()?);
        found.device.parent.clone_from(&parent);
        Some(found)
    };
    (0..gpu.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
}
