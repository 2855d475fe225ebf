//! The way to the dashboard, and the token for its link.

use ebbtide_proto::v1;
use ebbtide_scheduler::Instant;
use ring::hmac;
use tonic::{Request, Status};

use super::Services;
use super::access::{self, Right};
use crate::model::{IssuedToken, Role, clock, digest};

const TOKEN_NAME: &str = "dashboard";

impl Services {
    pub(super) async fn dashboard(
        &self,
        request: Request<v1::GetDashboardRequest>,
    ) -> Result<v1::GetDashboardResponse, Status> {
        // A viewer who got the shared token would keep it when their own is revoked.
        let is_viewer = access::caller(&request)?.role == Role::Viewer;
        let own = access::bearer(request.metadata().as_ref())?.to_owned();
        access::require(Right::SeeJobs, request)?;
        let listens_on = self.dashboard.clone()?.to_string();
        let token = if is_viewer { own } else { self.shared_token().await? };
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
        Ok(v1::GetDashboardResponse { host, listens_on, token })
    }

    /// Derived from the time of its issue, so that it can be shown again without being stored.
    async fn shared_token(&self) -> Result<String, Status> {
        let key =
            self.context.folder.job_key().map_err(|error| Status::internal(error.to_string()))?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
        let derive = |issued_at: Instant| {
            hex::encode(hmac::sign(&key, format!("{TOKEN_NAME} {}", issued_at.millis()).as_bytes()))
        };
        let _turn = self.token_changes.lock().await;
        if let Some(token) = self.store.tokens().await?.iter().find(|it| it.name == TOKEN_NAME) {
            let secret = derive(token.issued_at);
            return (digest(&secret) == token.digest).then_some(secret).ok_or_else(|| {
                Status::already_exists(format!(
                    "another token is named {TOKEN_NAME}; run `ebbtide token revoke {TOKEN_NAME}`"
                ))
            });
        }
        let (role, issued_at) = (Role::Viewer, clock::now());
        let secret = derive(issued_at);
        let digest = digest(&secret);
        self.grant(IssuedToken { name: TOKEN_NAME.into(), role, digest, issued_at }).await?;
        Ok(secret)
    }
}
