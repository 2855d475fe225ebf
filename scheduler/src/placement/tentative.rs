//! Tentative bookings on top of the real ones.

use itertools::{Either, Itertools};

use super::fit::HostFit;
use super::{Host, Request, Slot};
use crate::Gpus;

/// The hosts as they would be. Only those that a search touches are ever copied.
pub struct TentativeHosts<'a> {
    hosts: &'a [Host],
    copies: Vec<Option<Box<Host>>>,
    touched: Vec<usize>,
    /// On a busy cluster these are few, and no request for a GPU need look at the others.
    with_free_gpus: Vec<usize>,
}

impl<'a> TentativeHosts<'a> {
    pub fn new(hosts: &'a [Host]) -> Self {
        let with_free_gpus = hosts.iter().positions(|host| host.free_gpus() > Gpus::ZERO).collect();
        Self { hosts, copies: vec![None; hosts.len()], touched: vec![], with_free_gpus }
    }

    pub fn host(&self, index: usize) -> &Host {
        self.copies[index].as_deref().unwrap_or(&self.hosts[index])
    }

    pub fn fit<'d>(&'d self, request: &'d Request, index: usize) -> HostFit<'d> {
        HostFit { request, host: self.host(index), index }
    }

    pub fn fits<'d>(&'d self, request: &'d Request) -> impl Iterator<Item = HostFit<'d>> {
        let indices = match request.needs_gpu() {
            true => Either::Left(self.with_free_gpus.iter().copied()),
            false => Either::Right(0..self.hosts.len()),
        };
        indices.map(|index| self.fit(request, index))
    }

    /// The hosts with tentative bookings.
    pub fn touched(&self) -> &[usize] {
        &self.touched
    }

    pub fn is_touched(&self, index: usize) -> bool {
        self.host(index).ranks() != self.hosts[index].ranks()
    }

    pub fn still_has(&self, request: &Request, slots: &[Slot]) -> bool {
        let mut by_host = slots.chunk_by(Slot::shares_host);
        by_host.all(|together| self.fit(request, together[0].host).still_has(together))
    }

    pub fn book(&mut self, request: &Request, slots: &[Slot]) {
        for together in slots.chunk_by(Slot::shares_host) {
            let index = together[0].host;
            if !self.is_touched(index) {
                self.touched.push(index);
            }
            let copy = self.copies[index].get_or_insert_with(|| self.hosts[index].clone().into());
            request.book_on(copy, together);
        }
    }

    pub fn clear(&mut self) {
        for index in self.touched.drain(..) {
            if let Some(copy) = &mut self.copies[index] {
                copy.copy_bookings(&self.hosts[index]);
            }
        }
    }
}
