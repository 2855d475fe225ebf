//! One node, held or to come, and the work that is packed onto it over time.

use itertools::Itertools;

use crate::cluster::{Job, Lease, LeasePool, Node};
use crate::placement::Host;
use crate::{GpuNeed, GpuType, Gpus, Instant, Resize};

pub struct Bin<'a> {
    pub source: Source<'a>,
    pub node: Option<&'a Node>,
    pub host: Host,
    pub from: Instant,
    pub until: Instant,
    /// Work that starts later than this is no reason to keep it.
    pub kept_for: Instant,
    /// The start and the end of each booking, also of those that have been released.
    pub uses: Vec<(Instant, Instant)>,
    pub bookings: Vec<Booking<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source<'a> {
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

pub struct Booking<'a> {
    pub job: &'a Job,
    pub device: Option<usize>,
    pub end: Instant,
}

/// A segment of the plan, or what is left of one when a node's time is up.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub job: &'a Job,
    pub gpu_type: &'a GpuType,
    pub size: u32,
    pub start: Instant,
    pub end: Instant,
}

impl<'a> Bin<'a> {
    pub fn new(source: Source<'a>, host: Host, from: Instant, until: Instant) -> Self {
        let (kept_for, bookings) = (Instant::NEVER, Vec::new());
        Self { source, node: None, host, from, until, kept_for, uses: Vec::new(), bookings }
    }

    pub fn is_needed(&self) -> bool {
        self.uses.first().is_some_and(|&(start, _)| start <= self.kept_for)
    }

    pub fn is_held(&self) -> bool {
        self.node.is_some()
    }

    pub fn is_coming_from(&self, pool: &LeasePool) -> bool {
        matches!(self.source, Source::Lease { pool: name, .. } | Source::New { pool: name, .. }
            if name == pool.name && !self.is_held())
    }

    pub fn is_of(&self, lease: &Lease) -> bool {
        matches!(self.source, Source::Lease { allocation, .. } if allocation == lease.allocation)
    }

    pub fn ranks_of(&self, job: &Job) -> u32 {
        self.bookings.iter().filter(|booking| booking.job.id == job.id).count() as u32
    }

    pub fn room(&self, piece: Piece) -> u32 {
        let Piece { job, gpu_type, start, end, .. } = piece;
        let lasts = match job.spec.resize {
            Resize::Never => start.max(self.from) + (end - start) <= self.until,
            _ => start < self.until || !self.is_held(),
        };
        let room = if lasts { self.host.room_for(&job.spec.demand, gpu_type) } else { 0 };
        let room = match job.spec.demand.gpu {
            _ if room == 0 => 0,
            GpuNeed::None => room,
            _ => room.min(self.free_devices(piece).count() as u32),
        };
        let is_too_small =
            job.spec.demand.one_node && room.saturating_add(self.ranks_of(job)) < piece.size;
        if is_too_small { 0 } else { room }
    }

    /// Each rank of a job has a GPU of its own.
    pub fn free_devices(&self, Piece { job, gpu_type, .. }: Piece) -> impl Iterator<Item = usize> {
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

    pub fn book(&mut self, start: Instant, booking: Booking<'a>) {
        self.uses.push((start, booking.end));
        self.host.book(&booking.job.spec.demand, booking.device);
        self.bookings.push(booking);
    }

    pub fn release_until(&mut self, when: Instant) {
        for ended in self.bookings.extract_if(.., |booking| booking.end <= when) {
            self.host.release(&ended.job.spec.demand, ended.device);
        }
    }
}
