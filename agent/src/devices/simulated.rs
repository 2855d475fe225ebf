//! Made-up GPUs whose readings follow the running workers.

use std::str::FromStr;
use std::time::Instant;

use ebbtide_proto::v1::{Device, DeviceKind, Readings};

use super::Load;

const MAX_GPUS: u32 = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct SimulatedGpus {
    pub gpu_type: String,
    pub count: u32,
    pub memory_mib: u64,
    pub idle_watts: f64,
    pub busy_watts: f64,
    pub rated_watts: f64,
}

impl SimulatedGpus {
    /// With figures like those of an `a100` or an `h100`; any other type is like a V100.
    pub fn new(gpu_type: &str, count: u32) -> Self {
        let (memory_gib, idle_watts, busy_watts, rated_watts) = match gpu_type {
            "a100" => (40, 55.0, 280.0, 400.0),
            "h100" => (80, 75.0, 500.0, 700.0),
            _ => (32, 40.0, 177.0, 250.0),
        };
        let (gpu_type, memory_mib) = (gpu_type.into(), memory_gib * 1024);
        Self { gpu_type, count, memory_mib, idle_watts, busy_watts, rated_watts }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected a type and a count from 1 to {MAX_GPUS}, such as v100:4")]
pub struct MalformedSimulation;

impl FromStr for SimulatedGpus {
    type Err = MalformedSimulation;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (gpu_type, count) = text.split_once(':').ok_or(MalformedSimulation)?;
        match count.parse() {
            Ok(count @ 1..=MAX_GPUS) if !gpu_type.is_empty() => Ok(Self::new(gpu_type, count)),
            _ => Err(MalformedSimulation),
        }
    }
}

pub struct Simulation {
    gpus: SimulatedGpus,
    meters: Vec<Meter>,
    last_read: Instant,
}

struct Meter {
    id: String,
    watts: f64,
    joules: f64,
}

impl Simulation {
    pub fn new(gpus: SimulatedGpus) -> Self {
        let meter =
            |index| Meter { id: format!("sim{index}"), watts: gpus.idle_watts, joules: 0.0 };
        Self { meters: (0..gpus.count).map(meter).collect(), gpus, last_read: Instant::now() }
    }

    pub fn ids(&self) -> impl Iterator<Item = String> {
        self.meters.iter().map(|meter| meter.id.clone())
    }

    /// The agent reads whenever the load changes, so the power was constant since the last call.
    pub fn read(&mut self, load: &Load) -> Vec<Device> {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.last_read, now)).as_secs_f64();
        let gpus = &self.gpus;
        let read = |meter: &mut Meter| {
            let busy = load.get(&meter.id).map_or(0.0, |booked| booked.clamp(0.0, 1.0));
            meter.joules += meter.watts * seconds;
            meter.watts = gpus.idle_watts + busy * (gpus.busy_watts - gpus.idle_watts);
            Device {
                id: meter.id.clone(),
                gpu_type: gpus.gpu_type.clone(),
                model: format!("simulated {}", gpus.gpu_type),
                kind: DeviceKind::Simulated.into(),
                memory_total_mib: Some(gpus.memory_mib),
                rated_watts: Some(gpus.rated_watts),
                readings: Some(Readings {
                    memory_used_mib: Some((busy * gpus.memory_mib as f64 / 2.0) as u64),
                    utilization_percent: Some(100.0 * busy),
                    watts: Some(meter.watts),
                    energy_joules: Some(meter.joules),
                    ..Readings::default()
                }),
                ..Device::default()
            }
        };
        self.meters.iter_mut().map(read).collect()
    }
}
