//! Answers from the store. A manager adds what is live; [`super::StoredState`] has no more.

use std::collections::BTreeMap;

use ebbtide_proto::v1;
use ebbtide_scheduler::energy::PERIOD;
use ebbtide_scheduler::{Instant, JobId, SignalKind, Span};
use itertools::Itertools;
use tonic::Status;

use super::compliance::compliance;
use super::wire;
use crate::engine::Pricing;
use crate::model::clock;
use crate::state_folder::StateFolder;
use crate::store::{Store, StoredJob};

pub struct History<'a> {
    pub store: &'a Store,
    pub folder: &'a StateFolder,
}

impl History<'_> {
    pub fn describe(&self, stored: StoredJob) -> v1::Job {
        wire::job(&stored.job, &stored.program, self.folder, clock::now())
    }

    /// One job, and no array.
    pub async fn stored(&self, id: JobId) -> Result<StoredJob, Status> {
        if let Some(stored) = self.store.job(id).await? {
            return Ok(stored);
        }
        Err(match self.store.tallies(id).await?.is_empty() {
            true => Status::not_found(format!("there is no job {id}; `ebbtide jobs` lists them")),
            false => Status::failed_precondition(format!(
                "{id} is an array; name one of its members, as in '{id}[INDEX]'. `ebbtide jobs {id}` \
                 lists them"
            )),
        })
    }

    /// A job or an array.
    pub async fn job(&self, id: JobId) -> Result<v1::Job, Status> {
        let tallies = self.store.tallies(id).await?;
        let Some(deciding) = wire::deciding(&tallies) else {
            return Ok(self.describe(self.stored(id).await?));
        };
        let member = self.describe(self.stored(deciding.first).await?);
        let started = self.store.first_start(id, tallies.iter().map(|it| it.count).sum()).await?;
        Ok(wire::array(member, &tallies, started))
    }

    /// `live` must have been taken first, so that a job that retires is seen twice, not never.
    pub async fn jobs(
        &self,
        request: v1::ListJobsRequest,
        mut live: Vec<v1::Job>,
    ) -> Result<Vec<v1::Job>, Status> {
        let v1::ListJobsRequest { active_only, last, name, array_id, fold_arrays } = request;
        let name = Some(&*name).filter(|name| !name.is_empty());
        let is_asked_for = |job: &v1::Job| {
            name.is_none_or(|name| job.name == name)
                && array_id.is_none_or(|array| job.array_id == Some(array))
                && !(active_only && job.ended_at.is_some())
        };
        live.retain(is_asked_for);
        let (most, describe) =
            (last.map_or(usize::MAX, |last| last as usize), |it| self.describe(it));
        let past = match array_id {
            _ if active_only => Vec::new(),
            Some(array) => {
                let mut ended = self.store.members(JobId(array), describe).await?;
                ended.retain(|job| job.ended_at.is_some() && is_asked_for(job));
                ended.split_off(ended.len().saturating_sub(most))
            }
            None => self.store.newest_past_jobs(name, fold_arrays, most, describe).await?,
        };
        let mut jobs = merged(live, past);
        if fold_arrays {
            jobs.dedup_by(|job, other| job.array_id.is_some() && job.array_id == other.array_id);
            for job in jobs.iter_mut().filter(|job| job.array_id.is_some()) {
                *job = self.job(JobId(job.array_id())).await?;
            }
        }
        Ok(jobs)
    }

    pub async fn segments_of(&self, job: JobId, from: Instant) -> Result<Vec<v1::Stretch>, Status> {
        let segments = self.store.segments(&[job.0], from, Instant::NEVER).await?;
        Ok(segments.into_iter().map(wire::segment).collect())
    }

    pub async fn usage(
        &self,
        request: v1::GetUsageRequest,
        mut live: Vec<v1::Job>,
        pricing: &Pricing,
        now: Instant,
    ) -> Result<v1::GetUsageResponse, Status> {
        let from = request.from.map_or(Instant::DAWN, |from| wire::instant(from).floor(PERIOD));
        let until = request.until.map_or(Instant::NEVER, wire::instant);
        if until <= from {
            return Err(wire::invalid("the period ends before it starts"));
        }
        // A row counts if its quarter of an hour starts in time.
        let quarters_end = (until - Span::from_millis(1)).floor(PERIOD) + PERIOD;
        let mut usage = self.store.usage(from, quarters_end).await?;
        pricing.price(&mut usage);
        let first = usage.first().map_or(now, |row| row.period.floor(PERIOD));
        // Run in another order, the same jobs could have ended later.
        let last = until.min(now) + pricing.config().day() * 7.0;
        let signals = pricing.signals(first, last);
        let charges = |kind| wire::charges(&signals, pricing.budget(), kind, first, last);
        live.retain(|job| job.submitted_at.is_none_or(|at| wire::instant(at) < until));
        let jobs = merged(live, self.store.past_jobs(from, until, |it| self.describe(it)).await?);
        let ids = jobs.iter().map(|job| job.id).collect_vec();
        let segments = self.store.segments(&ids, from, until).await?;
        let extent = self.store.extent(from, until).await?;
        Ok(v1::GetUsageResponse {
            currency: signals.currency().unwrap_or_default().into(),
            usage: wire::usage(&usage),
            jobs,
            stretches: segments.into_iter().map(wire::segment).collect(),
            price: charges(SignalKind::Price),
            carbon: charges(SignalKind::Carbon),
            restrictions: compliance(self.store, first, until.min(now)).await?,
            first_seen: extent
                .as_ref()
                .and_then(|it| wire::timestamp(Instant::from_millis(it.first_at))),
            most_gpus: extent.as_ref().map_or(0.0, |it| it.most_gpus),
            simulated: extent.is_some_and(|it| it.is_simulated),
        })
    }
}

fn merged(live: Vec<v1::Job>, past: Vec<v1::Job>) -> Vec<v1::Job> {
    let by_id: BTreeMap<_, _> = live.into_iter().chain(past).map(|job| (job.id, job)).collect();
    by_id.into_values().collect()
}
