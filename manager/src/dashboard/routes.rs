//! What is served, and to whom. The page's own files hold no data, and need no token.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::{self, HeaderMap, HeaderName};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tonic::{Code, Status};

use super::observer::Observer;
use super::tables::Selection;
use super::{metrics, overview};
use crate::api::access;
use crate::model::Role;

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const FILES: [(&str, &str, &str); 9] = [
    ("/", HTML, include_str!("assets/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/style.css", CSS, include_str!("assets/style.css")),
    ("/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/charts.js", SCRIPT, include_str!("assets/charts.js")),
    ("/tables.js", SCRIPT, include_str!("assets/tables.js")),
    ("/format.js", SCRIPT, include_str!("assets/format.js")),
    ("/uplot.css", CSS, include_str!("assets/vendor/uplot/uPlot.min.css")),
    ("/uplot.js", SCRIPT, include_str!("assets/vendor/uplot/uPlot.iife.min.js")),
];

const SAFEGUARDS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub fn router(observer: Arc<Observer>) -> Router {
    let data = Router::new().route("/overview", get(overview)).route("/metrics", get(metrics));
    let with_file = |router: Router<_>, (path, kind, content): (_, &'static str, &'static str)| {
        router.route(path, get(move || async move { reply(kind, content) }))
    };
    FILES.into_iter().fold(data, with_file).with_state(observer)
}

async fn overview(
    State(observer): State<Arc<Observer>>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    require_viewer(&observer, &headers)?;
    let selection = Selection::from_query(uri.query().unwrap_or_default());
    Ok(reply("application/json", overview::gather(&observer, &selection).await?.to_string()))
}

async fn metrics(
    State(observer): State<Arc<Observer>>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    require_viewer(&observer, &headers)?;
    let picture = observer.picture().await?;
    let text = metrics::encode(&picture, &observer.events);
    Ok(reply(OPEN_METRICS, text.map_err(|error| Status::internal(error.to_string()))?))
}

/// A token that can change things is turned down, so that nobody keeps sending one in the clear.
fn require_viewer(observer: &Observer, headers: &HeaderMap) -> Result<(), Status> {
    match observer.gate.identify(access::bearer(headers)?)?.role {
        Role::Viewer => Ok(()),
        _ => Err(Status::permission_denied("this takes a viewer's token, and no other")),
    }
}

fn reply(content_type: &'static str, body: impl IntoResponse) -> Response {
    (SAFEGUARDS, [(header::CONTENT_TYPE, content_type)], body).into_response()
}

struct HttpError(Status);

impl From<Status> for HttpError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let body = reply("text/plain; charset=utf-8", format!("{}\n", self.0.message()));
        match self.0.code() {
            Code::Unauthenticated => {
                let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
                (StatusCode::UNAUTHORIZED, challenge, body).into_response()
            }
            Code::PermissionDenied => (StatusCode::FORBIDDEN, body).into_response(),
            Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, body).into_response(),
            _ => (StatusCode::SERVICE_UNAVAILABLE, body).into_response(),
        }
    }
}
