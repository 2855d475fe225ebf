//! Lays the plan's next hours onto nodes, first fit in order of time: on those that are held, then
//! on those that are queued, then on new ones. The plan itself only counts GPUs.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::LeaseNeed;
use crate::cluster::{Cluster, Job, LeasePool, LeaseStage, Node, ON_TIME, Resources};
use crate::placement::Host;
use crate::planning::Segment;
use crate::{Cpus, Demand, GpuNeed, GpuType, Gpus, Instant, JobId, Mib, Resize, Span};

/// A pool whose nodes come within this of a job's planned start is as good as any other.
const TOLERATED_DELAY: Span = Span::from_mins(1);
/// What a job that can pause needs of a lease to make progress.
const LEAST_SLICE: Span = Span::from_mins(10);
/// A lease is asked for twice as long as its work is planned, and for at least this.
const LEAST_AMPLE_TIME: Span = Span::from_mins(30);

pub struct Packing<'a> {
    cluster: &'a Cluster,
    now: Instant,
    interval: Span,
    slots: Vec<LeaseSlot<'a>>,
    /// New leases, and whether it is time to ask for each.
    needs: Vec<(LeaseNeed, bool)>,
    /// By start.
    queue: BTreeMap<(Instant, JobId), Piece<'a>>,
    /// Pools that would have been asked for more, but for `most_nodes`.
    full_pools: BTreeSet<&'a str>,
    /// Nothing that happens later is a reason to ask for a node now, or to keep one.
    horizon: Instant,
}

/// One node.
struct LeaseSlot<'a> {
    source: Source<'a>,
    node: Option<&'a Node>,
    host: Host,
    from: Instant,
    until: Instant,
    /// Work that starts later than this is no reason to keep it.
    kept_for: Instant,
    /// The start and the end of each booking, also of those that have been released.
    uses: Vec<(Instant, Instant)>,
    bookings: Vec<Booking<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source<'a> {
    /// Not leased, so it is there whether or not it is used.
    Own,
    Lease {
        pool: &'a str,
        allocation: &'a str,
    },
    New {
        pool: &'a str,
        need: usize,
    },
}

struct Booking<'a> {
    job: &'a Job,
    device: Option<usize>,
    end: Instant,
}

/// A stretch of the plan, or what is left of one when a node's time is up.
#[derive(Clone, Copy)]
struct Piece<'a> {
    job: &'a Job,
    gpu_type: &'a GpuType,
    size: u32,
    start: Instant,
    end: Instant,
}

impl<'a> Packing<'a> {
    /// Does without the lease `left_out`.
    pub fn of_plan(
        cluster: &'a Cluster,
        now: Instant,
        interval: Span,
        left_out: Option<&str>,
    ) -> Self {
        let (slots, needs, queue, full_pools) = Default::default();
        let mut packing =
            Self { cluster, now, interval, slots, needs, queue, full_pools, horizon: now };
        packing.add_slots(left_out);
        let asks = cluster.supply.pools.iter().map(|pool| packing.asked_for_until(pool));
        let horizon = asks.chain(packing.slots.iter().map(|slot| slot.kept_for));
        packing.horizon = horizon.filter(|&until| until < Instant::NEVER).max().unwrap_or(now);
        for (job, stretches) in cluster.planned_jobs().filter(|(job, _)| job.is_live()) {
            packing.add_job(job, stretches);
        }
        while let Some((_, piece)) = packing.queue.pop_first()
            && piece.start <= packing.horizon
        {
            packing.lay(piece);
        }
        packing
    }

    pub fn needs(&self) -> impl Iterator<Item = LeaseNeed> {
        self.needs.iter().filter(|(_, is_due)| *is_due).map(|(need, _)| need.clone())
    }

    pub fn needed_leases(&self) -> BTreeSet<&'a str> {
        let needed = self.slots.iter().filter(|slot| slot.is_needed());
        let leases = needed.filter_map(|slot| match slot.source {
            Source::Lease { allocation, .. } => Some(allocation),
            _ => None,
        });
        leases.collect()
    }

    pub fn lacks_room_in(&self, pool: &LeasePool) -> bool {
        self.full_pools.contains(pool.name.as_str())
    }

    /// The time that ranks get on held nodes, up to the horizon.
    pub fn time_on_held_nodes(&self) -> Span {
        let held = self.slots.iter().filter(|slot| slot.is_held());
        let times = held.flat_map(|slot| {
            slot.uses.iter().map(|&(start, end)| end.min(slot.until).min(self.horizon) - start)
        });
        times.fold(Span::ZERO, |sum, time| sum + time.max(Span::ZERO))
    }

    fn asked_for_until(&self, pool: &LeasePool) -> Instant {
        pool.start_if_asked_at(self.now) + self.interval
    }

    fn add_slots(&mut self, left_out: Option<&str>) {
        let (cluster, now) = (self.cluster, self.now);
        let held = |node: &'a Node, source, kept_for| {
            let mut host = node.empty_host();
            for (device, known) in host.devices.iter_mut().zip(&node.inventory.devices) {
                device.usable = !known.faulty;
            }
            // A closed node still carries the jobs that cannot move off it.
            host.open = node.takes_work();
            let until = cluster.usable_until(node);
            LeaseSlot { node: Some(node), kept_for, ..LeaseSlot::new(source, host, now, until) }
        };
        let own = cluster.fleet.nodes().iter().filter(|node| !node.is_leased);
        self.slots.extend(own.map(|node| held(node, Source::Own, now)));
        for pool in &cluster.supply.pools {
            let soonest = now + pool.parameters.wait + self.interval;
            let leases = pool.leases.iter().filter(|it| Some(it.allocation.as_str()) != left_out);
            // Several nodes go back only together, so small jobs should not settle on them.
            for lease in leases.sorted_by_key(|lease| lease.nodes) {
                let source = Source::Lease { pool: &pool.name, allocation: &lease.allocation };
                match lease.stage {
                    LeaseStage::Awaited { due: Instant::NEVER, .. } | LeaseStage::Ending => {}
                    LeaseStage::Awaited { due, time_min, .. } => {
                        let (from, host) = (due.max(now), pool.model(lease.resources).empty_host());
                        let until = from + time_min - cluster.settings.time_limit_lead;
                        let kept_for = soonest.max(from) + pool.linger;
                        let slot = || LeaseSlot {
                            kept_for,
                            ..LeaseSlot::new(source, host.clone(), from, until)
                        };
                        self.slots.extend(std::iter::repeat_with(slot).take(lease.nodes as usize));
                    }
                    LeaseStage::Held => {
                        let nodes = cluster.nodes_of(&lease.allocation);
                        self.slots
                            .extend(nodes.map(|node| held(node, source, soonest + pool.linger)));
                    }
                }
            }
        }
    }

    /// Books the workers where they run, and queues the stretches.
    fn add_job(&mut self, job: &'a Job, stretches: &'a [Segment]) {
        let now = self.now;
        // It may take the plan a moment to notice that a job has yet to end.
        let last = stretches.last().filter(|last| job.allotment().is_some() && last.end <= now);
        let ahead = stretches.iter().filter(|stretch| stretch.end > now).chain(last);
        let mut stays_until = now;
        for (index, Segment { start, end, allotment }) in ahead.enumerate() {
            // The plan puts off a job that found no seats, but no wait will bring it any.
            let is_due = index == 0 && self.cluster.unseated.contains_key(&job.id);
            let early = if is_due { (*start - now).max(Span::ZERO) } else { Span::ZERO };
            let (start, end) = ((*start - early).max(now), (*end - early).max(now + ON_TIME));
            let (gpu_type, size) = (&allotment.gpu_type, allotment.size);
            let held = job.allotment().filter(|held| held.gpu_type == *gpu_type);
            if start == now && held.is_some_and(|held| held.size <= size) {
                stays_until = end;
            }
            self.queue.insert((start, job.id), Piece { job, gpu_type, size, start, end });
        }
        for worker in job.group.wanted() {
            let is_there =
                |slot: &&mut LeaseSlot| slot.node.is_some_and(|node| node.name == worker.node);
            let slot = self.slots.iter_mut().find(is_there);
            let Some(slot) = slot.filter(|slot| slot.host.open || job.keeps_its_size()) else {
                continue;
            };
            for seat in &worker.slots {
                let device = seat.as_ref().and_then(|id| slot.node?.device_index(id));
                slot.book(now, Booking { job, device, end: stays_until });
            }
        }
    }

    fn lay(&mut self, piece: Piece<'a>) {
        let Piece { job, start, end, .. } = piece;
        self.slots.iter_mut().for_each(|slot| slot.release_until(start));
        let booked: u32 = self.slots.iter().map(|slot| slot.ranks_of(job)).sum();
        if job.is_pinned() && start == self.now {
            return;
        }
        let mut missing = piece.size.saturating_sub(booked);
        let least = job.usable_sizes().min().saturating_sub(booked).min(missing);
        if least <= 1 || self.room(piece, LeaseSlot::is_held) >= least {
            missing -= self.book(piece, missing, LeaseSlot::is_held);
        } else {
            match self.lay_gang(piece, least, missing) {
                Some(booked) => missing -= booked,
                None => return,
            }
        }
        for pool in if missing > 0 { self.pools_for(piece) } else { Vec::new() } {
            missing -= self.book(piece, missing, |slot| slot.is_coming_from(pool));
            while missing > 0 && self.add_lease(piece, pool, 1, missing) {
                missing -= self.book(piece, missing, |slot| slot.is_coming_from(pool));
            }
        }

        // What is left when a node's time is up needs another, which must be asked for in time.
        let used = self.slots.iter().filter(|slot| slot.is_held() && slot.ranks_of(job) > 0);
        let cut = used.map(|slot| slot.until).filter(|&until| start < until && until < end).min();
        if let Some(cut) = cut.filter(|_| job.spec.resize != Resize::Never) {
            let ending = self.slots.iter_mut().filter(|slot| slot.until == cut);
            for booking in ending.flat_map(|slot| &mut slot.bookings) {
                booking.end = if booking.job.id == job.id { cut } else { booking.end };
            }
            self.queue.insert((cut, job.id), Piece { start: cut, ..piece });
        }
    }

    /// Books ranks of which fewer than `least` are of no use, so that no leased node idles while
    /// another is awaited: on nodes that are held for other reasons, and on one lease.
    fn lay_gang(&mut self, piece: Piece<'a>, least: u32, most: u32) -> Option<u32> {
        let is_base = |slot: &LeaseSlot| {
            slot.source == Source::Own || slot.is_held() && !slot.host.is_empty()
        };
        let lacking = least.saturating_sub(self.room(piece, is_base));
        for pool in self.pools_for(piece) {
            if !pool.allows_gangs {
                return Some(self.book(piece, most, LeaseSlot::is_held));
            }
            let coming = self.slots.iter().filter(|slot| slot.is_coming_from(pool));
            let mut leases = coming.map(|slot| slot.source).dedup();
            let mut lease =
                leases.find(|&it| self.room(piece, |slot| slot.source == it) >= lacking);
            let nodes = lacking.div_ceil(ranks_on_a_node(pool, piece).max(1));
            if lease.is_none()
                && self.add_lease(piece, pool, nodes, lacking.max(most.min(pool.gpus)))
            {
                lease = self.slots.last().map(|slot| slot.source);
            }
            if let Some(lease) = lease {
                let booked = self.book(piece, most, is_base);
                return Some(booked + self.book(piece, most - booked, |slot| slot.source == lease));
            }
        }
        None
    }

    /// In the order of the config, but for those that would come late.
    fn pools_for(&self, piece: Piece) -> Vec<&'a LeasePool> {
        let demand = &piece.job.spec.demand;
        let mut own = self.slots.iter().filter_map(|slot| slot.node).filter(|node| !node.is_leased);
        // GPUs are leased for a job that needs none only if it could run nowhere else.
        if demand.gpu == GpuNeed::None
            && own.any(|node| node.empty_host().room_for(demand, piece.gpu_type) > 0)
        {
            return Vec::new();
        }
        let soonest = |pool: &LeasePool| {
            let coming = self.slots.iter().filter(|slot| slot.is_coming_from(pool));
            let coming = coming.filter(|slot| slot.room(piece) > 0).map(|slot| slot.from);
            coming.fold(pool.start_if_asked_at(self.now), Instant::min)
        };
        let pools =
            self.cluster.supply.pools.iter().filter(|pool| ranks_on_a_node(pool, piece) > 0);
        pools.sorted_by_key(|pool| soonest(pool).max(piece.start + TOLERATED_DELAY)).collect()
    }

    /// Returns whether the pool can give such a lease.
    fn add_lease(&mut self, piece: Piece, pool: &'a LeasePool, nodes: u32, ranks: u32) -> bool {
        let Piece { job, start, end, .. } = piece;
        let (lead, length) = (self.cluster.settings.time_limit_lead, end - start);
        let time_limit = pool.parameters.time_limit.unwrap_or(Instant::NEVER - Instant::EPOCH);
        let is_rigid = job.spec.resize == Resize::Never;
        if pool.paused_until > self.now || is_rigid && length + lead > time_limit {
            return false;
        }
        let asked = self.needs.iter().filter(|(need, _)| need.pool == pool.name);
        if asked.map(|(need, _)| need.nodes).sum::<u32>() + nodes > pool.unasked_nodes() {
            if start <= self.asked_for_until(pool) && nodes > 1 {
                self.full_pools.insert(&pool.name);
            }
            return false;
        }
        let each = ranks.div_ceil(nodes).min(ranks_on_a_node(pool, piece));
        let resources = enough_for(pool.usual, &job.spec.demand, each);
        let generous = (length * 2.0).max(LEAST_AMPLE_TIME);
        let (least, ample) = match job.workload.certain_fraction() {
            _ if !is_rigid => (length.min(LEAST_SLICE), generous),
            0.0 => (length, time_limit),
            _ => (length, generous),
        };
        // Slurm counts in minutes, and the agent takes a moment to start.
        let [least_time, ample_time] =
            [least, ample].map(|time| (time + lead + TOLERATED_DELAY).min(time_limit));
        let source = Source::New { pool: &pool.name, need: self.needs.len() };
        let (host, from) = (pool.model(resources).empty_host(), pool.start_if_asked_at(self.now));
        let slot =
            || LeaseSlot::new(source, host.clone(), from, from.max(start) + ample_time - lead);
        self.slots.extend(std::iter::repeat_with(slot).take(nodes as usize));
        let name = pool.name.clone();
        let need = LeaseNeed { pool: name, job: job.id, nodes, resources, least_time, ample_time };
        self.needs.push((need, start <= self.asked_for_until(pool)));
        true
    }

    fn room(&self, piece: Piece, is_meant: impl Fn(&LeaseSlot<'a>) -> bool) -> u32 {
        let slots = self.slots.iter().filter(|slot| is_meant(slot));
        slots.map(|slot| slot.room(piece)).fold(0, u32::saturating_add)
    }

    /// Returns how many of `ranks` found room. Nodes that are needed anyway are filled first.
    fn book(
        &mut self,
        piece: Piece<'a>,
        ranks: u32,
        is_meant: impl Fn(&LeaseSlot<'a>) -> bool,
    ) -> u32 {
        let mut left = ranks;
        let slots = self.slots.iter_mut().filter(|slot| ranks > 0 && is_meant(slot));
        for slot in slots.sorted_by_key(|slot| (slot.source != Source::Own, !slot.is_needed())) {
            for _ in 0..slot.room(piece).min(left) {
                let device = slot.free_devices(piece).next();
                slot.book(piece.start, Booking { job: piece.job, device, end: piece.end });
                left -= 1;
            }
            if left == 0 {
                break;
            }
        }
        ranks - left
    }
}

impl<'a> LeaseSlot<'a> {
    fn new(source: Source<'a>, host: Host, from: Instant, until: Instant) -> Self {
        let (kept_for, bookings) = (Instant::NEVER, Vec::new());
        Self { source, node: None, host, from, until, kept_for, uses: Vec::new(), bookings }
    }

    fn is_needed(&self) -> bool {
        self.uses.first().is_some_and(|&(start, _)| start <= self.kept_for)
    }

    fn is_held(&self) -> bool {
        self.node.is_some()
    }

    fn is_coming_from(&self, pool: &LeasePool) -> bool {
        matches!(self.source, Source::Lease { pool: name, .. } | Source::New { pool: name, .. }
            if name == pool.name && !self.is_held())
    }

    fn ranks_of(&self, job: &Job) -> u32 {
        self.bookings.iter().filter(|booking| booking.job.id == job.id).count() as u32
    }

    fn room(&self, piece: Piece) -> u32 {
        let Piece { job, gpu_type, start, end, .. } = piece;
        let lasts = match job.spec.resize {
            Resize::Never => start.max(self.from) + (end - start) <= self.until,
            _ => start < self.until || !self.is_held(),
        };
        let room = if lasts { self.host.room_for(&job.spec.demand, gpu_type) } else { 0 };
        match job.spec.demand.gpu {
            _ if room == 0 => 0,
            GpuNeed::None => room,
            _ => room.min(self.free_devices(piece).count() as u32),
        }
    }

    /// Each rank of a job has a GPU of its own.
    fn free_devices(&self, Piece { job, gpu_type, .. }: Piece) -> impl Iterator<Item = usize> {
        let devices = &self.host.devices;
        let own = self.bookings.iter().filter(|it| it.job.id == job.id).filter_map(|it| it.device);
        let suits = devices.iter().positions(move |device| {
            let share = job.spec.demand.gpu.share_of(device.memory);
            device.gpu_type == *gpu_type
                && share.is_some_and(|share| Gpus::ZERO < share && share <= device.free())
        });
        let is_apart = move |&index: &usize| {
            own.clone().all(|own| own != index && !devices[own].is_sibling_of(&devices[index]))
        };
        suits.filter(is_apart).unique_by(|&index| devices[index].parent.ok_or(index))
    }

    fn book(&mut self, start: Instant, booking: Booking<'a>) {
        self.uses.push((start, booking.end));
        self.host.book(&booking.job.spec.demand, booking.device);
        self.bookings.push(booking);
    }

    fn release_until(&mut self, when: Instant) {
        for ended in self.bookings.extract_if(.., |booking| booking.end <= when) {
            self.host.release(&ended.job.spec.demand, ended.device);
        }
    }
}

fn ranks_on_a_node(pool: &LeasePool, piece: Piece) -> u32 {
    pool.model(pool.most).empty_host().room_for(&piece.job.spec.demand, piece.gpu_type)
}

fn enough_for(usual: Resources, demand: &Demand, ranks: u32) -> Resources {
    let cpus = Some(demand.cpus * ranks).filter(|&cpus| cpus > Cpus::ZERO);
    let memory = Some(Mib(demand.memory.0.saturating_mul(ranks.into()))).filter(|mib| mib.0 > 0);
    Resources { cpus: usual.cpus.max(cpus), memory: usual.memory.max(memory) }
}
