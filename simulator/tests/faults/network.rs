//! Messages, and how badly they travel.

use std::collections::BTreeMap;

use ebbtide_scheduler::cluster::{Event, Generation, Worker, WorkerId};
use ebbtide_scheduler::{Instant, Span};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

const LATEST_MS: i64 = 20_000;

#[derive(Clone, Debug)]
pub enum Message {
    ToManager(Box<Event>),
    Orders(Orders),
    Generation(WorkerId, Generation),
}

#[derive(Clone, Debug)]
pub struct Orders {
    pub incarnation: u64,
    /// The manager's epoch, and a sequence within it.
    pub stamp: (u64, u64),
    /// The sequence of the latest report that the manager has.
    pub last_report: u64,
    /// Each with whether the manager has seen it reported.
    pub workers: Vec<(Worker, bool)>,
}

/// One link between the manager and each node.
pub struct Network {
    pub stormy: bool,
    pub cut_until: Vec<Instant>,
    in_flight: BTreeMap<(Instant, u64), (usize, Message)>,
    sent: u64,
    random: ChaCha8Rng,
}

impl Network {
    pub fn new(nodes: usize, seed: u64) -> Self {
        Self {
            stormy: true,
            cut_until: vec![Instant::DAWN; nodes],
            in_flight: BTreeMap::new(),
            sent: 0,
            random: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    pub fn is_cut(&self, now: Instant, node: usize) -> bool {
        now < self.cut_until[node]
    }

    pub fn tell_manager(&mut self, now: Instant, node: usize, event: Event) {
        self.send(now, node, Message::ToManager(Box::new(event)));
    }

    pub fn send(&mut self, now: Instant, node: usize, message: Message) {
        if self.is_cut(now, node) || self.mishap() {
            return;
        }
        let repeat = self.mishap().then(|| message.clone());
        for copy in [message].into_iter().chain(repeat) {
            let longest = if self.mishap() { LATEST_MS } else { 20 };
            let arrival = now + Span::from_millis(self.random.random_range(1..=longest));
            self.sent += 1;
            self.in_flight.insert((arrival, self.sent), (node, copy));
        }
    }

    pub fn next_arrival(&self) -> Instant {
        self.in_flight.first_key_value().map_or(Instant::NEVER, |((arrival, _), _)| *arrival)
    }

    pub fn receive(&mut self, now: Instant) -> Option<(usize, Message)> {
        self.in_flight.first_entry().filter(|next| next.key().0 <= now).map(|next| next.remove())
    }

    fn mishap(&mut self) -> bool {
        self.stormy && self.random.random_bool(0.15)
    }
}
