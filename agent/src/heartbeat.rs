//! Contact with the manager: the settings in its latest orders, and when their grace period ends.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ebbtide_proto::v1::Orders;
use tokio::time::Instant;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_millis(20);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// Contact counts as lost once this many reports have gone unanswered.
const UNANSWERED_REPORTS: u32 = 3;
const MAX_REPORT_TIMES: usize = 1024;

pub struct Heartbeat {
    version: (u64, u64),
    grace: Duration,
    pub interval: Duration,
    pub power_limits: BTreeMap<String, f64>,
    /// When the last report that the manager is known to have was made. Orders can be held up on
    /// their way, so their own arrival proves no contact.
    last_contact: Instant,
    /// When a handover was last seen to be under way. No grace runs out during one.
    last_handover: Option<Instant>,
    reports: u64,
    /// When the latest reports were made, newest first.
    report_times: VecDeque<Instant>,
}

impl Heartbeat {
    pub fn new() -> Self {
        Self {
            version: (0, 0),
            grace: Duration::MAX,
            interval: DEFAULT_INTERVAL,
            power_limits: BTreeMap::new(),
            last_contact: Instant::now(),
            last_handover: None,
            reports: 0,
            report_times: VecDeque::new(),
        }
    }

    /// Returns the sequence number for a report that is made now.
    pub fn note_report(&mut self) -> u64 {
        self.report_times.push_front(Instant::now());
        self.report_times.truncate(MAX_REPORT_TIMES);
        self.reports += 1;
        self.reports
    }

    /// Returns whether the orders are to be applied: neither stale nor past their grace.
    pub fn accept(&mut self, orders: &Orders) -> bool {
        if (orders.epoch, orders.sequence) < self.version {
            return false;
        }
        let duration = |given: Option<prost_types::Duration>| Duration::try_from(given?).ok();
        self.version = (orders.epoch, orders.sequence);
        self.grace = duration(orders.grace).unwrap_or(Duration::MAX);
        self.interval = duration(orders.report_interval)
            .unwrap_or(DEFAULT_INTERVAL)
            .clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.power_limits.clone_from(&orders.power_limits);
        let age = self.reports.checked_sub(orders.last_report);
        if let Some(&made) = age.and_then(|age| self.report_times.get(age.try_into().ok()?)) {
            self.last_contact = made;
        }
        !self.grace_is_over()
    }

    pub fn note_handover(&mut self, seen_at: Instant) {
        self.last_handover = Some(seen_at);
    }

    pub fn grace_is_over(&self) -> bool {
        self.grace_ends_at().is_some_and(|end| end <= Instant::now())
    }

    /// `None` before any orders.
    pub fn grace_ends_at(&self) -> Option<Instant> {
        let since = self.last_handover.map_or(self.last_contact, |at| at.max(self.last_contact));
        since.checked_add(self.grace)
    }

    pub fn has_timed_out(&self) -> bool {
        self.last_contact.elapsed() >= self.interval * UNANSWERED_REPORTS
    }
}
