//! Promising several jobs at once, some of which may wait for others.

use super::admission::LatestFinishes;
use super::candidate::Candidate;
use super::problem::Problem;
use super::schedule::{Goal, JobScheduler};
use crate::planning::{Plan, Settings, Snapshot};
use crate::{Instant, JobId};

/// Jobs that wait for the same others.
#[derive(Clone, Debug, Default)]
pub struct JobGroup {
    pub jobs: Vec<JobId>,
    /// Jobs of earlier groups.
    pub after: Vec<JobId>,
    /// Each job also waits for the one that is this many places before it.
    pub limit: Option<usize>,
}

/// For each job of the groups in turn, when it could start and when it would end, its slack
/// included. This is list scheduling on the capacity that other promises leave.
pub fn soonest_windows(
    snapshot: &Snapshot,
    groups: &[JobGroup],
) -> Option<Vec<(Instant, Instant)>> {
    let settings = Settings::default();
    let mut problem = Problem::new(snapshot, &settings);
    let jobs = snapshot.indices(groups.iter().flat_map(|group| &group.jobs))?;
    let mut free = {
        let candidate = Candidate::inherited(&problem);
        candidate.other_promises(&jobs, &LatestFinishes::of(&candidate)).timeline
    };
    let (mut ends, mut windows) = (vec![snapshot.now; snapshot.tasks.len()], Vec::new());
    for group in groups {
        let awaited = snapshot.indices(&group.after)?.into_iter().map(|job| ends[job]);
        let (mut ready, jobs) =
            (awaited.fold(snapshot.now, Instant::max), snapshot.indices(&group.jobs)?);
        for (place, &index) in jobs.iter().enumerate() {
            if let Some(ahead) = group.limit.and_then(|limit| place.checked_sub(limit)) {
                ready = ready.max(ends[jobs[ahead]]);
            }
            let job = &mut problem.jobs[index];
            job.release = job.release.max(ready);
            job.promise(snapshot.now, snapshot.now);
            let schedule = JobScheduler::new(&problem, &free, index).schedule(Goal::Soonest);
            let job = &problem.jobs[index];
            for segment in &schedule.segments {
                free.book(&segment.time(), job.work.need(segment.config));
            }
            ends[index] = schedule.finish? + job.task.slack;
            windows.push((ready, ends[index]));
        }
    }
    Some(windows)
}

/// A plan in which all of `jobs` keep their deadlines, and so do those that did before.
pub fn admit_all(problem: &Problem, jobs: &[usize]) -> Option<Plan> {
    let mut earlier = Candidate::inherited(problem);
    earlier.restore_promises(|other| jobs.binary_search(&other).is_err());
    let latest = LatestFinishes::of(&earlier);
    let latest = jobs.iter().fold(latest, |latest, &job| latest.with(job, problem.jobs[job].due));
    let open: Vec<_> = jobs.iter().copied().filter(|&job| problem.jobs[job].is_open()).collect();
    let filled = |mut candidate: Candidate<'_>, goal| {
        let all_fit = open.iter().all(|&job| {
            candidate.place(job, goal);
            latest.is_met_for(&candidate, job)
        });
        (all_fit && latest.are_all_met(&candidate)).then(|| candidate.schedules().to_vec())
    };
    let laid_out = |candidate: Candidate<'_>| {
        let layout = candidate.laid_out(false);
        latest.are_all_met(&layout.candidate).then(|| layout.to_plan())
    };
    let on_free_capacity = filled(earlier.without(&open), Goal::OwnCost);
    if let Some(plan) = on_free_capacity.and_then(|it| laid_out(Candidate::of(problem, it))) {
        return Some(plan);
    }
    let between = [Goal::LeastGpuTime, Goal::Soonest]
        .into_iter()
        .find_map(|goal| filled(earlier.other_promises(&open, &latest), goal));
    let between = between.map(|schedules| Candidate::of(problem, schedules));
    let found = between.or_else(|| Candidate::promises_only(problem, &latest))?;
    laid_out(found.restored(&earlier, &latest))
}
