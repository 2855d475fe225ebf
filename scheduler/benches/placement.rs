//! Placement on a generated cluster of 1,000 nodes.

use divan::Bencher;
use ebbtide_scheduler::placement::{Device, Host, Layout, Placer, Request, Settings, Strategy};
use ebbtide_scheduler::{Cpus, Demand, GpuNeed, Gpus, Mib};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

fn main() {
    divan::main();
}

/// 5,000 GPUs, on nodes that are short of CPUs and on nodes that have CPUs to spare.
fn cluster() -> Vec<Host> {
    let host = |index: usize| {
        let (gpu_type, gpus, cpus) =
            if index.is_multiple_of(2) { ("a100", 8, 96) } else { ("t4", 2, 64) };
        let device = Device::new(gpu_type.into(), Some(Mib(16384)));
        Host::new(Cpus::whole(cpus), Mib(512 * 1024), vec![device; gpus])
    };
    (0..1000).map(host).collect()
}

/// Shares, whole GPUs, a few large jobs and some without a GPU, at about 0.75 GPUs each.
fn mixed(count: usize) -> Vec<Request> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let request = |_| {
        let (gpu, ranks) = match random.random_range(0..200) {
            0 => (GpuNeed::Whole, 8),
            1..4 => (GpuNeed::Whole, 2),
            4..100 => (GpuNeed::Whole, 1),
            100..180 => (GpuNeed::Share(Gpus::from_milli(50 * random.random_range(2..18))), 1),
            _ => (GpuNeed::None, 1),
        };
        let cpus = Cpus::whole(4 * random.random_range(1..4) * ranks);
        let memory = Mib(16 * 1024 * random.random_range(1..4) * u64::from(ranks));
        let layout = Layout::OneNode { cpus, memory };
        Request { layout, ..Request::new(Demand { gpu, ..Demand::default() }, ranks) }
    };
    (0..count).map(request).collect()
}

fn fill(strategy: Strategy, requests: &[Request], batch: usize) -> (Placer, Vec<Host>) {
    let (mut placer, mut hosts) =
        (Placer::new(Settings { strategy, ..Settings::default() }), cluster());
    for requests in requests.chunks(batch) {
        for (request, slots) in requests.iter().zip(placer.place(&hosts, requests)) {
            request.book(&mut hosts, &slots.unwrap_or_default());
        }
    }
    (placer, hosts)
}

/// What the manager does at each start: jobs of these sizes, on a cluster that is half full.
#[divan::bench(args = [&[1][..], &[4, 2, 1, 1], &[64]])]
fn start_jobs(bencher: Bencher, sizes: &[u32]) {
    let whole = |&ranks: &u32| Request::new(Demand::default(), ranks);
    let running: Vec<_> = [1, 2, 1, 4, 1, 8].iter().cycle().take(900).map(whole).collect();
    let (mut placer, hosts) = fill(Strategy::Pack, &running, 64);
    let requests: Vec<_> = sizes.iter().map(whole).collect();
    bencher.bench_local(|| placer.place(&hosts, &requests));
}

/// 8,500 requests ask for about 130% of the GPUs.
#[divan::bench(args = Strategy::ALL, consts = [1, 64], sample_count = 1)]
fn overfill<const BATCH: usize>(bencher: Bencher, strategy: Strategy) {
    let requests = mixed(8500);
    bencher.bench_local(|| fill(strategy, &requests, BATCH));
}
