//! What training scripts say.

use super::replan::Staleness;
use super::{Cluster, Job, Refusal, TrainingReport, WorkerId};
use crate::profile::Progress;
use crate::{Instant, Resize, Span};

/// Progress is cheap to lose, since the next report repeats it.
const PROGRESS_SAVE_INTERVAL: Span = Span::from_secs(30);

impl Cluster {
    fn job_of(&mut self, worker: WorkerId) -> Result<&mut Job, Refusal> {
        let job = self.live_job(worker.job)?;
        job.group.get(worker.serial).ok_or(Refusal::UnknownWorker(worker))?;
        Ok(job)
    }

    pub(super) fn join(
        &mut self,
        now: Instant,
        id: WorkerId,
        most_ranks: Option<u32>,
    ) -> Result<(), Refusal> {
        let job = self.job_of(id)?;
        if job.spec.resize != Resize::InPlace {
            return Err(Refusal::NotInPlace(id.job));
        }
        let mut is_news = !job.group.has_joined;
        if is_news {
            (job.group.has_joined, job.never_joined, job.transient.forecast) = (true, false, None);
        }
        // A later worker has yet to learn how the batch has grown.
        if job.max_ranks.is_none() {
            is_news |= job.limit_ranks(most_ranks);
        }
        let is_over = job.group.finishing;
        if let Some(worker) = job.group.get_mut(id.serial) {
            worker.joined = true;
            if is_over && worker.member_since.is_none() {
                worker.stop();
            }
        }
        job.preempt_useless_newcomers(now);
        self.settle(now, id.job);
        if is_news {
            self.unsettle(now, Staleness::Disturbed);
        }
        Ok(())
    }

    pub(super) fn take_progress(
        &mut self,
        now: Instant,
        report: TrainingReport,
    ) -> Result<(), Refusal> {
        let TrainingReport { worker, generation, progress, pause, most_ranks, finished } = report;
        let job = self.job_of(worker)?;
        if job.group.finishing || job.group.get(worker.serial).is_some_and(|w| w.must_stop()) {
            return Ok(());
        }
        let is_current = !job.group.has_joined || generation == job.generation().number;
        let has_formed = is_current && job.group.is_member(worker.serial) && !job.group.formed;
        let is_first_of_start = !job.group.has_joined
            && job.run().is_some_and(|run| job.transient.progress_saved_at <= run.since);
        let mut is_news = job.limit_ranks(most_ranks);
        if has_formed || is_first_of_start {
            is_news |= job.learn_restart(now, pause);
        }
        job.group.formed |= has_formed;
        is_news |= job.learn_progress(now, progress, is_current);
        if finished && job.group.has_joined {
            job.group.finish(generation);
        }
        job.group.finishing |= finished;
        let due_sizes = job.workload.take_due_sizes();
        if is_news || finished {
            job.transient.forecast = None;
        }
        let is_unsaved = now - job.transient.progress_saved_at >= PROGRESS_SAVE_INTERVAL;
        if has_formed || finished || is_first_of_start || is_unsaved {
            job.transient.progress_saved_at = now;
            self.settle(now, worker.job);
        }
        if is_news || finished {
            self.unsettle(now, Staleness::Disturbed);
        }
        // An announced range that cannot be had leaves the old one in force.
        if let Some(sizes) = due_sizes {
            self.resize(now, worker.job, sizes).ok();
        }
        Ok(())
    }

    pub(super) fn regroup(
        &mut self,
        now: Instant,
        id: WorkerId,
        generation: u64,
        patience: Span,
    ) -> Result<(), Refusal> {
        let job = self.job_of(id)?;
        let is_current = generation == job.generation().number && job.group.is_member(id.serial);
        if is_current
            && !job.group.finishing
            && job.group.answer_roll_call(id.serial, now + patience)
        {
            job.group.reform();
            job.fail(now, "its workers cannot reach each other".into(), None);
            self.settle(now, id.job);
            self.unsettle(now, Staleness::Disturbed);
        }
        self.wake(now);
        Ok(())
    }
}

impl Job {
    /// Returns whether the limit has changed.
    fn limit_ranks(&mut self, most_ranks: Option<u32>) -> bool {
        let before = self.usable_sizes();
        self.max_ranks = most_ranks.or(self.max_ranks);
        let changed = self.usable_sizes() != before;
        if changed {
            self.transient.forecast = None;
        }
        changed
    }

    /// The first workers start before the script has said how many it can use.
    fn preempt_useless_newcomers(&mut self, now: Instant) {
        let most = self.max_ranks.map_or(usize::MAX, |most| most as usize);
        let beyond = self.group.wanted().skip(most).map(|worker| worker.id.serial);
        for serial in beyond.collect::<Vec<_>>() {
            self.group.preempt(now, serial);
        }
    }

    /// While newcomers load, the others train on, so only the newcomers' part of that time is lost.
    fn learn_restart(&mut self, now: Instant, pause: Option<Span>) -> bool {
        let Some(run) = self.steady_run() else { return false };
        let (elapsed, pause) = (now - run.since, pause.unwrap_or_default());
        let idle_part = 1.0 - (f64::from(run.size_before) / f64::from(run.allotment.size)).min(1.0);
        self.workload.record_restart(pause + (elapsed - pause).max(Span::ZERO) * idle_part)
    }

    fn learn_progress(&mut self, now: Instant, progress: Progress, is_current: bool) -> bool {
        (self.step, self.total_steps) =
            (Some(progress.step), progress.total_steps.or(self.total_steps));
        if progress.step > self.failures.furthest_step {
            (self.failures.furthest_step, self.failures.in_a_row) = (progress.step, 0);
        }
        // Steps at the old size say nothing about the speed of the new one.
        is_current && self.steady_run().is_some() && self.workload.report(now, progress)
    }
}
