//! A restriction on whole nodes' watts, as a number of nodes for each pool and watts for their GPUs.
//!
//! A node draws from when it is asked for until it has fallen asleep. So the number holds for that
//! much longer than the restriction does, and the GPUs get what the nodes that may be awake leave.

use std::cmp::Reverse;
use std::sync::Arc;

use itertools::Itertools;

use super::Provisioner;
use super::moves::jobs_on;
use crate::cluster::{Device, Job, Lease, LeasePool, LeaseStage, Promise, Settings, View, Worker};
use crate::planning::{Configuration, Forecast, Snapshot};
use crate::{GpuType, Gpus, Instant, Span, Steps, Watts};

/// A node that ought to go is counted for at least this long, which bounds how often plans are made.
const MIN_STAY: Span = Span::from_mins(1);

/// The most nodes that a pool may have while a restriction holds.
pub(super) struct NodeCap<'a> {
    pub pool: &'a LeasePool,
    pub nodes: u32,
    /// By when the others must have been given back.
    pub from: Instant,
    pub until: Instant,
    /// The leases that stay for their rigid jobs, and those that go in spite of them.
    pub kept: Vec<&'a Lease>,
    pub evicted: Vec<&'a Lease>,
}

impl NodeCap<'_> {
    /// Whether it holds by the time that a node of `pool` could start.
    pub fn bounds(&self, pool: &str, now: Instant) -> bool {
        self.pool.name == pool && self.from <= self.pool.start_if_asked_at(now)
    }
}

/// What whole nodes draw without any work.
#[derive(Clone, Debug, Default)]
pub struct NodeDraws {
    /// Whatever is leased.
    pub fixed: Watts,
    /// The nodes that wake for a lease, or have been given back and do not sleep yet.
    pub unheld: Watts,
    pub pools: Vec<PoolDraw>,
}

#[derive(Clone, Debug)]
pub struct PoolDraw {
    pub gpu_type: GpuType,
    /// Those of its type that need no lease.
    pub own_gpus: u32,
    /// For each node.
    pub gpus: u32,
    pub awake: Watts,
}

impl Provisioner {
    pub fn node_draws(&self, view: View) -> NodeDraws {
        let mut draws = NodeDraws { fixed: self.fixed_draw(view), ..NodeDraws::default() };
        for pool in self.pools() {
            let (gpu_type, awake) = (pool.gpu_type.clone(), view.settings.awake_watts(pool));
            let soon = view.now + view.settings.host(&gpu_type, pool.gpus).wake;
            let waking = pool.leases.iter().map(|lease| match lease.stage {
                LeaseStage::Awaited { due, .. } if due <= soon => lease.nodes,
                _ => 0,
            });
            let lingering = self.lingering.get(&pool.name).into_iter().flatten();
            let lingering = lingering.map(|&asleep_at| u32::from(asleep_at > view.now));
            draws.unheld += awake * f64::from(waking.chain(lingering).sum::<u32>());
            let own_gpus = own_devices(view).filter(|it| it.gpu_type == gpu_type).count() as u32;
            draws.pools.push(PoolDraw { gpu_type, own_gpus, gpus: pool.gpus, awake });
        }
        draws
    }

    /// Cuts the snapshot's capacity and its limit on the GPUs' watts, and evicts rigid jobs.
    pub fn keep_site_limit(&self, view: View, snapshot: &mut Snapshot) {
        let (now, site) = (view.now, snapshot.restrictions.site_power.clone());
        if site == Steps::default() {
            return;
        }
        let caps = self.node_caps(view, &site, snapshot.tasks.iter().map(|it| it.forecast.clone()));
        for (cap, lease) in caps.iter().flat_map(|cap| cap.evicted.iter().map(move |it| (cap, it)))
        {
            let jobs =
                pinned_on(view, lease, cap.from).filter_map(|job| snapshot.indices([&job.id]));
            for index in jobs.flatten().collect_vec() {
                let task = &mut snapshot.tasks[index];
                let Some(running) = task.running.as_mut().filter(|it| cap.from < it.evicted_at)
                else {
                    continue;
                };
                // Without a break, a new start of the same size would pass for carrying on.
                (running.evicted_at, task.not_before) =
                    (cap.from, cap.from.max(now) + Span::from_secs(1));
            }
        }
        for group in &mut snapshot.gpu_groups {
            let caps = caps.iter().filter(|cap| cap.pool.gpu_type == group.gpu_type);
            let own = own_devices(view).filter(|it| it.gpu_type == group.gpu_type).count() as u32;
            for (_, caps) in &caps.chunk_by(|cap| cap.until) {
                let (mut from, mut until, mut gpus) = (Instant::NEVER, Instant::DAWN, own);
                for cap in caps {
                    (from, until) =
                        (from.min(cap.from), until.max(cap.until + cap.pool.parameters.wait));
                    gpus += cap.nodes * cap.pool.gpus;
                }
                group.capacity.update(from, until, |all| all.min(Gpus::whole(gpus)));
            }
        }

        // All that is drawn beside the GPUs, for which the planner counts the idle draw itself.
        let mut beside = Steps::constant(self.fixed_draw(view));
        for pool in self.pools() {
            let mut awake = Steps::constant(0);
            let stays_until = now + sleep_after(pool, view.settings).max(MIN_STAY);
            let leases = pool.wanted_leases().filter(|it| is_awake(now, pool, it, view.settings));
            let nodes: u32 = leases.map(|lease| lease.nodes).sum();
            awake.update(now, stays_until, |_| nodes);
            for &asleep_at in self.lingering.get(&pool.name).into_iter().flatten() {
                awake.update(now, asleep_at, |nodes| nodes + 1);
            }
            for cap in caps.iter().filter(|cap| cap.pool.name == pool.name) {
                awake.update(cap.from, cap.until, |nodes| nodes.max(cap.nodes));
            }
            for (start, end, nodes) in awake.pieces(now, Instant::NEVER) {
                beside.update(start, end, |it| {
                    it + view.settings.awake_watts(pool) * f64::from(nodes)
                });
            }
        }
        for group in &snapshot.gpu_groups {
            for (start, end, gpus) in group.capacity.pieces(now, Instant::NEVER) {
                beside.update(start, end, |it| it - group.idle * gpus.as_f64());
            }
        }
        for (start, end, limit) in windows(&site, now) {
            for (start, end, beside) in beside.pieces(start.max(now), end) {
                let left = Watts((limit - beside).0.max(0.0));
                let start = if start == now { Instant::DAWN } else { start };
                snapshot
                    .restrictions
                    .power
                    .update(start, end, |old| old.filter(|&it| it < left).or(Some(left)));
            }
        }
    }

    /// As of the last plan.
    pub(super) fn current_caps(&self, view: View) -> Vec<NodeCap<'_>> {
        let planned = view.jobs.iter().filter(|job| job.transient.precedence.is_planned(job));
        self.node_caps(
            view,
            &view.energy.limits().site_power,
            planned.map(|job| view.forecast(job)),
        )
    }

    /// In the order of time. Running rigid jobs keep their nodes as far as they fit, under their
    /// lowest power limits. Then each pool that has work gets the same share of its nodes: as many as
    /// could all work.
    fn node_caps(
        &self,
        view: View,
        site: &Steps<Option<Watts>>,
        work: impl Iterator<Item = Arc<Forecast>>,
    ) -> Vec<NodeCap<'_>> {
        let (settings, mut all) = (view.settings, Vec::new());
        if windows(site, view.now).next().is_none() {
            return all;
        }
        let work = work.collect_vec();
        let each = self.pools().iter().map(|pool| frugal_draw(pool, &work, settings)).collect_vec();
        let own = own_devices(view).map(|it| settings.busy_watts(it) - settings.idle_watts(it));
        let own: Watts = own.sum();
        for (start, until, limit) in windows(site, view.now) {
            let (whole, first) = (limit - self.fixed_draw(view), all.len());
            let mut room = whole;
            for pool in self.pools() {
                let (from, (nodes, kept, evicted)) =
                    (start - sleep_after(pool, settings), <_>::default());
                let mut cap = NodeCap { pool, nodes, from, until, kept, evicted };
                room -= cap.keep_rigid_jobs(view, room);
                all.push(cap);
            }
            let busy = |pool: &LeasePool, each: Watts| {
                settings.awake_watts(pool) + each * f64::from(pool.gpus)
            };
            let pools = self.pools().iter().zip(&each);
            let leased = pools
                .filter_map(|(pool, &each)| Some(busy(pool, each?) * f64::from(pool.most_nodes)));
            let share = whole.0 / (own + leased.sum()).0;
            for (cap, each) in
                all[first..].iter_mut().zip(&each).filter_map(|(cap, &each)| Some((cap, each?)))
            {
                let (pool, most) = (cap.pool, cap.pool.most_nodes);
                let wanted = ((share * f64::from(most)) as u32).saturating_sub(cap.nodes);
                let mut more = wanted.min((room.0 / busy(pool, each).0) as u32);
                // Part of a node is better than none.
                if whole == room && more == 0 && room >= settings.awake_watts(pool) + each {
                    more = 1;
                }
                cap.nodes = (cap.nodes + more).min(most);
                room -= busy(pool, each) * f64::from(more);
            }
        }
        all
    }

    /// What no lease changes: the idle nodes that are not leased, and the pools asleep.
    fn fixed_draw(&self, view: View) -> Watts {
        let settings = view.settings;
        let hosts = view.nodes.iter().filter(|node| !node.is_leased).filter_map(|node| {
            let devices = || node.inventory.devices.iter().filter(|it| view.nodes.counts(it));
            Some(settings.host(&devices().next()?.gpu_type, devices().count() as u32).watts)
        });
        let asleep = self
            .pools()
            .iter()
            .map(|pool| settings.asleep_watts(pool) * f64::from(pool.most_nodes));
        hosts.chain(asleep).chain(own_devices(view).map(|it| settings.idle_watts(it))).sum()
    }

    /// Compares the pool with how it was.
    pub(super) fn note_lingering(&mut self, now: Instant, pool: &LeasePool, settings: &Settings) {
        let Some(before) = self.supply.pools.iter().find(|it| it.name == pool.name) else { return };
        let lingering = self.lingering.entry(pool.name.clone()).or_default();
        lingering.retain(|&asleep_at| asleep_at >= now);
        let has =
            |pool: &LeasePool, name: &str| pool.wanted_leases().any(|it| it.allocation == name);
        // Slurm gives out the nodes that are awake before it wakes others.
        let asked = pool.wanted_leases().filter(|it| !has(before, &it.allocation));
        let asked: u32 = asked.map(|it| it.nodes).sum();
        lingering.drain(..lingering.len().min(asked as usize));
        let ended = before.wanted_leases().filter(|it| !has(pool, &it.allocation));
        for lease in ended.filter(|it| is_awake(now, pool, it, settings)) {
            let host = settings.host(&pool.gpu_type, pool.gpus);
            let waking = if lease.stage == LeaseStage::Held { Span::ZERO } else { host.wake };
            let asleep_at = host.sleep_after.map(|after| now + waking + after);
            lingering.extend(
                asleep_at.iter().flat_map(|&at| std::iter::repeat_n(at, lease.nodes as usize)),
            );
        }
        lingering.sort_unstable();
    }
}

/// A node of a site that never powers them off stops being ours when it is given back.
fn sleep_after(pool: &LeasePool, settings: &Settings) -> Span {
    settings.host(&pool.gpu_type, pool.gpus).sleep_after.unwrap_or_default()
}

fn windows(
    site: &Steps<Option<Watts>>,
    now: Instant,
) -> impl Iterator<Item = (Instant, Instant, Watts)> {
    site.pieces(now, Instant::NEVER).filter_map(|(start, end, limit)| Some((start, end, limit?)))
}

pub(super) fn own_devices(view: View<'_>) -> impl Iterator<Item = &Device> {
    let own = view.nodes.iter().filter(|node| !node.is_leased);
    own.flat_map(|node| &node.inventory.devices).filter(move |device| view.nodes.counts(device))
}

impl NodeCap<'_> {
    /// Returns what they take of `room`. Promised jobs come first, and then the fullest nodes.
    fn keep_rigid_jobs(&mut self, view: View, room: Watts) -> Watts {
        let (pool, mut taken) = (self.pool, Watts(0.0));
        let idle = view.settings.idle_watts(&Device::new("".into(), pool.gpu_type.clone()));
        let leases = pool.wanted_leases().filter_map(|lease| {
            let (mut is_promised, mut gpus) = (false, Gpus::ZERO);
            let mut draw = view.settings.awake_watts(pool) * f64::from(lease.nodes);
            for job in pinned_on(view, lease, self.from) {
                let (held, forecast) = (job.allotment()?, view.forecast(job));
                let configs = forecast.phases.iter().flat_map(|phase| &phase.configurations);
                let alike = configs.filter(|it| it.allotment.has_devices_of(held));
                let Some(least) = alike.min_by(|a, b| a.watts.0.total_cmp(&b.watts.0)) else {
                    continue;
                };
                let is_here = |it: &&Worker| {
                    view.nodes.get(&it.node).is_some_and(|it| it.belongs_to(&lease.allocation))
                };
                let ranks: u32 = job.group.wanted().filter(is_here).map(Worker::ranks).sum();
                draw += (least.watts - idle * least.gpus.as_f64())
                    * (f64::from(ranks) / f64::from(held.size));
                gpus += Gpus::whole(ranks);
                is_promised |= job.promise == Some(Promise::Made);
            }
            (gpus > Gpus::ZERO).then_some((lease, draw, (is_promised, gpus)))
        });
        for (lease, draw, _) in leases.sorted_by_key(|it| Reverse(it.2)) {
            if taken + draw <= room {
                (taken, self.nodes) = (taken + draw, self.nodes + lease.nodes);
                self.kept.push(lease);
            } else {
                self.evicted.push(lease);
            }
        }
        taken
    }
}

/// What a GPU of the pool draws above idle, in the mean of the jobs that could use it, each in its
/// configuration with the least energy. `None` if no job could.
fn frugal_draw(pool: &LeasePool, work: &[Arc<Forecast>], settings: &Settings) -> Option<Watts> {
    let idle = settings.idle_watts(&Device::new("".into(), pool.gpu_type.clone()));
    let beside = settings.awake_watts(pool) * f64::from(pool.gpus.max(1)).recip() - idle;
    let draws = work.iter().filter_map(|forecast| {
        let configs = forecast.phases.iter().flat_map(|phase| &phase.configurations);
        let joules = |it: &&Configuration| (it.watts + beside * it.gpus.as_f64()).0 * it.step_s;
        let usable =
            configs.filter(|it| it.allotment.gpu_type == pool.gpu_type && it.gpus > Gpus::ZERO);
        let frugal = usable.min_by(|a, b| joules(a).total_cmp(&joules(b)))?;
        Some(frugal.watts * frugal.gpus.as_f64().recip() - idle)
    });
    let draws = draws.collect_vec();
    (!draws.is_empty()).then(|| draws.iter().copied().sum::<Watts>() * (draws.len() as f64).recip())
}

/// One that waits in Slurm's queue has no node yet.
fn is_awake(now: Instant, pool: &LeasePool, lease: &Lease, settings: &Settings) -> bool {
    let wake = settings.host(&pool.gpu_type, pool.gpus).wake;
    !matches!(lease.stage, LeaseStage::Awaited { due, .. } if due > now + wake)
}

/// The lease's rigid jobs that will still run then.
fn pinned_on<'a>(view: View<'a>, lease: &'a Lease, when: Instant) -> impl Iterator<Item = &'a Job> {
    let lasts = move |job: &Job| {
        job.is_open_ended() || job.workload.overruns_at().is_none_or(|end| end > when)
    };
    jobs_on(view, lease).filter(move |job| job.is_pinned() && lasts(job))
}
