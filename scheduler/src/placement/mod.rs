//! Which devices on which nodes.

mod host;
mod refusal;
mod request;
mod settings;
mod surplus;

use std::cmp::Reverse;

use itertools::Itertools;

pub use host::{Device, Host};
pub use refusal::Refusal;
pub use request::{Layout, Request, Seat};
pub use settings::{Settings, SettingsError, Strategy, Weights};
pub use surplus::surplus;

use crate::{GpuNeed, GpuType};

/// Seats requests on hosts.
#[derive(Clone, Debug)]
pub struct Placer {
    settings: Settings,
}

impl Placer {
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// Answers each request with a seat for every rank, or a refusal. The caller books the seats.
    pub fn place(
        &mut self,
        hosts: &[Host],
        requests: &[Request],
    ) -> Vec<Result<Vec<Seat>, Refusal>> {
        let mut hosts = hosts.to_vec();
        let mut answers = vec![Ok(vec![]); requests.len()];
        for index in (0..requests.len()).sorted_by_key(|&index| Reverse(requests[index].priority)) {
            let request = &requests[index];
            answers[index] = match best_fit(&hosts, request) {
                Some(seats) => {
                    request.book(&mut hosts, &seats);
                    Ok(seats)
                }
                None => Err(Refusal::for_good(&hosts, request).unwrap_or(Refusal::NoRoom {
                    asked: request.ranks,
                    room: room(&hosts, request),
                })),
            };
        }
        answers
    }
}

fn types<'a>(hosts: &'a [Host], request: &Request) -> Vec<Option<&'a GpuType>> {
    if request.demand.gpu == GpuNeed::None {
        return vec![None];
    }
    let all = hosts.iter().flat_map(|host| &host.devices).map(|device| &device.gpu_type);
    all.dedup().filter(|gpu_type| request.accepts(gpu_type)).unique().map(Some).collect()
}

fn free_seats(
    hosts: &[Host],
    index: usize,
    request: &Request,
    kind: Option<&GpuType>,
) -> Vec<Seat> {
    let host = &hosts[index];
    let mut room = if host.open { host.room_beside_devices(&request.demand) } else { 0 };
    if let Layout::OneNode { cpus, memory } = request.layout
        && (cpus > host.free_cpus() || memory > host.free_memory())
    {
        room = 0;
    }
    let Some(kind) = kind else {
        return vec![Seat { host: index, device: None }; room.min(request.ranks) as usize];
    };
    (host.devices.iter().enumerate())
        .filter(|(_, device)| device.gpu_type == *kind && device.has_room_for(request.demand.gpu))
        .sorted_by_key(|(_, device)| device.free())
        .map(|(device, _)| Seat { host: index, device: Some(device) })
        .filter(|seat| !request.held.contains(seat))
        .take(room as usize)
        .collect()
}

fn room(hosts: &[Host], request: &Request) -> u32 {
    let of_type = |kind| {
        let rooms =
            (0..hosts.len()).map(|host| free_seats(hosts, host, request, kind).len() as u32);
        if request.layout == Layout::AnyNodes { rooms.sum() } else { rooms.max().unwrap_or(0) }
    };
    types(hosts, request).into_iter().map(of_type).max().unwrap_or(0)
}

fn best_fit(hosts: &[Host], request: &Request) -> Option<Vec<Seat>> {
    types(hosts, request).into_iter().find_map(|kind| {
        let offers = (0..hosts.len()).map(|host| free_seats(hosts, host, request, kind));
        let mut offers = offers.filter(|seats| !seats.is_empty()).collect_vec();
        let mut seats = Vec::new();
        while let wanted @ 1.. = request.ranks as usize - seats.len() {
            let best = offers.iter().position_min_by_key(|offer| {
                let is_new = request.held.iter().all(|seat| seat.host != offer[0].host);
                (wanted.saturating_sub(offer.len()), is_new, offer.len())
            })?;
            if offers[best].len() < wanted && request.layout != Layout::AnyNodes {
                return None;
            }
            seats.extend(offers.remove(best).into_iter().take(wanted));
        }
        Some(seats)
    })
}
