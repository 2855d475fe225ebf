//! Testing the route from a pool's node back to the manager, with a job of a few seconds.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::Context;
use ebbtide_manager::config::Pool;
use ebbtide_proto::StateDir;
use ebbtide_slurm::{LeaseRequest, Obstacle, Phase, QueuedJob, Resources, Site, SlurmJobId};
use itertools::{Itertools, chain};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use super::probe::Sighting;
use super::{Check, Finding};
use crate::{failure, output, random, service, time};

const CHECK: Check = Check("Route");
const TIME_LIMIT: Duration = Duration::from_mins(1);
/// For a job that has started. It outlasts a connection's timeout.
const RUN_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_POLL: Duration = Duration::from_millis(500);
const LONGEST_POLL: Duration = Duration::from_secs(5);
const MEMORY_MIB: u64 = 256;

struct Probe<'a> {
    pool: &'a Pool,
    id: SlurmJobId,
    output: NamedTempFile,
    listed: Option<QueuedJob>,
}

pub struct Probing<'a> {
    pub site: &'a Site,
    pub dir: &'a StateDir,
    pub has_manager: bool,
    pub wait: Duration,
}

impl Probing<'_> {
    /// Leaves no job in the queue. The error is an interruption.
    pub async fn examine(&self, pools: &[&Pool]) -> anyhow::Result<Vec<Finding>> {
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let stop = service::stop_signals()?;
        // By this name it also finds a job whose sbatch was interrupted.
        let name = format!("ebbtide-doctor-{}", hex::encode(random::bytes()?));
        let findings = stop.run_until_cancelled(self.probe(&name, pools)).await;
        // A second Ctrl-C also reaches scancel, and `timeout` always sends two.
        let cancel = async || ebbtide_slurm::cancel(&name, &[]).await;
        if cancel().await.is_err()
            && let Err(error) = cancel().await
        {
            output::warn(format_args!("{error}\nRun `scancel --name={name}`."));
        }
        findings.context("interrupted")
    }

    async fn probe(&self, name: &str, pools: &[&Pool]) -> Vec<Finding> {
        let (mut probes, mut findings) = (Vec::new(), Vec::new());
        for pool in pools {
            match self.submit(name, pool).await {
                Ok(probe) => probes.push(probe),
                Err(error) => findings.push(untested(pool, &failure::describe(&error))),
            }
        }
        let (began, mut poll) = (Instant::now(), FIRST_POLL);
        let is_awaited = |probe: &Probe| match probe.phase() {
            Phase::Pending if probe.remedy().is_some() => false,
            Phase::Pending | Phase::Booting => began.elapsed() < self.wait,
            Phase::Running => began.elapsed() < self.wait + RUN_TIMEOUT,
            Phase::Completing | Phase::Ended => false,
        };
        while probes.iter().any(is_awaited) {
            sleep(poll).await;
            poll = (poll * 2).min(LONGEST_POLL);
            for job in ebbtide_slurm::queue().await.unwrap_or_default() {
                if let Some(probe) = probes.iter_mut().find(|probe| probe.id == job.id) {
                    probe.listed = Some(job);
                }
            }
        }
        chain(findings, probes.iter().map(|probe| self.judge(probe))).collect()
    }

    async fn submit<'a>(&self, name: &str, pool: &'a Pool) -> anyhow::Result<Probe<'a>> {
        let dir = self.dir.path();
        let existing = dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir);
        let output = NamedTempFile::with_prefix_in(".ebbtide-doctor-", existing)?;
        let offer = pool.offer(self.site);
        let usual = pool.request(offer.as_ref());
        let memory_mib = usual.resources.memory_mib.map(|mib| mib.min(MEMORY_MIB));
        let resources = Resources { cpus: Some(1), memory_mib };
        let request = LeaseRequest { gpus: 1, resources, ..usual };
        let word = |path: &Path| output::quoted(&path.to_string_lossy());
        let own = [
            "--no-requeue".into(),
            format!("--time={}", TIME_LIMIT.as_secs() / 60),
            "--time-min=1".into(),
            // So Slurm drops the job even if this process is killed.
            format!("--deadline=now+{}", (self.wait + TIME_LIMIT * 2).as_secs()),
            format!("--output={}", output.path().to_string_lossy().replace('%', "%%")),
            format!("--wrap={} doctor-probe --dir {}", word(&env::current_exe()?), word(dir)),
        ];
        let id = ebbtide_slurm::submit(name, &chain(request.options(), own).collect_vec()).await?;
        Ok(Probe { pool, id, output, listed: None })
    }

    fn judge(&self, probe: &Probe) -> Finding {
        let (pool, name) = (probe.pool, &probe.pool.name);
        let Some(job) = &probe.listed else { return untested(pool, "Slurm did not list its job") };
        let (node, reason) = (job.nodes.join(", "), job.reason.as_deref().unwrap_or("its turn"));
        let text = fs::read(probe.output.path()).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        if let Some(sighting) = Sighting::all_in(&text).pop() {
            return match sighting.flaw().filter(|_| self.has_manager) {
                Some((found, remedy)) => CHECK.fault(format!("{name}: {found}"), remedy),
                None if self.has_manager => {
                    CHECK.ok(format!("{name}: the manager answers on {node}"))
                }
                None => CHECK.ok(format!("{name}: {node} sees this program and the state folder")),
            };
        }
        let wait = time::rough(self.wait.into());
        match (probe.phase(), probe.remedy(), text.lines().last()) {
            (Phase::Pending, Some(remedy), _) => {
                CHECK.fault(format!("{name}: even a small job is held back by {reason}"), remedy)
            }
            (Phase::Pending, ..) => {
                untested(pool, &format!("after {wait}, a job waited on {reason}"))
            }
            (Phase::Booting, ..) => {
                untested(pool, &format!("after {wait}, {node} was powering up"))
            }
            _ if job.state != "FAILED" && job.state != "COMPLETED" => {
                untested(pool, &format!("its job was {} and had not reported", job.state))
            }
            (.., Some(last)) => CHECK.fault(
                format!("{name}: {node} cannot run this program: {}", output::plain(last)),
                "install `ebbtide` in a folder that the nodes share, built for their system",
            ),
            (.., None) => CHECK.fault(
                format!("{name}: {node} does not see the state folder"),
                "choose a shared one with --dir or EBBTIDE_DIR",
            ),
        }
    }
}

impl Probe<'_> {
    fn phase(&self) -> Phase {
        self.listed.as_ref().map_or(Phase::Pending, |job| Phase::of(&job.state))
    }

    /// `None` if waiting is enough.
    fn remedy(&self) -> Option<&'static str> {
        Obstacle::of(self.listed.as_ref()?.reason.as_deref()?).remedy()
    }
}

pub fn untested(pool: &Pool, why: &str) -> Finding {
    CHECK.warning(
        format!("{}: not tested: {why}", pool.name),
        "run this again while the pool holds a lease, or with a longer --wait",
    )
}
