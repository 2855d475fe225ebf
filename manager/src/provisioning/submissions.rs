//! What a pool learns from a submission that was taken, refused or lost.

use ebbtide_scheduler::cluster::LeaseNeed;
use ebbtide_scheduler::{Instant, Span};
use ebbtide_slurm::SlurmError;

use super::LeaseTracker;
use super::supply::resources;
use crate::model::{EventKind, Lease, Stage};

impl LeaseTracker {
    pub fn submitted(&mut self, mut lease: Lease) {
        let wait = self.pool(&lease.pool).map_or(Span::ZERO, |pool| self.wait(&pool.config));
        lease.due = lease.asked_at + wait;
        match self.pool_mut(&lease.pool) {
            Some(pool) if pool.is_in_doubt => {}
            Some(pool) => pool.back_off.cause = None,
            None => self.successor.cause = None,
        }
        let asked = match lease.job {
            Some(job) => format!("{} {} for job {job}", lease.total_gpus(), lease.gpu_type),
            None => "the successor".into(),
        };
        let message = format!("Slurm job {} was submitted, as {asked}", lease.id);
        self.events.push((EventKind::LeaseChanged, message, Some(lease.id)));
        self.leases.insert(lease.id, lease);
    }

    pub fn refused(&mut self, now: Instant, asked: &Lease, error: &SlurmError) {
        self.refusals.push((now, asked.job));
        let cause = error.to_string();
        let pool = self.pool_mut(&asked.pool).filter(|pool| !pool.limits.refuses_time_min);
        if let Some(pool) = pool.filter(|_| cause.contains("time-min")) {
            // A site that cuts the time limit below it. The next lease shows to what.
            pool.learn(now, None).refuses_time_min = true;
        } else if !(error.is_about_size() && self.learn_from_unusual(now, asked, &cause)) {
            self.fail(now, asked, format!("{cause}; `ebbtide doctor` tests the config"));
        }
    }

    /// If Slurm has turned down more than the pool's usual node, the pool asks for that no more.
    pub(super) fn learn_from_unusual(&mut self, now: Instant, lease: &Lease, why: &str) -> bool {
        let Some(pool) = self.pool_mut(&lease.pool) else { return false };
        let usual = pool.usual();
        if lease.resources != usual {
            let note = format!("Slurm refuses more CPUs or RAM than the GPUs' share ({why})");
            pool.learn(now, Some(note)).resources = usual;
        } else if lease.nodes > 1 && lease.exceeds_user_limit {
            let note = format!("Slurm allows you fewer than {} nodes at once ({why})", lease.nodes);
            pool.learn(now, Some(note)).most_nodes = Some(lease.nodes - 1);
        } else if lease.nodes > 1 {
            let note = format!("Slurm refuses several nodes in one lease ({why})");
            pool.learn(now, Some(note)).refuses_gangs = true;
        }
        lease.resources != usual || lease.nodes > 1
    }

    fn fail(&mut self, now: Instant, lease: &Lease, cause: String) {
        let whose = if lease.is_successor() { "" } else { "pool " };
        let name = if lease.is_successor() { "the successor" } else { &lease.pool };
        let cause = format!("{whose}{name}: {cause}");
        self.events.push((EventKind::LeaseFailed, cause.clone(), Some(lease.id)));
        match self.pool_mut(&lease.pool) {
            Some(pool) => {
                pool.back_off.fail(now, cause);
                pool.retry =
                    lease.job.filter(|_| pool.back_off.is_repeated()).map(|job| LeaseNeed {
                        pool: lease.pool.clone(),
                        job,
                        nodes: lease.nodes,
                        resources: resources(lease.resources),
                        least_time: lease.least_time,
                        ample_time: lease.time_min,
                    });
            }
            None if lease.is_successor() => self.successor.fail(now, cause),
            None => {}
        }
    }

    /// A lease that was still wanted is ending. If it never worked, `culprits` are avoided.
    pub fn lose(&mut self, now: Instant, id: u32, cause: String, culprits: Vec<String>) {
        let Some(lease) = self.leases.get_mut(&id).filter(|it| it.is_wanted()) else { return };
        let (has_worked, cause) = (lease.stage == Stage::Held, format!("Slurm job {id} {cause}"));
        (lease.stage, lease.fault) = (Stage::Unwanted, Some(cause.clone()));
        let lease = lease.clone();
        match self.pool_mut(&lease.pool) {
            Some(pool) if has_worked => {
                pool.back_off.lose(now);
                return self.events.push((EventKind::LeaseFailed, cause, Some(id)));
            }
            Some(pool) => {
                pool.is_in_doubt |= !culprits.is_empty();
                pool.avoid(now, culprits);
            }
            None => {}
        }
        self.fail(now, &lease, cause);
    }
}
