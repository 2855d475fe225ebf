//! Tokens for the dashboard's page. Any user of the node can take the port once the manager has
//! gone, and an open page goes on calling it. So a page's token is good for one manager alone.
//!
//! To outlast a restart, a page also holds the tokens of the next managers, each under that
//! manager's mark. It sends one only when it is shown the mark, which nobody else learns before
//! that manager has the port. Both are bound to the host and the port, so it is no use to relay
//! the mark of a manager that listens elsewhere.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ring::hmac;
use tonic::Status;

use super::Gate;
use crate::model::Digest;

/// More than the failed starts after which the supervisor gives up.
const MANAGERS_AHEAD: u64 = 32;

#[derive(Clone)]
pub struct PageTokens {
    pub host: String,
    pub address: SocketAddr,
    gate: Gate,
    key: hmac::Key,
    epoch: u64,
}

impl PageTokens {
    pub fn new(gate: &Gate, host: &str, address: SocketAddr, epoch: u64) -> Self {
        let key = gate.derive_key(&format!("the dashboard on {host} at {address}"));
        Self { host: host.into(), address, gate: gate.clone(), key, epoch }
    }

    /// This manager's. It is no secret.
    pub fn mark(&self) -> String {
        self.sign(self.epoch, &[])
    }

    /// It stands for the viewer's token with this digest, and is revoked with it.
    pub fn token(&self, viewer: &Digest) -> String {
        self.sign(self.epoch, viewer)
    }

    /// The tokens of this manager and the next ones, by their marks.
    pub fn ahead(&self, viewer: &Digest) -> BTreeMap<String, String> {
        let epochs = self.epoch..=self.epoch.saturating_add(MANAGERS_AHEAD);
        epochs.map(|epoch| (self.sign(epoch, &[]), self.sign(epoch, viewer))).collect()
    }

    /// The digest of the viewer's token that `secret` is or stands for.
    pub fn identify(&self, secret: &str) -> Result<Digest, Status> {
        let signature = hex::decode(secret).unwrap_or_default();
        self.gate.identify_viewer(secret, |viewer| {
            hmac::verify(&self.key, &message(self.epoch, viewer), &signature).is_ok()
        })
    }

    fn sign(&self, epoch: u64, viewer: &[u8]) -> String {
        hex::encode(hmac::sign(&self.key, &message(epoch, viewer)))
    }
}

fn message(epoch: u64, viewer: &[u8]) -> Vec<u8> {
    [&epoch.to_be_bytes(), viewer].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Role, digest};

    #[test]
    fn a_token_is_good_for_one_manager_in_one_place_while_its_viewer_is() {
        let (gate, viewer) = (Gate::new("key"), digest("viewer"));
        gate.admit(viewer.clone(), Role::Viewer);
        let manager = |host, port, epoch| {
            PageTokens::new(&gate, host, SocketAddr::from(([127, 0, 0, 1], port)), epoch)
        };
        let (first, next) = (manager("n1", 80, 1), manager("n1", 80, 2));
        let (token, ahead) = (first.token(&viewer), first.ahead(&viewer));
        assert_eq!(first.identify(&token).unwrap(), viewer);
        assert!(first.identify(&first.mark()).is_err() && gate.identify(&token).is_err());

        assert!(next.identify(&token).is_err());
        assert_eq!(next.identify(&ahead[&next.mark()]).unwrap(), viewer);
        for elsewhere in [manager("n2", 80, 2), manager("n1", 81, 2)] {
            assert!(!ahead.contains_key(&elsewhere.mark()));
            assert!(ahead.values().all(|token| elsewhere.identify(token).is_err()));
        }

        gate.revoke(&viewer);
        assert!(first.identify(&token).is_err());
    }
}
