//! Cost and CO2, worked out from stored energy and the signals as they now stand.

use std::collections::HashMap;
use std::sync::Arc;

use ebbtide_scheduler::energy::{Rates, Settings, Signals, Usage, UsageRow};
use ebbtide_scheduler::{Instant, Signal};

use super::{Layers, in_force};
use crate::config::Config;
use crate::store::{Document, Store, StoreError};

pub struct Pricing {
    /// The files' values, in their own time.
    pub(super) accepted: Signals,
    pub(super) config: Arc<Config>,
    pub(super) replay_began: Option<Instant>,
}

impl Pricing {
    /// As the last manager left it.
    pub async fn stored(store: &Store, config: Config) -> Result<Self, StoreError> {
        let replay: Option<(String, Instant)> = store.document(Document::Replay).await?;
        Ok(Self {
            accepted: Layers::load(store).await?.accepted().clone(),
            config: config.into(),
            replay_began: replay.map(|(_, began)| began),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn budget(&self) -> &Settings {
        &self.config.budget
    }

    /// The signals as they fall in `from..until`, perhaps with more of them.
    pub fn signals(&self, from: Instant, until: Instant) -> Signals {
        let config = &self.config.signals;
        match config.replay {
            Some(_) => in_force(self.accepted.clone(), config, from, self.replay_began).0,
            None => self.published(from, until),
        }
    }

    /// Rows that do not say when their energy was used keep the cost that they were booked with.
    pub fn price(&self, rows: &mut [UsageRow]) {
        let mut known = HashMap::new();
        for row in rows {
            let Some((from, until)) = row.during else { continue };
            let rates = || Rates::over(from, until, &self.published(from, until), self.budget());
            row.usage = row.usage.priced(*known.entry((from, until)).or_insert_with(rates));
        }
    }

    pub fn total(&self, mut rows: Vec<UsageRow>) -> Usage {
        self.price(&mut rows);
        rows.into_iter().map(|row| row.usage).sum()
    }

    /// The files' values over the tariff, in their own time.
    fn published(&self, from: Instant, until: Instant) -> Signals {
        let slice = |signal: &Option<Signal>| signal.as_ref().map(|it| it.slice(from, until));
        let mut price = slice(&self.accepted.price);
        if let Some(tariff) = &self.config.signals.tariff {
            let tariff = tariff.signal(from, until);
            price = price.and_then(|files| tariff.overlaid(&files).ok()).or(Some(tariff));
        }
        Signals { price, carbon: slice(&self.accepted.carbon) }
    }
}
