//! Turning what has been committed into events.

use std::collections::BTreeSet;
use std::mem;

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::{Effects, Job, NodeState, Promise, Why};
use ebbtide_scheduler::energy::Status as Freshness;
use ebbtide_scheduler::{JobId, NodeName, SignalKind};

use super::State;
use crate::journal::Kind;
use crate::wire;

#[derive(Default)]
pub(super) struct News {
    /// These two wait for the commit.
    pub submitted: Vec<JobId>,
    announced: Vec<(Kind, String)>,
    /// Until the nodes have come, every promise looks broken.
    assembled: bool,
    /// Conditions that last are told of when they begin and end.
    promised: BTreeSet<JobId>,
    at_risk: BTreeSet<JobId>,
    stale: BTreeSet<SignalKind>,
    silent: BTreeSet<NodeName>,
}

impl News {
    /// Without what a failed commit has taken back.
    pub fn lasting(self) -> Self {
        Self { submitted: Vec::new(), announced: Vec::new(), ..self }
    }
}

impl State {
    pub(super) fn announce(&mut self, kind: Kind, message: String) {
        self.news.announced.push((kind, message));
    }

    pub(super) fn publish_news(&mut self, effects: &Effects) {
        self.notice_signals();
        if effects.nodes_changed {
            self.notice_nodes();
        }
        for (kind, message) in mem::take(&mut self.news.announced) {
            self.record(kind, v1::Event { message, ..v1::Event::default() });
        }
        for (kind, message, id) in mem::take(&mut self.leases.news) {
            let lease = id.and_then(|id| self.leases.leases.get(&id));
            let lease = lease.map(|lease| wire::lease(lease, self.now));
            self.record(kind, v1::Event { message, lease, ..v1::Event::default() });
        }
        let submitted = mem::take(&mut self.news.submitted);
        let job = |id| self.cluster.job(id).or(effects.retired.iter().find(|job| job.id == id));
        for job in submitted.into_iter().filter_map(job) {
            self.record_about(job, Kind::JobSubmitted, "was submitted");
        }
        for change in &effects.size_changes {
            let Some(job) = job(change.job).filter(|job| job.ended.is_none()) else { continue };
            let size =
                change.working.as_ref().map(|to| format!("runs on {} {}", to.size, to.gpu_type));
            self.record_about(
                job,
                Kind::JobResized,
                size.as_deref().unwrap_or("has stopped for now"),
            );
        }
        for &id in &effects.jobs {
            self.notice_promise(id);
        }
        for job in &effects.retired {
            self.news.promised.remove(&job.id);
            self.news.at_risk.remove(&job.id);
            if let Some((_, outcome)) = &job.ended {
                self.record_about(
                    job,
                    Kind::JobEnded,
                    &format!("has ended: {}", Why::Ended(outcome.clone())),
                );
            }
        }
    }

    /// The allocation's agents have attached, or have been waited for long enough.
    pub fn assembled(&mut self) {
        self.news.assembled = true;
        for id in self.cluster.jobs().map(|job| job.id).collect::<Vec<_>>() {
            self.notice_promise(id);
        }
    }

    fn notice_promise(&mut self, id: JobId) {
        let Some(job) = self.cluster.job(id).filter(|job| job.ended.is_none()) else { return };
        if job.promise == Some(Promise::Made) {
            self.news.promised.insert(id);
        }
        if !self.news.assembled || self.cluster.closing().is_some() {
            return;
        }
        let is_forfeit = job.promise == Some(Promise::NotMade) && self.news.promised.contains(&id);
        if is_forfeit && self.news.at_risk.insert(id) {
            self.record_about(job, Kind::PromiseAtRisk, "has lost its promise with its new range");
        } else if job.promise == Some(Promise::Broken) && self.news.at_risk.insert(id) {
            self.record_about(job, Kind::PromiseAtRisk, "is planned to miss its promised deadline");
        } else if job.promise == Some(Promise::Made) && self.news.at_risk.remove(&id) {
            self.record_about(job, Kind::PromiseRestored, "is planned to keep its deadline again");
        }
    }

    fn notice_signals(&mut self) {
        for kind in [SignalKind::Price, SignalKind::Carbon] {
            let status = self.cluster.outlook().status(kind);
            let news = match status {
                Freshness::Known { .. } => {
                    self.news.stale.remove(&kind).then_some(Kind::SignalRestored)
                }
                Freshness::Missing => None,
                _ => self.news.stale.insert(kind).then_some(Kind::SignalStale),
            };
            self.news
                .announced
                .extend(news.map(|news| (news, format!("the {kind} signal: {status}"))));
        }
    }

    fn notice_nodes(&mut self) {
        let silent = self.cluster.nodes().iter().filter(|node| node.state == NodeState::Silent);
        let before =
            mem::replace(&mut self.news.silent, silent.map(|node| node.name.clone()).collect());
        let lost = self.news.silent.difference(&before);
        self.news
            .announced
            .extend(lost.map(|name| (Kind::NodeSilent, format!("node {name} is out of touch"))));
    }

    fn record_about(&self, job: &Job, kind: Kind, predicate: &str) {
        let name =
            self.programs.get(&job.id).map(|program| program.name.clone()).unwrap_or_default();
        let event = v1::Event {
            message: format!("job {} ({name}) {predicate}", job.id),
            job: Some(job.id.0),
            job_name: name,
            job_state: wire::job_state(job.state()).into(),
            ..v1::Event::default()
        };
        self.record(kind, event);
    }

    fn record(&self, kind: Kind, event: v1::Event) {
        self.around.journal.record(kind, v1::Event { at: wire::timestamp(self.now), ..event });
    }
}
