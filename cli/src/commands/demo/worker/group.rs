//! The workers of one generation, each connected to rank 0 over loopback.

use std::io;
use std::net::Ipv4Addr;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::manager::Manager;
use super::model::add;

const INVITATION: &str = "invitation";

pub enum Group {
    /// Rank 0, with a connection to each other rank.
    Hub(Vec<TcpStream>),
    Spoke(TcpStream),
}

impl Group {
    pub async fn form(
        manager: &Manager,
        generation: u64,
        rank: usize,
        ranks: usize,
    ) -> anyhow::Result<Self> {
        if rank > 0 {
            let invitation = manager.get(generation, INVITATION).await?;
            let (port, password) = invitation.split_first_chunk().context("no invitation")?;
            let mut hub =
                TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_be_bytes(*port))).await?;
            hub.set_nodelay(true)?;
            hub.write_all(password).await?;
            return Ok(Self::Spoke(hub));
        }
        // Other users of this machine can reach the port, but not the job's store.
        let password = crate::random::bytes()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port().to_be_bytes();
        manager.set(generation, INVITATION, [&port[..], &password].concat()).await?;
        let mut spokes = Vec::new();
        while spokes.len() < ranks - 1 {
            let (mut spoke, _) = listener.accept().await?;
            if spoke.read_u128().await.is_ok_and(|given| given.to_be_bytes() == password) {
                spoke.set_nodelay(true)?;
                spokes.push(spoke);
            }
        }
        Ok(Self::Hub(spokes))
    }

    /// Replaces `values` with their sum over all ranks.
    pub async fn sum(&mut self, values: &mut [f64]) -> io::Result<()> {
        match self {
            Self::Hub(spokes) => {
                let mut part = vec![0.0; values.len()];
                for spoke in spokes {
                    receive(spoke, &mut part).await?;
                    add(values, &part);
                }
            }
            Self::Spoke(hub) => send(hub, values).await?,
        }
        self.broadcast(values).await
    }

    /// Replaces `values` with those of rank 0.
    pub async fn broadcast(&mut self, values: &mut [f64]) -> io::Result<()> {
        match self {
            Self::Hub(spokes) => {
                for spoke in spokes {
                    send(spoke, values).await?;
                }
                Ok(())
            }
            Self::Spoke(hub) => receive(hub, values).await,
        }
    }
}

async fn send(peer: &mut TcpStream, values: &[f64]) -> io::Result<()> {
    peer.write_all(&values.iter().flat_map(|value| value.to_be_bytes()).collect::<Vec<_>>()).await
}

async fn receive(peer: &mut TcpStream, values: &mut [f64]) -> io::Result<()> {
    let mut bytes = vec![[0; 8]; values.len()];
    peer.read_exact(bytes.as_flattened_mut()).await?;
    values.iter_mut().zip(bytes).for_each(|(value, bytes)| *value = f64::from_be_bytes(bytes));
    Ok(())
}
