//! The agents' open streams.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ebbtide_proto::v1::{Device, Orders};
use ebbtide_scheduler::NodeName;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Links(Arc<Mutex<HashMap<NodeName, Link>>>);

pub(super) struct Link {
    /// Only the latest orders matter, so a slow agent holds nothing up.
    pub orders: watch::Sender<Orders>,
    /// As last reported, with what only people need: models, utilization, reasons.
    pub devices: Vec<Device>,
}

impl Links {
    pub(super) fn lock(&self) -> MutexGuard<'_, HashMap<NodeName, Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn devices(&self, node: &NodeName) -> Vec<Device> {
        self.lock().get(node).map(|link| link.devices.clone()).unwrap_or_default()
    }

    /// Returns once the node's agent has hung up.
    pub async fn closed(&self, node: &NodeName) {
        let orders = self.lock().get(node).map(|link| link.orders.clone());
        if let Some(orders) = orders {
            orders.closed().await;
        }
    }
}
