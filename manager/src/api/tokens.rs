//! Issuing and revoking people's tokens. Only their digests are stored.

use ebbtide_proto::v1;
use tonic::Status;

use super::{Services, wire};
use crate::engine::State;
use crate::model::{IssuedToken, Role, clock, digest, new_secret};
use crate::store::Write;

const ROLES: [(Role, v1::Role); 4] = [
    (Role::Admin, v1::Role::Admin),
    (Role::Submitter, v1::Role::Submitter),
    (Role::Staff, v1::Role::Staff),
    (Role::Viewer, v1::Role::Viewer),
];

impl Services {
    /// Returns the secret.
    pub(super) async fn issue(&self, request: v1::IssueTokenRequest) -> Result<String, Status> {
        let role = ROLES.iter().find(|(_, role)| *role == request.role());
        let &(role, _) = role.ok_or_else(|| wire::invalid("give the token a role"))?;
        let name = wire::name("a token's name", request.name)?;
        let name = name.ok_or_else(|| wire::invalid("give the token a name, to revoke it by"))?;
        let secret = new_secret()?;
        let token = IssuedToken { name, role, digest: digest(&secret), issued_at: clock::now() };

        let _turn = self.token_changes.lock().await;
        if self.store.tokens().await?.iter().any(|other| other.name == token.name) {
            let message = format!("there is a token named {}; revoke it first", token.name);
            return Err(Status::already_exists(message));
        }
        self.grant(token).await?;
        Ok(secret)
    }

    /// On the event loop, so that a caller who hangs up leaves no token that is stored but unknown.
    pub(super) async fn grant(&self, token: IssuedToken) -> Result<(), Status> {
        let (gate, digest, role) = (self.gate.clone(), token.digest.clone(), token.role);
        let store = |state: &mut State| {
            state.core.write(Write::IssueToken(token));
            Ok(())
        };
        Ok(self.handle.change_then(store, move |_, ()| gate.admit(digest, role)).await?)
    }

    pub(super) async fn revoke(&self, name: String) -> Result<(), Status> {
        let _turn = self.token_changes.lock().await;
        let token = self.store.tokens().await?.into_iter().find(|token| token.name == name);
        let token = token.ok_or_else(|| {
            Status::not_found(format!("no token is named {name}; `ebbtide token list` shows them"))
        })?;
        // If the commit fails, the token had better be useless until a restart than still good.
        self.gate.revoke(&token.digest);
        self.handle.apply(|state| state.core.write(Write::RevokeToken { name })).await?;
        // Restoring the newest backup must not bring the token back.
        self.backup_wanted.notify_one();
        Ok(())
    }

    pub(super) async fn tokens(&self) -> Result<Vec<v1::Token>, Status> {
        let describe = |token: IssuedToken| v1::Token {
            role: ROLES.iter().find(|(role, _)| *role == token.role).map_or(0, |&(_, r)| r.into()),
            issued_at: wire::timestamp(token.issued_at),
            name: token.name,
        };
        Ok(self.store.tokens().await?.into_iter().map(describe).collect())
    }
}
