//! From devices' readings to the ledger and to what each job is known to draw.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::replan::Staleness;
use super::{Cluster, Device, Job, Node, Reading};
use crate::energy::{Draw, Sample, UsageRow};
use crate::{GpuType, Gpus, Instant, JobId, NodeName, Span, Watts};

/// Two power readings further apart than this say little about the time between them.
const LONGEST_INTEGRATION: Span = Span::from_mins(1);
/// A reading may lag, and a device takes a moment to ramp up or down.
const SETTLING: Span = Span::from_secs(1);

impl Cluster {
    /// The usage since the last call. Store it together with [`Self::nodes`].
    pub fn take_usage(&mut self) -> Vec<UsageRow> {
        self.ledger.drain()
    }

    /// The GPU seconds of each allocation since the last call. Store them with the usage.
    pub fn take_metered(&mut self) -> BTreeMap<String, f64> {
        std::mem::take(&mut self.metered)
    }

    pub(super) fn book_unmetered(
        &mut self,
        gpu_type: GpuType,
        gpus: u32,
        from: Instant,
        until: Instant,
    ) {
        let each = self.settings.idle_watts(&Device::new("".into(), gpu_type));
        let draw = Draw::Estimated(each * f64::from(gpus));
        let sample = Sample { gpus: Gpus::whole(gpus), draw, jobs: &[] };
        self.ledger.record(from, until, [sample], &self.signals, &self.settings.budget);
    }

    /// Books the time since the node's last report, to the workers that ran at that report.
    pub(super) fn meter(&mut self, now: Instant, name: &NodeName, readings: &[Reading]) {
        let Some(node) = self.fleet.get(name).filter(|node| node.read_at < now) else { return };
        let devices = node.inventory.devices.iter().enumerate();
        let uses = devices
            .filter(|(_, device)| self.fleet.counts(device))
            .map(|(index, device)| {
                let jobs = node.occupants(device);
                let reading = readings.get(index).copied().unwrap_or_default();
                let draw = match mean_draw(node.reading(index), reading, now - node.read_at) {
                    Some(measured) => Draw::Measured(measured),
                    None => Draw::Estimated(self.assumed_draw(device, &jobs)),
                };
                (draw, jobs)
            })
            .collect_vec();
        if let Some(allocation) = &node.inventory.allocation {
            let gpu_seconds = (now - node.read_at).secs() * uses.len() as f64;
            *self.metered.entry(allocation.clone()).or_default() += gpu_seconds;
        }
        let samples = uses.iter().map(|(draw, jobs)| Sample { gpus: Gpus::ONE, draw: *draw, jobs });
        self.ledger.record(node.read_at, now, samples, &self.signals, &self.settings.budget);
    }

    pub(super) fn assumed_draw(&self, device: &Device, jobs: &[(JobId, Gpus)]) -> Watts {
        let booked: Gpus = jobs.iter().map(|&(_, share)| share).sum();
        let working = jobs.iter().map(|(id, share)| {
            let declared = self.jobs.get(id).and_then(|job| job.spec.watts_per_gpu);
            declared.unwrap_or_else(|| self.settings.busy_watts(device)) * share.as_f64()
        });
        let vacant = (Gpus::ONE - booked).max(Gpus::ZERO).as_f64();
        working.sum::<Watts>() + self.settings.idle_watts(device) * vacant
    }

    /// Corrects the forecasts of the node's jobs from what their devices draw.
    pub(super) fn learn_draws(&mut self, now: Instant, name: &NodeName) {
        let Some(node) = self.fleet.get(name).filter(|node| !node.readings.is_empty()) else {
            return;
        };
        let ids = node.bindings.keys().map(|worker| worker.job).dedup().collect_vec();
        // Idle devices may draw more than was assumed, too.
        let has_idle_excess = node.inventory.devices.iter().enumerate().any(|(index, device)| {
            node.idle_draw(index).is_some_and(|draw| draw > self.settings.idle_watts(device))
        });
        let limit = self.limits.power.at(now);
        if has_idle_excess && limit.is_some_and(|limit| self.measured_watts() > limit) {
            self.unsettle(now, Staleness::Slipped);
        }
        for id in ids {
            let draw = self.jobs.get(&id).and_then(|job| self.measured_draw(job));
            if let Some((job, draw)) = self.jobs.get_mut(&id).zip(draw)
                && job.workload.record_draw(draw)
            {
                job.transient.forecast = None;
                self.unsettle(now, Staleness::Disturbed);
            }
        }
    }

    /// `None` unless all of the job's devices have been read while it worked, unthrottled.
    fn measured_draw(&self, job: &Job) -> Option<Watts> {
        let is_loading = job.group.has_joined && !job.group.formed || job.join_deadline().is_some();
        let run = job.steady_run().filter(|_| !is_loading && !self.caps.contains_key(&job.id))?;
        let since = job.workload.working_from()?.max(run.since + SETTLING);
        let seats = job.group.wanted().flat_map(|worker| self.fleet.seats(worker));
        let draws = seats.map(|seat| {
            let node = Some(&self.fleet.nodes()[seat.host]).filter(|node| node.read_at >= since)?;
            let device = &node.inventory.devices[seat.device?];
            let share = job.spec.demand.gpu.share_of(device.memory)?.as_f64();
            let booked = self.fleet.hosts()[seat.host].devices[seat.device?].booked().as_f64();
            let vacant_draw = self.settings.idle_watts(device) * (1.0 - booked).max(0.0);
            Some((node.reading(seat.device?).watts? - vacant_draw) * (share / booked))
        });
        draws.sum()
    }

    fn measured_watts(&self) -> Watts {
        self.fleet.nodes().iter().flat_map(|node| &node.readings).filter_map(|r| r.watts).sum()
    }

    /// What the cluster is taken to draw without any work.
    pub fn idle_watts(&self) -> Watts {
        let devices = self.fleet.nodes().iter().flat_map(|node| &node.inventory.devices);
        let gpus = devices.filter(|device| self.fleet.counts(device));
        gpus.map(|device| self.settings.idle_watts(device)).sum()
    }
}

impl Node {
    pub(super) fn take_readings(&mut self, now: Instant, mut readings: Vec<Reading>) {
        readings.truncate(self.inventory.devices.len());
        for device in &self.inventory.devices[..readings.len()] {
            let mut taken =
                self.bindings.values().flat_map(|binding| binding.slots.iter().flatten());
            if taken.any(|id| *id == device.id) {
                self.vacant_since.remove(&device.id);
            } else {
                self.vacant_since.entry(device.id.clone()).or_insert(now);
            }
        }
        (self.readings, self.read_at) = (readings, now);
    }

    /// What a device draws, if it has had no worker for a while.
    pub(super) fn idle_draw(&self, device: usize) -> Option<Watts> {
        let watts = self.reading(device).watts?;
        let since = *self.vacant_since.get(&self.inventory.devices[device].id)?;
        (since + SETTLING <= self.read_at).then_some(watts)
    }
}

fn mean_draw(before: Reading, after: Reading, between: Span) -> Option<Watts> {
    let counted = after.joules.zip(before.joules).map(|(after, before)| after - before);
    let counted =
        counted.filter(|&joules| joules >= 0.0).map(|joules| Watts(joules / between.secs()));
    counted.or_else(|| {
        Some((before.watts? + after.watts?) * 0.5).filter(|_| between <= LONGEST_INTEGRATION)
    })
}
