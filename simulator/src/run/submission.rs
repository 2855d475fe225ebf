//! What the scheduler is told about a scenario's job.

use std::collections::BTreeMap;

use ebbtide_scheduler::cluster::JobSpec;
use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::profile::{Declared, Row, TablePhase};
use ebbtide_scheduler::{GpuType, Resize, Sizes};
use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::{Options, PolicyChoice};
use crate::scenario::{Job, JobPhase, Speed};

impl Job {
    /// The size for a scheduler that does not resize: the nearest to the one asked for at which
    /// the whole job can run.
    pub(super) fn fixed_size(&self, capacity: &BTreeMap<GpuType, u32>) -> Option<u32> {
        let fits = |on: &&Allotment| capacity.get(&on.gpu_type).is_some_and(|&n| n >= on.size);
        let allotments = self.phases.first()?.speeds.iter().map(|speed| &speed.allotment);
        let usable = allotments.filter(fits).filter(|on| self.duration_on(on).is_some());
        usable.map(|on| on.size).min_by_key(|&size| (size.abs_diff(self.gpus), size))
    }

    /// `None` if the policy has no size to run the job at.
    pub(super) fn spec(
        &self,
        capacity: &BTreeMap<GpuType, u32>,
        options: &Options,
        random: &mut ChaCha8Rng,
    ) -> Option<JobSpec> {
        let is_baseline = options.policy != PolicyChoice::Search;
        let sizes = if self.rigid || is_baseline {
            let size = self.fixed_size(capacity)?;
            Sizes::new(size, size)
        } else {
            let speeds = self.phases.iter().flat_map(|phase| phase.speeds.iter());
            let sizes = speeds.map(|speed| speed.allotment.size);
            Sizes::new(sizes.clone().min()?, sizes.max()?)
        };
        let resize = if self.rigid { Resize::Never } else { Resize::Restart };
        Some(JobSpec {
            declared: self.declared(options.estimate_error, random),
            deadline: self.deadline,
            run_if_late: is_baseline,
            per_node: true,
            ..JobSpec::new(sizes.ok()?, resize)
        })
    }

    /// Each row has an error of its own.
    fn declared(&self, speed_error: f64, random: &mut ChaCha8Rng) -> Declared {
        let mut row = |speed: &Speed| Row {
            allotment: speed.allotment.clone(),
            step_s: speed.step_s * (1.0 + speed_error * random.random_range(-1.0..=1.0)),
            watts: speed.watts,
            restart: Some(speed.restart),
        };
        let phase = |phase: &JobPhase| TablePhase {
            steps: phase.steps,
            rows: phase.speeds.iter().map(&mut row).collect(),
        };
        let phases = self.phases.iter().map(phase).collect();
        Declared::Table { phases, error: 1.0 / (1.0 - speed_error) - 1.0 }
    }
}
