//! The book on a virtual clock.

use std::time::{Duration, SystemTime};

use ebbtide_scheduler::cluster::{self, LeaseNeed, LeasePool, LeaseStage};
use ebbtide_scheduler::{Instant, JobId, Span};
use ebbtide_slurm::{QueuedJob, SlurmError};
use itertools::Itertools;

use super::*;

const T0: Instant = Instant::from_secs(1_000_000);

fn config(name: &str) -> Pool {
    let keys = "gpu_type = 'a100'\ngpus = 2\ntime_limit = '12h'\nmost_nodes = 9";
    toml::from_str(&format!("name = '{name}'\n{keys}")).unwrap()
}

fn book() -> Book {
    let mut book = Book::new("us-".into(), Some(1), Default::default(), Vec::new());
    book.configure(&[config("p"), config("q")]);
    book
}

fn pool(book: &Book) -> LeasePool {
    book.supply(&Default::default(), &[]).pools.remove(0)
}

fn need(pool: &str, nodes: u32) -> LeaseNeed {
    let (least_time, ample_time) = (Span::from_mins(50), Span::from_hours(12));
    let (pool, resources) = (pool.into(), cluster::Resources::default());
    LeaseNeed { pool, job: JobId(1), nodes, resources, least_time, ample_time }
}

fn ask(book: &Book, now: Instant, needs: &[LeaseNeed]) -> Vec<Lease> {
    let agent = AgentCommand { argv: Vec::new(), logs: "logs".into(), slurm: Default::default() };
    let lease = |call| if let Call::Submit { lease, .. } = call { Some(*lease) } else { None };
    book.submissions(now, needs, &agent).into_iter().filter_map(lease).collect()
}

fn with_lease(nodes: u32) -> Book {
    let mut book = book();
    let lease = ask(&book, T0, &[need("p", nodes)]).remove(0);
    book.submitted(Lease { id: 7, ..lease });
    book
}

fn pending(id: u32, name: &str, reason: &str) -> QueuedJob {
    QueuedJob {
        id: ebbtide_slurm::SlurmJobId(id),
        name: name.into(),
        state: "PENDING".into(),
        reason: Some(reason.into()),
        submitted: None,
        start: None,
        end: None,
        time_limit: Some(Duration::from_hours(12)),
        node_count: 1,
        nodes: Vec::new(),
    }
}

fn time(instant: Instant) -> Option<SystemTime> {
    Some(SystemTime::UNIX_EPOCH + Duration::from(instant - Instant::EPOCH))
}

#[test]
fn no_fault_makes_more_than_five_submissions_in_ten_minutes_for_one_job() {
    type Fault = fn(&mut Book, Instant, Lease);
    let refused: Fault = |book, now, lease| {
        book.refused(now, &lease, &SlurmError::Refused { tool: "sbatch", message: "no".into() });
    };
    let vanishes: Fault = |book, now, lease| {
        book.submitted(lease);
        book.reconcile(now, &[]);
    };
    let is_taken_away: Fault = |book, now, lease| {
        book.submitted(Lease { stage: Stage::Held, has_run_work: true, ..lease });
        book.reconcile(now, &[]);
    };
    let is_never_used: Fault = |book, now, lease| {
        let id = lease.id;
        book.submitted(lease);
        book.release(now, id);
        book.reconcile(now, &[]);
    };
    for fault in [refused, vanishes, is_taken_away, is_never_used] {
        let (mut book, mut times) = (book(), Vec::new());
        for now in (0..3600).map(|round| T0 + ROUND * f64::from(round)) {
            book.observe(now, &[]);
            let pools = book.supply(&Default::default(), &[]).pools;
            let open = pools.iter().find(|pool| pool.paused_until <= now);
            let needs = open.iter().flat_map(|pool| [(); 2].map(|()| need(&pool.name, 1)));
            for lease in ask(&book, now, &needs.collect_vec()) {
                times.push(now);
                fault(&mut book, now, Lease { id: 1 + times.len() as u32, ..lease });
            }
        }
        assert!(times.len() > 12, "it never gives up");
        assert!(times.windows(6).all(|six| six[5] - six[0] >= Span::from_mins(10)));
    }
}

#[test]
fn jobs_that_were_never_recorded_are_found_by_their_names() {
    let mut book = book();
    let running = |id, start| QueuedJob {
        state: "RUNNING".into(),
        submitted: time(start),
        start: time(start),
        nodes: vec!["c1".into()],
        ..pending(id, "us-+next", "")
    };
    let (predecessor, own) = (running(0, T0 - Span::from_hours(1)), running(1, T0));
    let others = [(6, "us-+next"), (7, "us-p"), (8, "them-p")].map(|(id, it)| pending(id, it, ""));
    book.reconcile(T0, &[&[predecessor, own], &others[..]].concat());
    assert_eq!(book.leases.keys().collect_vec(), [&6, &7]);
    assert_eq!(book.successor().map(|it| it.id), Some(6));
}

#[test]
fn a_new_lease_is_not_expected_before_the_one_that_waits_ahead_of_it() {
    let (mut book, estimate) = (with_lease(1), T0 + Span::from_hours(3));
    book.reconcile(T0, &[QueuedJob { start: time(estimate), ..pending(7, "us-p", "Priority") }]);
    let LeaseStage::Awaited { due, .. } = pool(&book).leases[0].stage else { panic!() };
    assert!((estimate..estimate + Span::from_mins(1)).contains(&due));
    assert_eq!(pool(&book).earliest_start, due);
}

#[test]
fn a_held_lease_blocks_its_pool_until_it_is_released() {
    let mut book = with_lease(1);
    book.reconcile(T0, &[pending(7, "us-p", "JobHeldAdmin")]);
    assert_eq!(pool(&book).paused_until, Instant::NEVER);
    assert!(book.warnings()[0].contains("scontrol release"));
    book.reconcile(T0, &[pending(7, "us-p", "Priority")]);
    assert!(pool(&book).paused_until <= T0 && book.warnings().is_empty());
}

#[test]
fn where_a_job_may_have_one_node_the_pool_goes_on_with_single_ones() {
    let mut book = with_lease(2);
    book.reconcile(T0, &[pending(7, "us-p", "PartitionNodeLimit")]);
    let pool = pool(&book);
    assert!(!pool.allows_gangs && pool.paused_until <= T0);
    assert_eq!(pool.leases[0].stage, LeaseStage::Ending);
}

#[test]
fn a_lease_that_maintenance_holds_back_is_shortened_no_further_than_the_work_allows() {
    let mut book = with_lease(1);
    book.reconcile(T0, &[pending(7, "us-p", "ReqNodeNotAvail, Reserved for maintenance")]);
    let minutes = std::iter::from_fn(|| match book.shortenings().pop()? {
        Call::LowerTimeMin { time_min, .. } => Some(time_min.secs() / 60.0),
        _ => None,
    });
    assert_eq!(minutes.collect_vec(), [360.0, 180.0, 90.0, 50.0]);
}

#[test]
fn the_leases_of_a_pool_that_leaves_the_config_are_given_back() {
    let mut book = with_lease(1);
    book.configure(&[]);
    assert_eq!((pool(&book).most_nodes, &pool(&book).leases[0].stage), (0, &LeaseStage::Ending));
}

#[test]
fn a_lease_that_runs_without_an_agent_is_given_up() {
    let mut book = with_lease(1);
    let (state, nodes) = ("RUNNING".into(), vec!["n1".into()]);
    book.reconcile(T0, &[QueuedJob { state, nodes, reason: None, ..pending(7, "us-p", "") }]);
    book.observe(T0 + Span::from_mins(1), &[]);
    assert_eq!(book.warnings(), [""; 0]);
    book.observe(T0 + Span::from_mins(2), &[]);
    assert!(book.warnings()[0].contains("no agent has attached on n1"));
    assert_eq!(pool(&book).leases[0].stage, LeaseStage::Ending);
}

#[test]
fn only_a_refusal_that_is_about_size_makes_a_pool_ask_for_less() {
    for (message, allows_gangs) in
        [("QOSMaxSubmitJobPerUserLimit", true), ("Node count specification invalid", false)]
    {
        let mut book = book();
        let gang = ask(&book, T0, &[need("p", 2)]).remove(0);
        book.refused(T0, &gang, &SlurmError::Refused { tool: "sbatch", message: message.into() });
        assert_eq!(pool(&book).allows_gangs, allows_gangs);
    }
}

#[test]
fn a_limit_on_the_user_is_a_fault_once_no_other_job_is_left_to_end() {
    let queue = [pending(7, "us-p", "QOSMaxGRESPerUser")];
    let other = QueuedJob { state: "RUNNING".into(), ..pending(3, "by-hand", "") };
    let after_listings = |nodes, queue: &[QueuedJob]| {
        let mut book = with_lease(nodes);
        book.reconcile(T0, queue);
        book.reconcile(T0 + Span::from_mins(2), queue);
        (pool(&book).paused_until == Instant::NEVER, pool(&book).most_nodes)
    };
    assert_eq!(after_listings(1, &[queue[0].clone(), other]), (false, 9));
    assert_eq!(after_listings(1, &queue), (true, 9));
    assert_eq!(after_listings(4, &queue), (false, 3));
}

#[test]
fn a_lease_that_one_listing_left_out_is_taken_back() {
    let mut book = with_lease(1);
    book.reconcile(T0, &[]);
    book.reconcile(T0, &[pending(7, "us-p", "Priority")]);
    assert!(book.leases[&7].is_wanted());
}
