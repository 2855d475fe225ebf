//! What is served, and to whom. The page's own files hold no data, and need no token.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::observer::Observer;
use super::tables::Selection;
use super::{metrics, overview};
use crate::api::{PageTokens, access};
use crate::model::Digest;

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const JSON: &str = "application/json";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const FILES: [(&str, &str, &str); 10] = [
    ("/", HTML, include_str!("assets/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/style.css", CSS, include_str!("assets/style.css")),
    ("/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/manager.js", SCRIPT, include_str!("assets/manager.js")),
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

pub fn router(
    observer: Arc<Observer>,
    tokens: PageTokens,
    port_released: CancellationToken,
) -> Router {
    let data = Router::new()
        .route("/overview", get(overview))
        .route("/metrics", get(metrics))
        .route("/tokens", get(tokens_ahead).with_state(tokens.clone()))
        .route_layer(middleware::from_fn_with_state((tokens, port_released), require_viewer));
    let with_file = |router: Router<_>, (path, kind, content): (_, &'static str, &'static str)| {
        router.route(path, get(move || async move { reply(kind, content) }))
    };
    FILES.into_iter().fold(data, with_file).with_state(observer)
}

async fn require_viewer(
    State((tokens, port_released)): State<(PageTokens, CancellationToken)>,
    mut request: Request,
    next: Next,
) -> Response {
    // A connection outlasts the port, and from then on the token may be a stranger's.
    let viewer = match port_released.is_cancelled() {
        true => Err(Status::unavailable("it is stopping")),
        false => access::bearer(request.headers()).and_then(|secret| tokens.identify(secret)),
    };
    let response = match viewer {
        Ok(viewer) => {
            request.extensions_mut().insert(viewer);
            next.run(request).await
        }
        Err(refusal) => HttpError(refusal).into_response(),
    };
    ([("ebbtide-mark", tokens.mark())], response).into_response()
}

async fn overview(State(observer): State<Arc<Observer>>, uri: Uri) -> Result<Response, HttpError> {
    let selection = Selection::from_query(uri.query().unwrap_or_default());
    Ok(reply(JSON, overview::gather(&observer, &selection).await?.to_string()))
}

async fn metrics(State(observer): State<Arc<Observer>>) -> Result<Response, HttpError> {
    let picture = observer.picture().await?;
    let text = metrics::encode(&picture, &observer.events);
    Ok(reply(OPEN_METRICS, text.map_err(|error| Status::internal(error.to_string()))?))
}

async fn tokens_ahead(
    State(tokens): State<PageTokens>,
    Extension(viewer): Extension<Digest>,
) -> Response {
    reply(JSON, serde_json::json!(tokens.ahead(&viewer)).to_string())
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
