//! Tokens. Only their digests are stored.

use std::io;

use ebbtide_scheduler::{Instant, JobId};
use ring::digest;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Submitter,
    Staff,
    Viewer,
    Agent,
    Job(JobId),
}

#[derive(Clone)]
pub struct IssuedToken {
    pub name: String,
    pub role: Role,
    pub digest: Digest,
    pub issued_at: Instant,
}

pub type Digest = Vec<u8>;

pub fn digest(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Digest {
    digest::digest(&digest::SHA256, bytes.as_ref()).as_ref().into()
}

pub fn new_secret() -> io::Result<String> {
    let mut bytes = [0; 32];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| io::Error::other("no randomness is to be had"))?;
    Ok(hex::encode(bytes))
}
