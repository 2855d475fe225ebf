//! The pools and the successor of a config, each from its request to its route back.

use std::net::IpAddr;

use ebbtide_manager::Config;
use ebbtide_proto::v1::Lease;
use ebbtide_slurm::SlurmJobId;

use super::route::{self, Probing};
use super::scheduling::Slurm;
use super::{Check, Finding, Verdict, probe, requests};

/// `leases` are those that are held.
pub async fn examine(
    slurm: &Slurm,
    config: &Config,
    leases: &[Lease],
    probing: &Probing<'_>,
) -> anyhow::Result<Vec<Finding>> {
    let (mut findings, mut manager, mut unprobed) = (Vec::new(), None, Vec::new());
    if let Some(successor) = &config.successor {
        let (finding, access) = requests::successor(slurm, successor).await;
        findings.push(finding);
        manager = access;
    }
    let interface = config.network.interface.as_deref();
    let is_loopback =
        |name: &&str| *name == "lo" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let loopback = interface.filter(is_loopback).filter(|_| !config.pools.is_empty());
    findings.extend(loopback.map(|name| {
        Check("Route").fault(
            format!("`network.interface` is {name}, which no leased node can reach"),
            "leave it out, or name an interface on the cluster's network",
        )
    }));
    for pool in &config.pools {
        let finding = requests::pool(slurm, pool, manager.as_ref()).await;
        let is_sound = finding.verdict == Verdict::Ok;
        findings.push(finding);
        if !is_sound || loopback.is_some() {
            continue;
        }
        // One lease stands for all. If it has just ended, a job of our own takes its place.
        let held = leases.iter().rfind(|it| it.pool == pool.name);
        if let Some(lease) = held
            && let Ok(seen) = probe::allocation(SlurmJobId(lease.id), probing.dir).await
        {
            findings.extend(seen.into_iter().map(|it| Finding {
                found: format!("{}: {}", pool.name, it.found),
                check: if it.check == "Network" { "Route" } else { it.check },
                ..it
            }));
        } else if probing.wait.is_zero() {
            findings.push(route::untested(pool, "it holds no lease"));
        } else {
            unprobed.push(pool);
        }
    }
    findings.extend(probing.examine(&unprobed).await?);
    Ok(findings)
}
