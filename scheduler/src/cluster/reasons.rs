//! Why a job has the size that it has, and why its promise is provisional.

use std::fmt;

use super::planner::deferrals::Deferral;
use super::{Blocker, Cluster, Job, Outcome, Promise, Refusal, View};
use crate::placement;
use crate::planning::{Allotment, Obstacle, RateUnit, Reason};
use crate::{Instant, JobId, Watts};

#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    Ended(Outcome),
    Closing,
    Blocked(Blocker),
    NoNodes,
    AwaitingBatch,
    /// It is open-ended, and would take what this job's promise needs.
    YieldsToPromise(JobId),
    Finishing,
    NeverJoined,
    AwaitingJoin,
    Stranded,
    Unplaced(placement::Misfit),
    AwaitingNewcomers {
        size: u32,
    },
    WindingDown,
    /// The plan has it running, and the dispatcher has yet to follow.
    AwaitingRoom,
    PowerLimited {
        limit: Watts,
        is_restricted: bool,
    },
    /// It was accepted, but Slurm has since turned out to grant less.
    Unfit(Refusal),
    /// With what Slurm says.
    AwaitingLease {
        status: String,
        running: bool,
    },
    Planned(Reason, RateUnit),
}

/// Why a promise is provisional, from the least grave to the gravest. Those that name a job are about
/// one that the promised job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    AwaitsGuessedLength(JobId),
    GuessedLength,
    NodesNotHeld,
    AwaitsUnknownLength(JobId),
    UnknownLength,
    AwaitsHeld(JobId),
    Held,
}

impl Doubt {
    /// What this doubt about `job` is to those that wait for it.
    pub(super) fn about(self, job: JobId) -> Self {
        match self {
            Self::GuessedLength => Self::AwaitsGuessedLength(job),
            Self::UnknownLength => Self::AwaitsUnknownLength(job),
            Self::Held => Self::AwaitsHeld(job),
            other => other,
        }
    }
}

impl View<'_> {
    pub(super) fn deferral(self, job: &Job) -> Option<Deferral> {
        job.is_open_ended().then(|| self.deferrals.apply(self.now, job, self.forecast(job)).1)?
    }

    pub(super) fn own_doubt(self, job: &Job) -> Option<Doubt> {
        if !job.is_live() {
            None
        } else if job.spec.held {
            Some(Doubt::Held)
        } else if job.workload.fraction_done(job.submitted).is_none() {
            Some(Doubt::UnknownLength)
        } else if job.promise == Some(Promise::Pending)
            || self.provisioner.counts_on_expected_capacity(self, job)
            || !job.reserved.is_empty() && self.plan.lacks_slots(job.id)
        {
            Some(Doubt::NodesNotHeld)
        } else {
            job.workload.is_guess().then_some(Doubt::GuessedLength)
        }
    }
}

impl Cluster {
    /// What keeps the job's promise provisional, if anything.
    pub fn doubt(&self, job: &Job) -> Option<Doubt> {
        let awaited = job.transient.precedence.doubt.filter(|_| job.is_live());
        self.view(job.submitted).own_doubt(job).max(awaited)
    }

    pub fn why(&self, now: Instant, id: JobId) -> Option<Why> {
        let (view, job) = (self.view(now), self.jobs.get(id)?);
        let (lease, running) = (self.provisioner.awaited_lease(view, job), job.run().is_some());
        let size = |allotment: Option<&Allotment>| allotment.map_or(0, |a| a.size);
        let is_due = view.plan.allotment_at(id, now).is_some();
        Some(if let Some((_, outcome)) = job.ended() {
            Why::Ended(outcome.clone())
        } else if self.closing.is_some() {
            Why::Closing
        } else if let Some(blocker) = job.blocker() {
            Why::Blocked(blocker)
        } else if self.planner.awaits_batch(job) {
            Why::AwaitingBatch
        } else if self.nodes.is_unknown() {
            Why::NoNodes
        } else if job.group.finishing {
            Why::Finishing
        } else if job.is_stranded(&self.nodes) {
            Why::Stranded
        } else if let Some(cap) = job.power_limit().filter(|_| job.is_pinned()) {
            Why::PowerLimited { limit: cap.into(), is_restricted: self.energy.is_restricted(now) }
        } else if job.never_joined && job.run().is_some() {
            Why::NeverJoined
        } else if job.join_deadline().is_some() {
            Why::AwaitingJoin
        } else if let Some(refusal) = unfit(view, job) {
            Why::Unfit(refusal)
        } else if let Some(deferral) = view.deferral(job) {
            Why::YieldsToPromise(deferral.promise)
        } else if let Some(unplaced) = self.dispatcher.unplaced(id) {
            let awaiting = |(status, _)| Why::AwaitingLease { status, running };
            lease.map_or_else(|| Why::Unplaced(unplaced.misfit.clone()), awaiting)
        } else if size(job.allotment()) > size(job.working()) {
            Why::AwaitingNewcomers { size: size(job.allotment()) }
        } else if is_due && job.run().is_none() && job.group.is_winding_down() {
            Why::WindingDown
        } else if is_due && job.run().is_none() {
            Why::AwaitingRoom
        } else {
            let (reason, unit) = self.planner.explain(view, &view.snapshot(), id);
            let first_node = self.provisioner.first_node_for(view, job);
            let lacks_gpus = matches!(
                reason,
                Reason::HeldBack {
                    by: Obstacle::OtherJobs
                        | Obstacle::Memory
                        | Obstacle::Cpus
                        | Obstacle::Scattered,
                    ..
                } | Reason::NoGap { by: Obstacle::OtherJobs | Obstacle::Scattered, .. }
                    | Reason::AwaitingBetterGpus { .. }
                    | Reason::CannotFinish { running: false }
                    | Reason::NoDevices
            ) || first_node.is_some();
            match lease {
                _ if lacks_gpus && let Some(until) = self.provisioner.shut_out_until(view, job) => {
                    let changes_in = (until < Instant::NEVER).then(|| until - now);
                    Why::Planned(
                        Reason::HeldBack { by: Obstacle::Restriction, running, changes_in },
                        unit,
                    )
                }
                Some((status, is_its_own)) if lacks_gpus || is_its_own && !running => {
                    Why::AwaitingLease { status, running }
                }
                _ if first_node == Some(Instant::NEVER) => Why::Planned(Reason::NoDevices, unit),
                _ => Why::Planned(reason, unit),
            }
        })
    }
}

/// Why a waiting job would be refused if it were submitted now to a cluster with pools.
fn unfit(view: View, job: &Job) -> Option<Refusal> {
    view.provisioner.pools().first().filter(|_| job.run().is_none())?;
    let too_long = view.provisioner.within_time_limits(view, job, view.forecast(job)).err();
    too_long.or_else(|| view.check_sizes(&job.spec, job.spec.sizes).err())
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended(Outcome::Succeeded) => write!(f, "it finished its work"),
            Self::Ended(Outcome::Cancelled) => write!(f, "it was cancelled"),
            Self::Ended(Outcome::Failed { cause, .. }) => write!(f, "{cause}"),
            Self::Closing => write!(f, "the manager is shutting down"),
            Self::Blocked(Blocker::Held) => write!(f, "it is held until `ebbtide release`"),
            Self::Blocked(Blocker::After(job)) => write!(f, "it waits for job {job} to succeed"),
            Self::Blocked(Blocker::ArrayLimit(limit)) => {
                write!(f, "it waits for its turn, since its array runs {limit} at a time")
            }
            Self::YieldsToPromise(job) => write!(
                f,
                "it cannot pause and its length is unknown, so it could hold on to what job {job} \
                 needs for its promise; submit it with --duration or --resize restart"
            ),
            Self::AwaitingRoom => {
                write!(f, "it starts as soon as the GPUs planned for it are free")
            }
            Self::AwaitingBatch => {
                write!(f, "it came in a burst, and is planned with the others in a moment")
            }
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
            Self::Unplaced(misfit) => write!(f, "the free capacity is too scattered: {misfit}"),
            Self::AwaitingNewcomers { size } => {
                write!(f, "it grows to {size} as soon as the new workers have loaded")
            }
            Self::WindingDown => write!(f, "it starts again once its last workers have stopped"),
            Self::PowerLimited { limit, is_restricted: true } => {
                write!(f, "its GPUs are held to {limit} each, so that it fits under a restriction")
            }
            Self::PowerLimited { limit, .. } => {
                write!(f, "its GPUs are held to {limit} each, which costs less and is fast enough")
            }
            Self::Unfit(refusal) => refusal.fmt(f),
            Self::AwaitingLease { status, running: true } => {
                write!(f, "it needs another node from Slurm to grow: {status}")
            }
            Self::AwaitingLease { status, .. } => write!(f, "it needs a node from Slurm: {status}"),
            Self::Planned(reason, unit) => reason.words(unit).fmt(f),
        }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownLength => f.write_str(
                "its length is unknown, so the deadline is unchecked and the job runs as soon as it \
                 can; give --duration, or let the script report its steps",
            ),
            Self::AwaitsUnknownLength(job) => write!(
                f,
                "it waits for job {job}, whose length is unknown, so the deadline is unchecked and \
                 that job runs as soon as it can"
            ),
            Self::GuessedLength => {
                f.write_str("its length is an estimate that its own steps have not borne out")
            }
            Self::AwaitsGuessedLength(job) => {
                write!(f, "it waits for job {job}, whose length is an estimate")
            }
            Self::Held => f.write_str("the deadline is unchecked until the job is released"),
            Self::AwaitsHeld(job) => {
                write!(f, "the deadline is unchecked until job {job} is released")
            }
            Self::NodesNotHeld => f.write_str("it counts on nodes that are not held yet"),

        }
    }
}
