//! Who is calling, and what they may do.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::header::{AUTHORIZATION, HeaderMap};
use ebbtide_scheduler::{Instant, JobId};
use ring::hmac;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::model::{Digest, Role, clock, digest};

/// What one person's token may ask, on average and at once.
const CALLS_A_SECOND: f64 = 1000.0;
const BURST: f64 = 10_000.0;

/// What a call needs.
#[derive(Clone, Copy, Debug)]
pub enum Right {
    /// The cluster as a whole: its status, signals and restrictions.
    SeeCluster,
    SeeJobs,
    RunJobs,
    Feed,
    Administer,
    Attach,
}

impl Role {
    pub fn has(self, right: Right) -> bool {
        use Role::{Admin, Agent, Staff, Submitter, Viewer};
        match right {
            Right::SeeCluster => matches!(self, Admin | Submitter | Staff | Viewer),
            Right::SeeJobs => matches!(self, Admin | Submitter | Viewer),
            Right::RunJobs => matches!(self, Admin | Submitter),
            Right::Feed => matches!(self, Admin | Staff),
            Right::Administer => self == Admin,
            Right::Attach => self == Agent,
        }
    }
}

/// Knows every valid token, and turns strangers away before their message is read.
#[derive(Clone)]
pub struct Gate {
    holders: Arc<Mutex<HashMap<Digest, Holder>>>,
    job_key: hmac::Key,
}

struct Holder {
    role: Role,
    calls_left: f64,
    last_call: Instant,
}

#[derive(Clone)]
pub struct Caller {
    pub role: Role,
    pub token: Digest,
}

impl Gate {
    pub fn new(job_key: &str) -> Self {
        Self {
            holders: Arc::default(),
            job_key: hmac::Key::new(hmac::HMAC_SHA256, job_key.as_bytes()),
        }
    }

    pub fn admit(&self, token: Digest, role: Role) {
        self.holders().insert(token, Holder { role, calls_left: BURST, last_call: clock::now() });
    }

    pub fn revoke(&self, token: &Digest) {
        self.holders().remove(token);
    }

    /// For streams, which outlast the check at their start.
    pub fn recheck(&self, caller: &Caller) -> Result<(), Status> {
        if self.holders().contains_key(&caller.token) { Ok(()) } else { Err(unknown_token()) }
    }

    /// Derived, so that it need not be stored. It is of no use once the job has ended.
    pub fn job_token(&self, job: JobId) -> String {
        format!("job-{job}-{}", hex::encode(hmac::sign(&self.job_key, &job.0.to_be_bytes())))
    }

    /// Tells this instance's Slurm jobs from another's, and gives nothing away.
    pub fn instance_id(&self) -> String {
        hex::encode(&hmac::sign(&self.job_key, b"the instance").as_ref()[..4])
    }

    /// One that outlasts the manager.
    pub fn derive_key(&self, purpose: &str) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&self.job_key, purpose.as_bytes()).as_ref())
    }

    pub fn identify(&self, secret: &str) -> Result<Caller, Status> {
        let token = digest(secret);
        match self.job_named_by(secret) {
            Some(job) => Ok(Caller { role: Role::Job(job), token }),
            None => self.holder_of(token),
        }
    }

    /// The digest of the viewer's token that `secret` is, or that it `stands_for`. A token that can
    /// change things is turned down, so that nobody keeps sending one in the clear.
    pub fn identify_viewer(
        &self,
        secret: &str,
        stands_for: impl Fn(&Digest) -> bool,
    ) -> Result<Digest, Status> {
        let stood_for = self.holders().keys().find(|token| stands_for(token)).cloned();
        match stood_for.map_or_else(|| self.identify(secret), |token| self.holder_of(token))? {
            Caller { role: Role::Viewer, token } => Ok(token),
            _ => Err(Status::permission_denied("this takes a viewer's token, and no other")),
        }
    }

    fn holder_of(&self, token: Digest) -> Result<Caller, Status> {
        let mut holders = self.holders();
        let holder = holders.get_mut(&token).ok_or_else(unknown_token)?;
        if holder.role != Role::Agent {
            holder.spend_a_call()?;
        }
        Ok(Caller { role: holder.role, token })
    }

    fn job_named_by(&self, secret: &str) -> Option<JobId> {
        let (id, signature) = secret.strip_prefix("job-")?.split_once('-')?;
        let id: u64 = id.parse().ok()?;
        hmac::verify(&self.job_key, &id.to_be_bytes(), &hex::decode(signature).ok()?).ok()?;
        Some(JobId(id))
    }

    fn holders(&self) -> MutexGuard<'_, HashMap<Digest, Holder>> {
        self.holders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Holder {
    fn spend_a_call(&mut self) -> Result<(), Status> {
        let now = clock::now();
        let earned = (now - self.last_call).secs() * CALLS_A_SECOND;
        (self.calls_left, self.last_call) = ((self.calls_left + earned).min(BURST), now);
        if self.calls_left < 1.0 {
            let message =
                format!("this token makes over {CALLS_A_SECOND} calls a second; slow down");
            return Err(Status::resource_exhausted(message));
        }
        self.calls_left -= 1.0;
        Ok(())
    }
}

impl Interceptor for Gate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let caller = self.identify(bearer(request.metadata().as_ref())?)?;
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}

/// The token that a request was sent with.
pub fn bearer(headers: &HeaderMap) -> Result<&str, Status> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    header.and_then(|header| header.strip_prefix("Bearer ")).map(str::trim).ok_or_else(|| {
        Status::unauthenticated("send a token in the header `authorization: Bearer TOKEN`")
    })
}

fn unknown_token() -> Status {
    Status::unauthenticated("the token is wrong or was revoked; ask the admin for a new one")
}

pub fn caller<T>(request: &Request<T>) -> Result<&Caller, Status> {
    request.extensions().get().ok_or_else(unknown_token)
}

/// The request's message, if its caller has `right`.
pub fn require<T>(right: Right, request: Request<T>) -> Result<T, Status> {
    if caller(&request)?.role.has(right) {
        return Ok(request.into_inner());
    }
    Err(Status::permission_denied(match right {
        Right::SeeCluster => "this needs a person's token, not an agent's or a job's",
        Right::SeeJobs => "this needs a viewer's, a submitter's or the admin's token",
        Right::RunJobs => "this needs a submitter's or the admin's token",
        Right::Feed => "this needs a staff token or the admin's",
        Right::Administer => "this needs the admin's token",
        Right::Attach => "this needs the agents' token",
    }))
}

/// The job that is calling, and its message.
pub fn require_job<T>(request: Request<T>) -> Result<(JobId, T), Status> {
    match caller(&request)?.role {
        Role::Job(job) => Ok((job, request.into_inner())),
        _ => Err(Status::permission_denied("this needs the job's token, from EBBTIDE_JOB_TOKEN")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_token_speaks_for_its_own_job_alone() {
        let gate = Gate::new("key");
        let token = gate.job_token(JobId(7));
        assert_eq!(gate.identify(&token).unwrap().role, Role::Job(JobId(7)));
        assert!(gate.identify(&token.replacen("job-7", "job-8", 1)).is_err());
        assert!(Gate::new("another key").identify(&token).is_err());
    }

    #[test]
    fn a_token_that_has_used_up_its_calls_is_slowed_down() {
        let ahead = clock::now() + ebbtide_scheduler::Span::from_hours(1);
        let mut holder = Holder { role: Role::Viewer, calls_left: 0.0, last_call: ahead };
        assert_eq!(holder.spend_a_call().unwrap_err().code(), tonic::Code::ResourceExhausted);
    }
}
