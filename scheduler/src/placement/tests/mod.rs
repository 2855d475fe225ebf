//! Builders for the tests of placement.

mod examples;
mod properties;

use super::*;
use crate::{Cpus, Demand, GpuNeed, Gpus, Mib};

/// 32 CPUs, 128 GiB of RAM, and devices of 16 GiB.
fn host(gpu_type: &str, gpus: usize) -> Host {
    let device = Device::new(gpu_type.into(), Some(Mib(16384)));
    Host::new(Cpus::whole(32), Mib(131_072), vec![device; gpus])
}

fn hosts(gpus: &[usize]) -> Vec<Host> {
    gpus.iter().map(|&gpus| host("t4", gpus)).collect()
}

fn needing(gpu: GpuNeed, ranks: u32) -> Request {
    Request::new(Demand { gpu, ..Demand::default() }, ranks)
}

fn whole(ranks: u32) -> Request {
    needing(GpuNeed::Whole, ranks)
}

fn share(milli: i64) -> Request {
    needing(GpuNeed::Share(Gpus::from_milli(milli)), 1)
}

fn settings(strategy: Strategy) -> Settings {
    Settings { strategy, ..Settings::default() }
}

/// Places and books one request.
fn start(placer: &mut Placer, hosts: &mut [Host], request: &Request) -> Result<Vec<Slot>, Misfit> {
    let slots = placer.place(hosts, std::slice::from_ref(request)).remove(0)?;
    request.book(hosts, &slots);
    Ok(slots)
}
