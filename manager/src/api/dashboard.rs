//! The way to the dashboard, and the token for its link.

use ebbtide_proto::v1;
use tonic::{Request, Status};

use super::Services;
use super::access::{self, Right};
use crate::model::{Digest, IssuedToken, Role, clock, digest, new_secret};

const TOKEN_NAME: &str = "dashboard";

impl Services {
    pub(super) async fn dashboard(
        &self,
        request: Request<v1::GetDashboardRequest>,
    ) -> Result<v1::GetDashboardResponse, Status> {
        let caller = access::caller(&request)?.clone();
        access::require(Right::SeeJobs, request)?;
        let page = self.dashboard.clone()?;
        // A viewer who got the shared token would keep it when their own is revoked.
        let viewer =
            if caller.role == Role::Viewer { caller.token } else { self.shared_viewer().await? };
        let (listens_on, token) = (page.address.to_string(), page.token(&viewer));
        Ok(v1::GetDashboardResponse { host: page.host, listens_on, token })
    }

    /// Nobody gets its secret. It exists so that the links that stand for it can be revoked.
    async fn shared_viewer(&self) -> Result<Digest, Status> {
        let _turn = self.token_changes.lock().await;
        match self.store.tokens().await?.into_iter().find(|it| it.name == TOKEN_NAME) {
            Some(token) if token.role == Role::Viewer => Ok(token.digest),
            Some(_) => Err(Status::already_exists(format!(
                "another token is named {TOKEN_NAME}; run `ebbtide token revoke {TOKEN_NAME}`"
            ))),
            None => {
                let (name, digest) = (TOKEN_NAME.into(), digest(&new_secret()?));
                let (role, issued_at) = (Role::Viewer, clock::now());
                self.grant(IssuedToken { name, role, digest: digest.clone(), issued_at }).await?;
                Ok(digest)
            }
        }
    }
}
