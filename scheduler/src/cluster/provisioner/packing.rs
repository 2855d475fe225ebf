//! Lays the plan's next hours onto nodes, first fit in order of time: on those that are held, then
//! on those that are queued, then on new ones. The plan itself only counts GPUs.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::bin::{Bin, Booking, Piece, Source};
use super::time_limits::length;
use super::{LeaseMove, LeaseNeed, TOLERATED_DELAY};
use crate::cluster::{Job, Lease, LeasePool, LeaseStage, Node, ON_TIME, Resources, View};
use crate::planning::{Allotment, Segment};
use crate::{Cpus, Demand, GpuNeed, Instant, JobId, Mib, Resize, Span};

/// What a job that can pause needs of a lease to make progress.
const MIN_SLICE: Span = Span::from_mins(10);
/// A lease is asked for twice as long as its work is planned, and for at least this.
const MIN_AMPLE_TIME: Span = Span::from_mins(30);

pub struct Packing<'a> {
    view: View<'a>,
    interval: Span,
    bins: Vec<Bin<'a>>,
    /// New leases, and whether it is time to ask for each.
    needs: Vec<(LeaseNeed, bool)>,
    /// By start.
    queue: BTreeMap<(Instant, JobId), Piece<'a>>,
    /// Pools that would have been asked for more, but for `most_nodes`.
    full_pools: BTreeSet<&'a str>,
    /// Nothing that happens later is a reason to ask for a node now, or to keep one.
    horizon: Instant,
}

impl<'a> Packing<'a> {
    /// Does without the lease `left_out`.
    pub fn of_plan(view: View<'a>, interval: Span, left_out: Option<&str>) -> Self {
        let (bins, needs, queue, full_pools) = Default::default();
        let mut packing =
            Self { view, interval, bins, needs, queue, full_pools, horizon: view.now };
        packing.add_bins(left_out);
        let asks = view.provisioner.pools().iter().map(|pool| packing.asked_for_until(pool));
        let horizon = asks.chain(packing.bins.iter().map(|bin| bin.kept_for));
        packing.horizon = horizon.filter(|&until| until < Instant::NEVER).max().unwrap_or(view.now);
        for (job, segments) in view.jobs.planned(view.plan).filter(|(job, _)| job.is_live()) {
            packing.add_job(job, segments);
        }
        while let Some((_, piece)) = packing.queue.pop_first()
            && piece.start <= packing.horizon
        {
            packing.lay(piece);
        }
        packing
    }

    pub fn requests(&self) -> impl Iterator<Item = LeaseMove> {
        let due = self.needs.iter().filter(|(_, is_due)| *is_due);
        due.map(|(need, _)| LeaseMove::Acquire(need.clone()))
            .chain(self.view.provisioner.pools().iter().filter_map(|pool| self.shortening(pool)))
    }

    pub fn needed_leases(&self) -> BTreeSet<&'a str> {
        let needed = self.bins.iter().filter(|bin| bin.is_needed());
        let leases = needed.filter_map(|bin| match bin.source {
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
        let held = self.bins.iter().filter(|bin| bin.is_held());
        let times = held.flat_map(|bin| {
            bin.uses.iter().map(|&(start, end)| end.min(bin.until).min(self.horizon) - start)
        });
        times.fold(Span::ZERO, |sum, time| sum + time.max(Span::ZERO))
    }

    fn asked_for_until(&self, pool: &LeasePool) -> Instant {
        pool.start_if_asked_at(self.view.now) + self.interval
    }

    fn add_bins(&mut self, left_out: Option<&str>) {
        let (view, now) = (self.view, self.view.now);
        let held = |node: &'a Node, source, kept_for| {
            let mut host = node.empty_host();
            for (device, known) in host.devices.iter_mut().zip(&node.inventory.devices) {
                device.usable = !known.faulty;
            }
            // A closed node still carries the jobs that cannot move off it.
            host.open = node.takes_work();
            Bin { node: Some(node), kept_for, ..Bin::new(source, host, now, node.usable_until) }
        };
        let own = view.nodes.iter().filter(|node| !node.is_leased);
        self.bins.extend(own.map(|node| held(node, Source::Own, now)));
        for pool in view.provisioner.pools() {
            let soonest = now + pool.parameters.wait + self.interval;
            // Until it would have fallen asleep, a node that is given back saves nothing.
            let host = view.settings.host(&pool.gpu_type, pool.gpus);
            let linger = pool.linger.max(host.sleep_after.unwrap_or_default());
            let leases = pool.leases.iter().filter(|it| Some(it.allocation.as_str()) != left_out);
            // Several nodes go back only together, so small jobs should not settle on them.
            for lease in leases.sorted_by_key(|lease| lease.nodes) {
                let source = Source::Lease { pool: &pool.name, allocation: &lease.allocation };
                match lease.stage {
                    LeaseStage::Awaited { due: Instant::NEVER, .. } | LeaseStage::Ending => {}
                    LeaseStage::Awaited { due, time_min, .. } => {
                        let (from, host) = (due.max(now), pool.model(lease.resources).empty_host());
                        let until = from + time_min - view.settings.time_limit_lead;
                        let kept_for = soonest.max(from) + linger;
                        let bin =
                            || Bin { kept_for, ..Bin::new(source, host.clone(), from, until) };
                        self.bins.extend(std::iter::repeat_with(bin).take(lease.nodes as usize));
                    }
                    LeaseStage::Held => {
                        let nodes = view.nodes.of_allocation(&lease.allocation);
                        self.bins.extend(nodes.map(|node| held(node, source, soonest + linger)));
                    }
                }
            }
        }
    }

    /// Books the workers where they run, and queues the segments.
    fn add_job(&mut self, job: &'a Job, segments: &'a [Segment]) {
        let now = self.view.now;
        // It may take the plan a moment to notice that a job has yet to end.
        let last = segments.last().filter(|last| job.run().is_some() && last.end <= now);
        let ahead = segments.iter().filter(|segment| segment.end > now).chain(last);
        let mut stays_until = now;
        for (index, Segment { start, end, allotment }) in ahead.enumerate() {
            // The plan puts off a job that found no slots, but no wait will bring it any.
            let is_due = index == 0 && self.view.dispatcher.unplaced(job.id).is_some();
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
            let is_there = |bin: &&mut Bin| bin.node.is_some_and(|node| node.name == worker.node);
            let bin = self.bins.iter_mut().find(is_there);
            let Some(bin) = bin.filter(|bin| bin.host.open || job.keeps_its_size()) else {
                continue;
            };
            for slot in &worker.slots {
                let device = slot.as_ref().and_then(|id| bin.node?.device_index(id));
                bin.book(now, Booking { job, device, end: stays_until });
            }
        }
    }

    fn lay(&mut self, piece: Piece<'a>) {
        let Piece { job, start, end, .. } = piece;
        self.bins.iter_mut().for_each(|bin| bin.release_until(start));
        let booked: u32 = self.bins.iter().map(|bin| bin.ranks_of(job)).sum();
        if job.is_pinned() && start == self.view.now {
            return;
        }
        let mut missing = piece.size.saturating_sub(booked);
        let least = job.usable_sizes().min().saturating_sub(booked).min(missing);
        if least <= 1 || self.room(piece, Bin::is_held) >= least {
            missing -= self.book(piece, missing, Bin::is_held);
        } else {
            match self.lay_gang(piece, least, missing) {
                Some(booked) => missing -= booked,
                None => return,
            }
        }
        for pool in if missing > 0 { self.pools_for(piece) } else { Vec::new() } {
            missing -= self.lay_on_pool(piece, pool, missing);
        }

        // What is left when a node's time is up needs another, which must be asked for in time.
        let used = self.bins.iter().filter(|bin| bin.is_held() && bin.ranks_of(job) > 0);
        let cut = used.map(|bin| bin.until).filter(|&until| start < until && until < end).min();
        if let Some(cut) = cut.filter(|_| job.spec.resize != Resize::Never) {
            let ending = self.bins.iter_mut().filter(|bin| bin.until == cut);
            for booking in ending.flat_map(|bin| &mut bin.bookings) {
                booking.end = if booking.job.id == job.id { cut } else { booking.end };
            }
            self.queue.insert((cut, job.id), Piece { start: cut, ..piece });
        }
    }

    /// Books ranks on the pool's queued leases and on new ones. A lease that waits for its length or
    /// its size is the last resort of a job that needs less.
    fn lay_on_pool(&mut self, piece: Piece<'a>, pool: &'a LeasePool, ranks: u32) -> u32 {
        let (least_time, _) = self.times_for(piece, pool);
        let holds_up = |lease: &&Lease| {
            let is_larger = |time_min| lease.nodes > 1 || least_time + TOLERATED_DELAY < time_min;
            pool.held_back(self.view.now, lease).is_some_and(is_larger)
                && lease.job != Some(piece.job.id)
        };
        let slow = pool.leases.iter().filter(holds_up).collect_vec();
        let is_prompt =
            |bin: &Bin| bin.is_coming_from(pool) && !slow.iter().any(|it| bin.is_of(it));
        let mut missing = ranks - self.book(piece, ranks, is_prompt);
        while missing > 0 && self.add_lease(piece, pool, 1, missing) {
            missing -= self.book(piece, missing, is_prompt);
        }
        ranks - missing + self.book(piece, missing, |bin| bin.is_coming_from(pool))
    }

    /// If all of a full pool's leases wait for their length, one goes to the shortest waiting job.
    /// The job that it was meant for has to queue again, so that must have no deadline.
    fn shortening(&self, pool: &LeasePool) -> Option<LeaseMove> {
        let View { now, jobs, .. } = self.view;
        let time_min = |lease: &Lease| pool.held_back(now, lease);
        if pool.unasked_nodes() > 0 || !pool.leases.iter().all(|lease| time_min(lease).is_some()) {
            return None;
        }
        let has_deadline = |id| jobs.get(id).is_some_and(|job| job.spec.deadline.is_some());
        let leases =
            pool.leases.iter().filter(|it| it.nodes == 1 && !it.job.is_some_and(has_deadline));
        let lease = leases.min_by_key(|lease| time_min(lease))?;
        // Not by the plan, which has no room for them if the lease is due after the manager's end.
        let waiting = jobs.live().filter(|job| job.run().is_none() && job.blocker().is_none());
        let times = waiting.filter(|job| lease.job != Some(job.id)).filter_map(|job| {
            let (gpu_type, size) = (&pool.gpu_type, job.usable_sizes().min());
            let allotment = Allotment::new(gpu_type.clone(), size);
            let end = now + length(&self.view.forecast(job), &allotment, 0.0);
            let piece = Piece { job, gpu_type, size, start: now, end };
            (ranks_on_a_node(pool, piece) >= size).then(|| self.times_for(piece, pool).0)
        });
        let least_time =
            times.min().filter(|&least| Some(least + TOLERATED_DELAY) < time_min(lease))?;
        Some(LeaseMove::Shorten { allocation: lease.allocation.clone(), least_time })
    }

    /// The least and the ample time limit of a lease for this piece.
    fn times_for(&self, Piece { job, start, end, .. }: Piece, pool: &LeasePool) -> (Span, Span) {
        let (length, time_limit) = (end - start, pool.time_limit());
        let generous = (length * 2.0).max(MIN_AMPLE_TIME);
        let (least, ample) = match job.workload.certain_fraction() {
            _ if job.spec.resize != Resize::Never => (length.min(MIN_SLICE), generous),
            0.0 => (length, time_limit),
            _ => (length, generous),
        };
        // Slurm counts in minutes, and the agent takes a moment to start.
        let padded = |time: Span| {
            (time + self.view.settings.time_limit_lead + TOLERATED_DELAY).min(time_limit)
        };
        (padded(least), padded(ample))
    }

    /// Books ranks of which fewer than `least` are of no use, so that no leased node idles while
    /// another is awaited: on nodes that are held for other reasons, and on one lease.
    fn lay_gang(&mut self, piece: Piece<'a>, least: u32, most: u32) -> Option<u32> {
        let is_base =
            |bin: &Bin| bin.source == Source::Own || bin.is_held() && !bin.host.is_empty();
        let lacking = least.saturating_sub(self.room(piece, is_base));
        for pool in self.pools_for(piece) {
            if !pool.allows_gangs {
                return Some(self.book(piece, most, Bin::is_held));
            }
            let coming = self.bins.iter().filter(|bin| bin.is_coming_from(pool));
            let mut leases = coming.map(|bin| bin.source).dedup();
            let mut lease = leases.find(|&it| self.room(piece, |bin| bin.source == it) >= lacking);
            let nodes = lacking.div_ceil(ranks_on_a_node(pool, piece).max(1));
            if lease.is_none()
                && self.add_lease(piece, pool, nodes, lacking.max(most.min(pool.gpus)))
            {
                lease = self.bins.last().map(|bin| bin.source);
            }
            if let Some(lease) = lease {
                let booked = self.book(piece, most, is_base);
                return Some(booked + self.book(piece, most - booked, |bin| bin.source == lease));
            }
        }
        None
    }

    /// In the order of the config, but for those that would come late.
    fn pools_for(&self, piece: Piece) -> Vec<&'a LeasePool> {
        let demand = &piece.job.spec.demand;
        let mut own = self
            .bins
            .iter()
            .filter_map(|bin| bin.node)
            .filter(|node| !node.is_leased && !node.drained);
        // GPUs are leased for a job that needs none only if it could run nowhere else.
        if demand.gpu == GpuNeed::None
            && own.any(|node| node.empty_host().room_for(demand, piece.gpu_type) > 0)
        {
            return Vec::new();
        }
        let soonest = |pool: &LeasePool| {
            let coming = self.bins.iter().filter(|bin| bin.is_coming_from(pool));
            let coming = coming.filter(|bin| bin.room(piece) > 0).map(|bin| bin.from);
            coming.fold(pool.start_if_asked_at(self.view.now), Instant::min)
        };
        let pools =
            self.view.provisioner.pools().iter().filter(|pool| ranks_on_a_node(pool, piece) > 0);
        pools.sorted_by_key(|pool| soonest(pool).max(piece.start + TOLERATED_DELAY)).collect()
    }

    /// Returns whether the pool can give such a lease.
    fn add_lease(&mut self, piece: Piece, pool: &'a LeasePool, nodes: u32, ranks: u32) -> bool {
        let Piece { job, start, end, .. } = piece;
        let (lead, length) = (self.view.settings.time_limit_lead, end - start);
        let is_rigid = job.spec.resize == Resize::Never;
        if pool.paused_until > self.view.now || is_rigid && length + lead > pool.time_limit() {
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
        let (least_time, ample_time) = self.times_for(piece, pool);
        let source = Source::New { pool: &pool.name, need: self.needs.len() };
        let (host, from) =
            (pool.model(resources).empty_host(), pool.start_if_asked_at(self.view.now));
        let bin = || Bin::new(source, host.clone(), from, from.max(start) + ample_time - lead);
        self.bins.extend(std::iter::repeat_with(bin).take(nodes as usize));
        let name = pool.name.clone();
        let need = LeaseNeed { pool: name, job: job.id, nodes, resources, least_time, ample_time };
        self.needs.push((need, start <= self.asked_for_until(pool)));
        true
    }

    fn room(&self, piece: Piece, is_meant: impl Fn(&Bin<'a>) -> bool) -> u32 {
        let bins = self.bins.iter().filter(|bin| is_meant(bin));
        bins.map(|bin| bin.room(piece)).fold(0, u32::saturating_add)
    }

    /// Returns how many of `ranks` found room. Nodes that are needed anyway are filled first.
    fn book(&mut self, piece: Piece<'a>, ranks: u32, is_meant: impl Fn(&Bin<'a>) -> bool) -> u32 {
        let mut left = ranks;
        let bins = self.bins.iter_mut().filter(|bin| ranks > 0 && is_meant(bin));
        for bin in bins.sorted_by_key(|bin| (bin.source != Source::Own, !bin.is_needed())) {
            for _ in 0..bin.room(piece).min(left) {
                let device = bin.free_devices(piece).next();
                bin.book(piece.start, Booking { job: piece.job, device, end: piece.end });
                left -= 1;
            }
            if left == 0 {
                break;
            }
        }
        ranks - left
    }
}

fn ranks_on_a_node(pool: &LeasePool, piece: Piece) -> u32 {
    let demand = &piece.job.spec.demand;
    let room = pool.model(pool.most).empty_host().room_for(demand, piece.gpu_type);
    if demand.one_node && room < piece.size { 0 } else { room }
}

fn enough_for(usual: Resources, demand: &Demand, ranks: u32) -> Resources {
    let cpus = Some(demand.cpus * ranks).filter(|&cpus| cpus > Cpus::ZERO);
    let memory = Some(Mib(demand.memory.0.saturating_mul(ranks.into()))).filter(|mib| mib.0 > 0);
    Resources { cpus: usual.cpus.max(cpus), memory: usual.memory.max(memory) }
}
