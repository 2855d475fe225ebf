//! Devices that can be used but not read.

use ebbtide_proto::v1::{Device, DeviceKind};

use super::{Devices, GrantedGpu, no_readings};

pub fn cpu_slots(count: u32) -> Devices {
    let slot = |index| Device {
        id: format!("cpu{index}"),
        gpu_type: "cpu".into(),
        model: "CPU slot".into(),
        kind: DeviceKind::CpuSlot.into(),
        readings: Some(no_readings("it is no GPU")),
        ..Device::default()
    };
    let slots: Vec<_> = (0..count).map(slot).collect();
    let names = slots.iter().map(|slot| (slot.id.clone(), None)).collect();
    Devices::Unmeasured(slots, names)
}

pub fn gpus(granted: &[GrantedGpu], reason: &str) -> Devices {
    let device = |gpu: &GrantedGpu| Device {
        id: id(gpu),
        gpu_type: gpu.gpu_type.clone().unwrap_or_else(|| "gpu".into()),
        kind: DeviceKind::Gpu.into(),
        readings: Some(no_readings(reason)),
        ..Device::default()
    };
    let names = granted.iter().map(|gpu| (id(gpu), Some(gpu.cuda_name.clone()))).collect();
    Devices::Unmeasured(granted.iter().map(device).collect(), names)
}

fn id(gpu: &GrantedGpu) -> String {
    match gpu.cuda_name.parse::<u32>() {
        Ok(index) => format!("gpu{index}"),
        Err(_) => gpu.cuda_name.clone(),
    }
}
