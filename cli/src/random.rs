//! Bytes that nobody can guess.

use anyhow::Context;
use ring::rand::{SystemRandom, generate};

pub fn bytes() -> anyhow::Result<[u8; 16]> {
    Ok(generate(&SystemRandom::new()).ok().context("the system gives no random numbers")?.expose())
}
