//! Questions that a driver may ask. None of them decides anything.

use std::fmt;

use super::snapshot::is_stranded;
use super::{Closing, Cluster, Device, Job, Node, Outcome, Promise, Refusal};
use crate::energy::{Outlook, Signals};
use crate::placement::{self, Host};
use crate::planning::{self, Allotment, Limits, Obstacle, Plan, Reason, Violation};
use crate::{Cpus, Demand, GpuNeed, Gpus, Instant, JobId, Mib, NodeName, Steps, Watts};

/// Why a job has the size that it has.
#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    Ended(Outcome),
    Closing,
    NoNodes,
    Finishing,
    NeverJoined,
    AwaitingJoin,
    Stranded,
    Unseated(placement::Misfit),
    AwaitingNewcomers {
        size: u32,
    },
    WindingDown,
    Throttled(Watts),
    /// It was accepted, but Slurm has since turned out to grant less.
    Unfit(Refusal),
    /// With what Slurm says.
    AwaitingLease {
        status: String,
        running: bool,
    },
    Planned(Reason),
}

/// Why a promise is provisional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    UnknownLength,
    GuessedLength,
    NodesNotHeld,
    /// The plan does not see how shares, CPUs and RAM lie on the nodes.
    Packing,
}

pub struct NodeView<'a> {
    pub node: &'a Node,
    pub host: &'a Host,
    pub devices: Vec<DeviceView<'a>>,
}

pub struct DeviceView<'a> {
    pub device: &'a Device,
    /// False for a CPU slot in a cluster that has GPUs.
    pub counts_as_gpu: bool,
    pub booked: Gpus,
    pub jobs: Vec<JobId>,
    pub measured: Option<Watts>,
    /// What it is taken to draw where it cannot be measured.
    pub assumed: Watts,
    /// No worker runs on it, and yet its memory is taken.
    pub unclean: bool,
}

impl Cluster {
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.fleet.get(name)
    }

    pub fn nodes(&self) -> &[Node] {
        self.fleet.nodes()
    }

    pub fn node_views(&self) -> impl Iterator<Item = NodeView<'_>> {
        self.fleet.nodes().iter().zip(self.fleet.hosts()).map(|(node, host)| {
            let devices = node.inventory.devices.iter().enumerate().map(|(index, device)| {
                let occupants = node.occupants(device);
                DeviceView {
                    device,
                    counts_as_gpu: self.fleet.counts(device),
                    booked: host.devices[index].booked(),
                    jobs: occupants.iter().map(|&(job, _)| job).collect(),
                    measured: node.reading(index).watts,
                    assumed: self.assumed_draw(device, &occupants),
                    unclean: node.unclean_since(index).is_some(),
                }
            });
            NodeView { node, host, devices: devices.collect() }
        })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    pub fn outlook(&self) -> &Outlook {
        &self.outlook
    }

    /// The restrictions, each opened as early as jobs make way for it.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Why the last new plan was turned down, leaving an older one in force.
    pub fn rejection(&self) -> Option<&Violation> {
        self.replanning.rejection.as_ref()
    }

    pub fn closing(&self) -> Option<Closing> {
        self.closing
    }

    /// The usable devices over time.
    pub fn capacity_ahead(&self, now: Instant) -> Steps<Gpus> {
        let mut total = Steps::constant(Gpus::ZERO);
        for pool in self.pools(now) {
            for (start, end, gpus) in pool.capacity.pieces(now, Instant::NEVER) {
                total.update(start, end, |others| others + gpus);
            }
        }
        total
    }

    pub fn budget(&self, now: Instant) -> Steps<Gpus> {
        planning::budget(&self.snapshot(now, None).0)
    }

    pub fn gpus_taken(&self, job: &Job, allotment: &Allotment) -> Gpus {
        self.fleet.gpus_taken(&job.spec.demand, allotment)
    }

    pub fn expected_finish(&self, job: &Job) -> Option<Instant> {
        let is_known = job.is_live() && job.workload.fraction_done(job.submitted).is_some();
        self.plan.finish(job.id).filter(|_| is_known)
    }

    /// What keeps the job's promise provisional, if anything.
    pub fn doubt(&self, job: &Job) -> Option<Doubt> {
        let Demand { gpu, cpus, memory, .. } = job.spec.demand;
        if !job.is_live() {
            None
        } else if job.workload.fraction_done(job.submitted).is_none() {
            Some(Doubt::UnknownLength)
        } else if job.promise == Some(Promise::Pending) || self.counts_on_expected_capacity(job) {
            Some(Doubt::NodesNotHeld)
        } else if job.workload.is_guess() {
            Some(Doubt::GuessedLength)
        } else {
            let whole =
                gpu == GpuNeed::Whole && cpus == Cpus::default() && memory == Mib::default();
            (!whole).then_some(Doubt::Packing)
        }
    }

    /// The start of the next restriction for which the plan takes something from this job.
    pub fn must_yield_at(&self, now: Instant, job: &Job) -> Option<Instant> {
        let (held, mut when) = (job.allotment()?, now);
        loop {
            let changes = [self.limits.gpus.next_change(when), self.limits.power.next_change(when)];
            when = changes.into_iter().flatten().min()?;
            if self.is_restricted(when) && self.plan.allotment_at(job.id, when) != Some(held) {
                return Some(when);
            }
        }
    }

    pub fn why(&self, now: Instant, id: JobId) -> Option<Why> {
        let unfit = self.unfit(now, id);
        let job = self.jobs.get(&id)?;
        let (lease, running) = (self.awaited_lease(job), job.allotment().is_some());
        let size = |allotment: Option<&Allotment>| allotment.map_or(0, |a| a.size);
        let is_due = self.plan.allotment_at(id, now).is_some();
        Some(if let Some((_, outcome)) = job.ended() {
            Why::Ended(outcome.clone())
        } else if self.closing.is_some() {
            Why::Closing
        } else if self.fleet.is_unknown() {
            Why::NoNodes
        } else if job.group.finishing {
            Why::Finishing
        } else if is_stranded(job, &self.fleet) {
            Why::Stranded
        } else if let Some(&cap) = self.caps.get(&id) {
            Why::Throttled(cap)
        } else if job.never_joined && job.allotment().is_some() {
            Why::NeverJoined
        } else if job.join_deadline().is_some() {
            Why::AwaitingJoin
        } else if let Some(refusal) = unfit {
            Why::Unfit(refusal)
        } else if let Some((_, refusal)) = self.unseated.get(&id) {
            let awaiting = |(status, _)| Why::AwaitingLease { status, running };
            lease.map_or_else(|| Why::Unseated(refusal.clone()), awaiting)
        } else if size(job.allotment()) > size(job.working()) {
            Why::AwaitingNewcomers { size: size(job.allotment()) }
        } else if is_due && job.allotment().is_none() && job.group.is_winding_down() {
            Why::WindingDown
        } else {
            let reason = planning::reason(&self.snapshot(now, None).0, id);
            let lacks_gpus = matches!(
                reason,
                Reason::HeldBack { by: Obstacle::OtherJobs, .. }
                    | Reason::AwaitingBetterGpus { .. }
                    | Reason::CannotFinish { running: false }
                    | Reason::NoDevices
            );
            match lease {
                Some((status, is_its_own)) if lacks_gpus || is_its_own && !running => {
                    Why::AwaitingLease { status, running }
                }
                _ => Why::Planned(reason),
            }
        })
    }

    /// Why a waiting job would be refused if it were submitted now to a cluster with pools.
    fn unfit(&self, now: Instant, id: JobId) -> Option<Refusal> {
        let job = self.jobs.get(&id).filter(|job| job.allotment().is_none())?;
        self.supply.pools.first()?;
        let too_long = self.within_time_limits(now, job, self.forecast(job)).err();
        too_long.or_else(|| self.check_shape(&job.spec, job.spec.sizes).err())
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended(Outcome::Succeeded) => write!(f, "it finished its work"),
            Self::Ended(Outcome::Cancelled) => write!(f, "it was cancelled"),
            Self::Ended(Outcome::Failed { cause, .. }) => write!(f, "{cause}"),
            Self::Closing => write!(f, "the manager is shutting down"),
            Self::NoNodes => write!(f, "no node has joined the cluster"),
            Self::Finishing => write!(f, "its training is done, and its workers are finishing"),
            Self::NeverJoined => write!(
                f,
                "its script never joined through the client library, so it keeps its size; for an \
                 unchanged script, submit with --resize restart"
            ),
            Self::AwaitingJoin => write!(
                f,
                "its script has not joined through the client library yet, and keeps its size \
                 until it does"
            ),
            Self::Stranded => write!(f, "one of its nodes is out of touch, and may still run it"),
            Self::Unseated(refusal) => write!(f, "the free capacity is too scattered: {refusal}"),
            Self::AwaitingNewcomers { size } => {
                write!(f, "it grows to {size} as soon as the new workers have loaded")
            }
            Self::WindingDown => write!(f, "it starts again once its last workers have stopped"),
            Self::Throttled(cap) => {
                write!(f, "its GPUs are held to {cap} each, so that it fits under a restriction")
            }
            Self::Unfit(refusal) => refusal.fmt(f),
            Self::AwaitingLease { status, running: true } => {
                write!(f, "it needs another node from Slurm to grow: {status}")
            }
            Self::AwaitingLease { status, .. } => write!(f, "it needs a node from Slurm: {status}"),
            Self::Planned(reason) => reason.fmt(f),
        }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::UnknownLength => {
                "its length is unknown, so the deadline is unchecked and the job runs as soon as it \
                 can; give --duration, or let the script report its steps"
            }
            Self::GuessedLength => "its length is an estimate that its own steps have not borne out",
            Self::NodesNotHeld => "it counts on nodes that are not held yet",
            Self::Packing => "it counts on a share of a GPU, CPUs or RAM being free on one node",
        })
    }
}
