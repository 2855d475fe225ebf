use itertools::Itertools;

use super::*;

fn pack() -> Placer {
    Placer::new(Settings::default())
}

fn nodes_of(slots: &[Slot]) -> Vec<usize> {
    slots.iter().map(|slot| slot.host).sorted().dedup().collect()
}

fn booked(hosts: &[Host]) -> Vec<f64> {
    hosts.iter().map(|host| host.booked_gpus().as_f64()).collect()
}

fn after(strategy: Strategy, mut hosts: Vec<Host>, requests: &[Request]) -> Vec<Host> {
    let mut placer = Placer::new(settings(strategy));
    for request in requests {
        start(&mut placer, &mut hosts, request).unwrap();
    }
    hosts
}

fn with_cpus(mut request: Request, cpus: u32) -> Request {
    request.demand.cpus = Cpus::whole(cpus);
    request
}

#[test]
fn ten_small_jobs_share_one_device_and_the_eleventh_takes_the_next() {
    let (mut hosts, mut placer) = (hosts(&[2, 2]), pack());
    let request = needing(GpuNeed::Memory(Mib(1600)), 1);
    let slots = (0..11).map(|_| start(&mut placer, &mut hosts, &request).unwrap()[0]).collect_vec();
    assert!(slots[..10].iter().all_equal());
    assert_eq!(slots[10], Slot { host: 0, device: Some(1) });
}

#[test]
fn a_small_cluster_fills_a_hole_rather_than_break_into_a_whole_device() {
    let hosts = after(Strategy::Pack, hosts(&[2]), &[share(500), share(300)]);
    assert_eq!(hosts[0].room_for(&Demand::default(), &"t4".into()), 1);
}

#[test]
fn pack_fills_one_node_first_and_balance_evens_the_load() {
    let requests = vec![whole(1); 3];
    assert_eq!(booked(&after(Strategy::Pack, hosts(&[4, 4, 4]), &requests)), [3.0, 0.0, 0.0]);
    assert_eq!(booked(&after(Strategy::Balance, hosts(&[4, 4, 4]), &requests)), [1.0, 1.0, 1.0]);
}

#[test]
fn round_robin_takes_turns_and_best_fit_takes_the_tightest() {
    let requests = vec![whole(1); 4];
    assert_eq!(booked(&after(Strategy::RoundRobin, hosts(&[4, 2, 3]), &requests)), [2.0, 1.0, 1.0]);
    assert_eq!(booked(&after(Strategy::BestFit, hosts(&[4, 2, 3]), &requests)), [0.0, 2.0, 2.0]);
}

#[test]
fn balance_keeps_a_node_empty_until_nothing_else_fits() {
    let empty = |jobs| {
        let hosts = after(Strategy::Balance, hosts(&[4; 12]), &vec![whole(1); jobs]);
        hosts.iter().filter(|host| host.is_empty()).count()
    };
    assert_eq!([empty(44), empty(45)], [1, 0]);
}

#[test]
fn balance_keeps_more_nodes_empty_where_large_jobs_have_been_common() {
    let empty_after = |earlier: Request| {
        let (mut hosts, mut placer) = (hosts(&[4; 12]), Placer::new(settings(Strategy::Balance)));
        for _ in 0..50 {
            placer.place(&hosts, &[earlier.clone(), whole(1), whole(1), whole(1), whole(1)]);
        }
        (0..12).for_each(|_| drop(start(&mut placer, &mut hosts, &whole(1))));
        hosts.iter().filter(|host| host.is_empty()).count()
    };
    assert_eq!([empty_after(whole(1)), empty_after(whole(4))], [1, 5]);
}

#[test]
fn a_job_without_a_gpu_leaves_alone_the_cpus_that_free_gpus_need() {
    let (mut hosts, mut placer) = (hosts(&[4, 1]), pack());
    placer.place(&hosts, &[with_cpus(whole(1), 8)]);
    let slots = start(&mut placer, &mut hosts, &with_cpus(needing(GpuNeed::None, 1), 16));
    assert_eq!(slots, Ok(vec![Slot { host: 1, device: None }]));
}

#[test]
fn the_genetic_algorithm_places_a_batch_that_no_greedy_order_does() {
    let requests = [440, 440, 320, 320, 240, 240].map(share);
    let placed =
        |mut placer: Placer| placer.place(&hosts(&[2]), &requests).iter().flatten().count();
    assert_eq!(placed(Placer::without_search(Settings::default())), 5);
    assert_eq!(placed(pack()), 6);
}

#[test]
fn a_growing_job_stays_on_its_node_but_off_its_devices() {
    let mut hosts = hosts(&[1, 2]);
    let held = vec![Slot { host: 1, device: Some(0) }];
    share(250).book(&mut hosts, &held);
    let slots = start(&mut pack(), &mut hosts, &Request { held, ..share(250) });
    assert_eq!(slots, Ok(vec![Slot { host: 1, device: Some(1) }]));
}

#[test]
fn a_job_that_spans_nodes_ends_on_the_tightest() {
    let slots = start(&mut pack(), &mut hosts(&[4, 8, 2, 1]), &whole(10)).unwrap();
    assert_eq!(nodes_of(&slots), [1, 2]);
}

#[test]
fn a_refusal_says_what_the_cluster_offers() {
    let mut cluster = vec![host("t4", 2), host("a100", 4)];
    whole(1).book(&mut cluster, &[Slot { host: 1, device: Some(0) }]);
    let of_type =
        |name: &str| Request::new(Demand { gpu_types: vec![name.into()], ..Demand::default() }, 1);
    let much_ram = Request::new(Demand { memory: Mib(200_000), ..Demand::default() }, 1);
    for (request, expected) in [
        (of_type("h100"), "no GPU is of type h100; the cluster offers a100, t4"),
        (
            needing(GpuNeed::Memory(Mib(20_000)), 1),
            "it needs 20000 MiB of GPU memory, but the largest suitable GPU has 16384 MiB",
        ),
        (
            with_cpus(whole(1), 48),
            "it needs 48 CPUs on one node, but the largest suitable node has 32",
        ),
        (
            much_ram,
            "it needs 200000 MiB of RAM on one node, but no node with enough CPUs has over 131072 MiB",
        ),
        (
            whole(5),
            "even when idle, the cluster has room for 4 of its 5 ranks on devices of one type",
        ),
        (whole(4), "the cluster now has room for 3 of its 4 ranks"),
    ] {
        assert_eq!(start(&mut pack(), &mut cluster, &request).unwrap_err().to_string(), expected);
    }
    assert_eq!(Misfit::permanent(&cluster, &whole(4)), None);
    assert_eq!(start(&mut pack(), &mut [], &whole(1)), Err(Misfit::NoGpus));
}

#[test]
fn a_device_of_unknown_memory_takes_shares_but_no_request_for_memory() {
    let mut hosts = hosts(&[1]);
    hosts[0].devices[0].memory = None;
    let misfit = start(&mut pack(), &mut hosts, &needing(GpuNeed::Memory(Mib(1)), 1));
    assert_eq!(misfit, Err(Misfit::GpuMemoryUnknown));
    assert!(start(&mut pack(), &mut hosts, &share(500)).is_ok());
}

#[test]
fn releasing_a_rank_undoes_its_booking() {
    let demand = Demand {
        gpu: GpuNeed::Memory(Mib(6144)),
        cpus: Cpus::whole(20),
        memory: Mib(9),
        ..Demand::default()
    };
    let mut node = host("t4", 2);
    node.book(&demand, Some(1));
    assert_eq!(node.room_for(&demand, &"t4".into()), 0);
    node.release(&demand, Some(1));
    assert_eq!(node, host("t4", 2));
}

#[test]
fn imbalance_counts_each_resource_by_its_weight() {
    let mut hosts = hosts(&[1, 1]);
    assert_eq!(imbalance(&hosts, Weights::default()), 0.0);
    hosts[0].book(&Demand { cpus: Cpus::whole(16), ..Demand::default() }, Some(0));
    assert_eq!(imbalance(&hosts, Weights::default()), 0.25 * 0.25 + 0.5 * 0.5);
    assert_eq!(imbalance(&hosts, "1,0,0".parse().unwrap()), 0.25);
}

#[test]
fn a_shrinking_job_gives_up_closed_hosts_and_then_those_that_come_free() {
    let mut hosts = hosts(&[4, 4, 4]);
    let slots = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0), (2, 1)];
    let slots = slots.map(|(host, device)| Slot { host, device: Some(device) });
    whole(7).book(&mut hosts, &slots);
    whole(1).book(&mut hosts, &[Slot { host: 2, device: Some(3) }]);
    assert_eq!(surplus(&hosts, &slots, 2), [3, 4]);
    assert_eq!(surplus(&hosts, &slots, 3), [2, 3, 4]);
    assert_eq!(surplus(&hosts, &slots, 9), [0, 1, 2, 3, 4, 5, 6]);
    hosts[2].open = false;
    assert_eq!(surplus(&hosts, &slots, 4), [3, 4, 5, 6]);
}
