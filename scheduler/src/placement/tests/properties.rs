//! Properties of placement on random clusters, checked without its own code for what fits.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use itertools::Itertools;
use proptest::collection::vec;
use proptest::prelude::{Just, ProptestConfig, prop_oneof, proptest};
use proptest::sample::select;
use proptest::strategy::Strategy as Generator;
use proptest::test_runner::RngSeed;

use super::*;
use crate::placement::batch::Score;

type Answers = Vec<Result<Vec<Slot>, Misfit>>;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    }
}

/// With devices of mixed types, some of them lost or partly booked, and now and then closed.
fn any_host(devices: RangeInclusive<usize>) -> impl Generator<Value = Host> {
    let kinds = select(vec![("t4", 16384), ("t4", 16384), ("t4", 16384), ("a100", 40960)]);
    let device = (kinds, 0..10, select(vec![0, 0, 0, 300, 600, 1000]));
    (vec(device, devices), 4..24_u32, 4..24_u64, 0..10).prop_map(|(devices, cpus, gib, open)| {
        let new =
            |&((name, mib), ..): &((&str, u64), _, _)| Device::new(name.into(), Some(Mib(mib)));
        let mut host =
            Host::new(Cpus::whole(cpus), Mib(gib * 1024), devices.iter().map(new).collect());
        for (index, (_, usable, booked)) in devices.into_iter().enumerate() {
            host.devices[index].usable = usable > 0;
            if booked > 0 {
                host.book(&share(booked).demand, Some(index));
            }
        }
        host.open = open > 0;
        host
    })
}

fn any_request(max_ranks: u32, may_span: bool) -> impl Generator<Value = Request> {
    let gpu = prop_oneof![
        3 => Just(GpuNeed::Whole),
        3 => (1..10_i64).prop_map(|tenths| GpuNeed::Share(Gpus::from_milli(tenths * 100))),
        1 => (1..24_u64).prop_map(|gib| GpuNeed::Memory(Mib(gib * 1024))),
        1 => Just(GpuNeed::None),
    ];
    let gpu_types = select(vec![vec![], vec![], vec![], vec!["t4".into()], vec!["a100".into()]]);
    let parts =
        (gpu, gpu_types, 1..=max_ranks, 1..6_u32, 0..6_u64, 0..3, select(vec![false, may_span]));
    parts.prop_map(|(gpu, gpu_types, ranks, cpus, gib, priority, spans)| {
        let demand = Demand {
            gpu,
            cpus: Cpus::whole(cpus),
            memory: Mib(gib * 1024),
            gpu_types,
            one_node: false,
        };
        let one_node = Layout::OneNode { cpus: Cpus::from_milli(333), memory: Mib(7) };
        let layout = if spans { Layout::AnyNodes } else { one_node };
        Request { priority, layout, ..Request::new(demand, ranks) }
    })
}

fn any_case() -> impl Generator<Value = (Vec<Host>, Vec<Request>)> {
    let host = prop_oneof![any_host(0..=4), any_sliced_host()];
    (vec(host, 1..6), vec(any_request(3, true), 1..9))
}

/// With some of the devices being slices of two GPUs.
fn any_sliced_host() -> impl Generator<Value = Host> {
    let parents = vec(select(vec![None, Some(0), Some(0), Some(1)]), 5);
    (any_host(0..=5), parents).prop_map(|(mut host, parents)| {
        host.devices.iter_mut().zip(parents).for_each(|(device, parent)| device.parent = parent);
        host
    })
}

fn searching() -> impl Generator<Value = Settings> {
    (select(vec![Strategy::Pack, Strategy::Balance]), 0..100_u64)
        .prop_map(|(strategy, seed)| Settings { strategy, seed, ..Settings::default() })
}

/// The hosts with `slots` booked, if the request may have them.
fn try_booking(hosts: &[Host], request: &Request, slots: &[Slot]) -> Option<Vec<Host>> {
    let mut hosts = hosts.to_vec();
    request.book(&mut hosts, slots);
    let device = |slot: &Slot| Some(&hosts[slot.host].devices[slot.device?]);
    let holds = |slot: &Slot| {
        let (host, demand) = (&hosts[slot.host], &request.demand);
        let suits = |d: &Device| {
            d.usable && demand.allows(&d.gpu_type) && demand.gpu.share_of(d.memory).is_some()
        };
        host.open
            && host.booked_cpus() <= host.cpus
            && host.booked_memory() <= host.memory
            && device(slot).is_some() == request.needs_gpu()
            && device(slot).is_none_or(|device| suits(device) && device.booked() <= Gpus::ONE)
    };
    let allowed = slots.len() == request.ranks as usize
        && slots.iter().all(holds)
        && slots.iter().filter(|slot| slot.device.is_some()).all_unique()
        && slots.iter().filter_map(|slot| Some((slot.host, device(slot)?.parent?))).all_unique()
        && slots.iter().filter_map(device).map(|device| &device.gpu_type).all_equal()
        && (request.layout == Layout::AnyNodes || slots.iter().map(|slot| slot.host).all_equal());
    allowed.then_some(hosts)
}

/// Every placement of `request`, with the hosts as it leaves them.
fn all_placements(hosts: &[Host], request: &Request) -> Vec<(Vec<Slot>, Vec<Host>)> {
    let slots_of = |(host, node): (usize, &Host)| match request.demand.gpu {
        GpuNeed::None => vec![Slot { host, device: None }],
        _ => (0..node.devices.len()).map(|index| Slot { host, device: Some(index) }).collect(),
    };
    let slots = hosts.iter().enumerate().flat_map(slots_of);
    let choices = slots.combinations_with_replacement(request.ranks as usize);
    choices.filter_map(|slots| try_booking(hosts, request, &slots).map(|h| (slots, h))).collect()
}

fn booked_for(
    hosts: &[Host],
    requests: &[Request],
    answers: &Answers,
    least_priority: i32,
) -> Vec<Host> {
    let placed = requests.iter().zip(answers).filter(|(r, _)| r.priority >= least_priority);
    placed.fold(hosts.to_vec(), |hosts, (request, answer)| match answer {
        Ok(slots) => try_booking(&hosts, request, slots).expect("the slots are allowed"),
        Err(_) => hosts,
    })
}

/// `placer` has just placed `requests`.
fn score(placer: &Placer, before: &[Host], requests: &[Request], answers: &Answers) -> Score {
    let turned_away_at = |priority| {
        let refused =
            requests.iter().zip(answers).filter(|(r, a)| r.priority == priority && a.is_err());
        (refused.clone().map(|(request, _)| request.gpus(before)).sum(), refused.count() as u32)
    };
    let nodes = answers.iter().flatten().map(|slots| slots.iter().unique_by(|s| s.host).count());
    let (pricing, after) = (placer.pricing(before), booked_for(before, requests, answers, 0));
    let changed = before.iter().zip(&after).enumerate().filter(|(_, (old, new))| old != new);
    let prices = changed
        .map(|(i, (old, new))| pricing.of_change(i, old, pricing.spare(old), pricing.spare(new)));
    Score {
        turned_away: [2, 1, 0].map(turned_away_at).into(),
        nodes: nodes.sum(),
        price: prices.sum(),
    }
}

fn every_outcome(hosts: &[Host], requests: &[Request]) -> Vec<Answers> {
    let Some((last, others)) = requests.split_last() else { return vec![vec![]] };
    let refused = (Err(Misfit::NoGpus), hosts.to_vec());
    let placements =
        all_placements(hosts, last).into_iter().map(|(slots, hosts)| (Ok(slots), hosts));
    let outcomes = placements.chain([refused]).flat_map(|(answer, hosts)| {
        every_outcome(&hosts, others).into_iter().update(move |rest| rest.push(answer.clone()))
    });
    outcomes.collect()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn no_device_or_node_is_overbooked_and_no_request_is_refused_for_a_lower_priority(
        (hosts, requests) in any_case(),
        strategy in select(Strategy::ALL.to_vec()),
    ) {
        let answers = Placer::new(settings(strategy)).place(&hosts, &requests);
        booked_for(&hosts, &requests, &answers, 0);
        for (request, _) in requests.iter().zip(&answers).filter(|(_, answer)| answer.is_err()) {
            let without_lower = booked_for(&hosts, &requests, &answers, request.priority);
            assert_eq!(all_placements(&without_lower, request).len(), 0, "{request:?} would fit");
        }
    }

    #[test]
    fn the_genetic_algorithm_is_never_worse_than_its_seeds(
        (hosts, requests) in any_case(),
        settings in searching(),
    ) {
        let [evolved, seed] = [Placer::new(settings), Placer::without_search(settings)].map(|mut placer| {
            let answers = placer.place(&hosts, &requests);
            score(&placer, &hosts, &requests, &answers)
        });
        assert!(evolved <= seed, "{evolved:?} is worse than {seed:?}");
    }

    #[test]
    fn the_genetic_algorithm_equals_brute_force_on_tiny_cases(
        hosts in vec(any_host(1..=2), 2..=3),
        requests in vec(any_request(2, false), 2..=4),
        settings in searching(),
    ) {
        let mut placer = Placer::new(settings);
        let answers = placer.place(&hosts, &requests);
        let score = |answers: &Answers| score(&placer, &hosts, &requests, answers);
        assert_eq!(Some(score(&answers)), every_outcome(&hosts, &requests).iter().map(score).min());
    }

    #[test]
    fn the_same_seed_gives_the_same_placement((hosts, requests) in any_case(), settings in searching()) {
        let place = || Placer::new(settings).place(&hosts, &requests);
        assert_eq!(place(), place());
    }

    #[test]
    fn a_job_spans_as_few_nodes_as_it_can(
        sizes in vec(1..9_usize, 1..12),
        ranks in 1..40_u32,
        strategy in select(Strategy::ALL.to_vec()),
    ) {
        let answer = start(&mut Placer::new(settings(strategy)), &mut hosts(&sizes), &whole(ranks));
        let sizes = sizes.into_iter().sorted_by_key(|&size| Reverse(size)).collect_vec();
        let fewest = (1..=sizes.len()).find(|&n| sizes[..n].iter().sum::<usize>() >= ranks as usize);
        assert_eq!(answer.ok().map(|slots| slots.iter().unique_by(|slot| slot.host).count()), fewest);
    }

    #[test]
    fn jobs_that_may_span_nodes_all_start_if_there_are_enough_devices(
        sizes in vec(1..9_usize, 1..8),
        jobs in vec(1..10_u32, 1..6),
        settings in searching(),
    ) {
        let requests = jobs.iter().map(|&ranks| whole(ranks)).collect_vec();
        let answers = Placer::new(settings).place(&hosts(&sizes), &requests);
        let enough = jobs.iter().sum::<u32>() as usize <= sizes.iter().sum();
        assert_eq!(answers.iter().all(Result::is_ok), enough);
    }
}

#[test]
fn a_batch_too_large_to_search_at_once_still_goes_by_priority() {
    let requests = (0..600).map(|n| Request { priority: n % 2, ..whole(1) }).collect_vec();
    let hosts = hosts(&[4; 75]);
    let answers = Placer::without_search(Settings::default()).place(&hosts, &requests);
    booked_for(&hosts, &requests, &answers, 0);
    assert!(requests.iter().zip(&answers).all(|(r, answer)| answer.is_ok() == (r.priority == 1)));
}
