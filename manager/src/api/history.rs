//! Answers from the store. A manager adds what is live; [`super::StoredState`] has no more.

use std::collections::BTreeMap;

use ebbtide_proto::v1;
use ebbtide_scheduler::energy::{PERIOD, Signals};
use ebbtide_scheduler::{Instant, JobId, SignalKind};
use itertools::Itertools;
use tonic::Status;

use super::wire;
use crate::config::Config;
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

    pub async fn job(&self, id: JobId) -> Result<v1::Job, Status> {
        let unknown =
            || Status::not_found(format!("there is no job {id}; `ebbtide jobs` lists them"));
        Ok(self.describe(self.store.job(id).await?.ok_or_else(unknown)?))
    }

    /// `live` must have been taken first, so that a job that retires is seen twice, not never.
    pub async fn jobs(
        &self,
        v1::ListJobsRequest { active_only, last, name }: v1::ListJobsRequest,
        mut live: Vec<v1::Job>,
    ) -> Result<Vec<v1::Job>, Status> {
        let name = Some(&*name).filter(|name| !name.is_empty());
        live.retain(|job| name.is_none_or(|name| job.name == name));
        if active_only {
            live.retain(|job| job.ended_at.is_none());
            return Ok(live);
        }
        let most = last.map_or(usize::MAX, |last| last as usize);
        Ok(merged(live, self.store.newest_past_jobs(name, most, |it| self.describe(it)).await?))
    }

    pub async fn segments_of(&self, job: JobId, from: Instant) -> Result<Vec<v1::Stretch>, Status> {
        let segments = self.store.segments(&[job.0], from, Instant::NEVER).await?;
        Ok(segments.into_iter().map(wire::segment).collect())
    }

    /// `signals` are those in force, and `config` says how they are charged.
    pub async fn usage(
        &self,
        request: v1::GetUsageRequest,
        mut live: Vec<v1::Job>,
        signals: &Signals,
        config: Option<&Config>,
    ) -> Result<v1::GetUsageResponse, Status> {
        let from = request.from.map_or(Instant::DAWN, |from| wire::instant(from).floor(PERIOD));
        let until = request.until.map_or(Instant::NEVER, wire::instant);
        if until <= from {
            return Err(wire::invalid("the period ends before it starts"));
        }
        let usage = self.store.usage(from, until).await?;
        let first = usage.first().map_or_else(clock::now, |row| row.period);
        let charges = |kind| {
            config.map_or_else(Vec::new, |config| {
                // Run in another order, the same jobs could have ended later.
                let last = until.min(clock::now()) + config.day() * 7.0;
                wire::charges(signals, &config.budget, kind, first, last)
            })
        };
        live.retain(|job| job.submitted_at.is_none_or(|at| wire::instant(at) < until));
        let jobs = merged(live, self.store.past_jobs(from, until, |it| self.describe(it)).await?);
        let ids = jobs.iter().map(|job| job.id).collect_vec();
        let segments = self.store.segments(&ids, from, until).await?;
        let extent = self.store.extent(from, until).await?;
        Ok(v1::GetUsageResponse {
            currency: signals.currency().unwrap_or_default().into(),
            usage: usage.into_iter().map(wire::usage).collect(),
            jobs,
            stretches: segments.into_iter().map(wire::segment).collect(),
            price: charges(SignalKind::Price),
            carbon: charges(SignalKind::Carbon),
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
