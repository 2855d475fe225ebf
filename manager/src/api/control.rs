//! The Control service's table of calls and rights.

use ebbtide_proto::v1::control_server::Control;
use ebbtide_proto::v1::*;
use ebbtide_scheduler::JobId;
use ebbtide_scheduler::cluster;
use tonic::{Request, Response};

use super::access::Right::{Administer, Feed, RunJobs, SeeCluster, SeeJobs};
use super::access::{caller, require};
use super::{Replies, Reply, Services, wire};
use crate::engine::{Agents, State};

#[tonic::async_trait]
impl Control for Services {
    type WatchJobStream = Replies<Job>;
    type WatchEventsStream = Replies<Event>;
    type ReadLogsStream = Replies<LogChunk>;

    async fn submit(&self, request: Request<SubmitRequest>) -> Reply<SubmitResponse> {
        self.take_submission(require(RunJobs, request)?).await.map(Response::new)
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let jobs = self.jobs(require(SeeJobs, request)?).await?;
        Ok(Response::new(ListJobsResponse { jobs }))
    }

    async fn watch_job(&self, request: Request<WatchJobRequest>) -> Reply<Replies<Job>> {
        let caller = caller(&request)?.clone();
        self.watch(JobId(require(SeeJobs, request)?.id), caller).await.map(Response::new)
    }

    async fn explain_job(&self, request: Request<ExplainJobRequest>) -> Reply<ExplainJobResponse> {
        self.explain(JobId(require(SeeJobs, request)?.id)).await.map(Response::new)
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<Job> {
        let job = JobId(require(RunJobs, request)?.id);
        self.change_job(job, cluster::Event::Cancel(job)).await.map(Response::new)
    }

    async fn resize_job(&self, request: Request<ResizeJobRequest>) -> Reply<Job> {
        let request = require(RunJobs, request)?;
        let (job, sizes) = (JobId(request.id), wire::sizes(request.sizes)?);
        self.change_job(job, cluster::Event::Resize { job, sizes }).await.map(Response::new)
    }

    async fn update_job(&self, request: Request<UpdateJobRequest>) -> Reply<UpdateJobResponse> {
        self.amend(require(RunJobs, request)?).await.map(Response::new)
    }

    async fn rerun_job(&self, request: Request<RerunJobRequest>) -> Reply<Job> {
        self.rerun(require(RunJobs, request)?).await.map(Response::new)
    }

    async fn read_logs(&self, request: Request<ReadLogsRequest>) -> Reply<Replies<LogChunk>> {
        let caller = caller(&request)?.clone();
        self.logs(require(RunJobs, request)?, caller).await.map(Response::new)
    }

    async fn get_profile(&self, request: Request<GetProfileRequest>) -> Reply<GetProfileResponse> {
        let name = wire::name("the profile's name", require(SeeJobs, request)?.name)?;
        let name = name.unwrap_or_default();
        let tables = wire::measured_speeds(&name, self.store.profile(&name).await?)?;
        Ok(Response::new(GetProfileResponse { tables }))
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<Status> {
        require(SeeCluster, request)?;
        let posted = self.channels.status.borrow().clone();
        let mut status = match posted {
            Some(status) => status,
            None => self.handle.ask(wire::status).await?,
        };
        status.warnings.extend(self.context.folder.lack_of_space(0));
        Ok(Response::new(status))
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Replies<Event>> {
        let caller = caller(&request)?.clone();
        Ok(Response::new(self.events(require(SeeJobs, request)?, caller)))
    }

    async fn get_plan(&self, request: Request<GetPlanRequest>) -> Reply<Plan> {
        let until = require(SeeJobs, request)?.until.map(wire::instant);
        Ok(Response::new(self.handle.ask(move |state| wire::plan(state, until)).await?))
    }

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        self.usage(require(SeeJobs, request)?).await.map(Response::new)
    }

    async fn get_dashboard(
        &self,
        request: Request<GetDashboardRequest>,
    ) -> Reply<GetDashboardResponse> {
        self.dashboard(request).await.map(Response::new)
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        require(SeeJobs, request)?;
        let links = self.channels.links.clone();
        let (nodes, leases) =
            self.handle.ask(move |state| (wire::nodes(state, &links), wire::leases(state))).await?;
        Ok(Response::new(ListNodesResponse { nodes, leases }))
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Reply<DrainNodeResponse> {
        let DrainNodeRequest { name, undo } = require(Administer, request)?;
        let node = name.as_str().into();
        let change = if undo { Agents::undrain } else { Agents::drain };
        self.handle.change(move |state| change(&mut state.agents, &mut state.core, node)).await?;
        Ok(Response::new(DrainNodeResponse {}))
    }

    async fn restrict(&self, request: Request<RestrictRequest>) -> Reply<RestrictResponse> {
        let restriction = require(Feed, request)?.restriction.unwrap_or_default();
        let restriction = wire::parse_restriction(restriction)?;
        let added = self.handle.change_then(
            |state| state.restrictions.add(&mut state.core, restriction),
            |State { core, .. }, entry| RestrictResponse {
                restriction: Some(wire::restriction(&entry, core.now)),
                warnings: wire::out_of_reach(core, &entry).into_iter().collect(),
            },
        );
        Ok(Response::new(added.await?))
    }

    async fn list_restrictions(
        &self,
        request: Request<ListRestrictionsRequest>,
    ) -> Reply<ListRestrictionsResponse> {
        require(SeeCluster, request)?;
        let restrictions = self.handle.ask(|State { core, restrictions, .. }| {
            restrictions.current(core.now).map(|entry| wire::restriction(entry, core.now)).collect()
        });
        let restrictions = restrictions.await?;
        Ok(Response::new(ListRestrictionsResponse { restrictions }))
    }

    async fn lift_restriction(
        &self,
        request: Request<LiftRestrictionRequest>,
    ) -> Reply<LiftRestrictionResponse> {
        let id = require(Feed, request)?.id;
        self.handle.change(move |state| state.restrictions.lift(&mut state.core, id)).await?;
        Ok(Response::new(LiftRestrictionResponse {}))
    }

    async fn add_signal(&self, request: Request<AddSignalRequest>) -> Reply<SignalFile> {
        self.take_signal(require(Feed, request)?).await.map(Response::new)
    }

    async fn list_signals(
        &self,
        request: Request<ListSignalsRequest>,
    ) -> Reply<ListSignalsResponse> {
        require(SeeCluster, request)?;
        Ok(Response::new(self.handle.ask(wire::signal_list).await?))
    }

    async fn remove_signal(
        &self,
        request: Request<RemoveSignalRequest>,
    ) -> Reply<RemoveSignalResponse> {
        let name = require(Feed, request)?.name;
        let withdraw = move |state: &mut State| state.signals.withdraw(&mut state.core, &name);
        let answer = |state: &State, withdrawn| wire::withdrawal(&state.signals, withdrawn);
        let answer = self.handle.change_then(withdraw, answer).await?;
        // Its currency or zone may have been in their way.
        self.context.retry_files.send_replace(());
        Ok(Response::new(answer))
    }

    async fn confirm_signal(
        &self,
        request: Request<ConfirmSignalRequest>,
    ) -> Reply<ConfirmSignalResponse> {
        let name = require(Feed, request)?.name;
        self.handle.change(move |state| state.signals.confirm(&mut state.core, &name)).await?;
        Ok(Response::new(ConfirmSignalResponse {}))
    }

    async fn issue_token(&self, request: Request<IssueTokenRequest>) -> Reply<IssueTokenResponse> {
        let secret = self.issue(require(Administer, request)?).await?;
        Ok(Response::new(IssueTokenResponse { secret }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        require(Administer, request)?;
        Ok(Response::new(ListTokensResponse { tokens: self.tokens().await? }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Reply<RevokeTokenResponse> {
        self.revoke(require(Administer, request)?.name).await?;
        Ok(Response::new(RevokeTokenResponse {}))
    }

    async fn reload(&self, request: Request<ReloadRequest>) -> Reply<ReloadResponse> {
        require(Administer, request)?;
        self.reload_config().await.map(Response::new)
    }

    async fn shutdown(&self, request: Request<ShutdownRequest>) -> Reply<ShutdownResponse> {
        require(Administer, request)?;
        let count =
            |state: &State| state.core.cluster.jobs().filter(|job| job.is_live()).count() as u32;
        let unfinished = self.handle.ask(count).await?;
        self.stop.cancel();
        self.handle.wait_until(|state| state.agents.are_quiet(&state.core)).await?;
        Ok(Response::new(ShutdownResponse { unfinished }))
    }
}
