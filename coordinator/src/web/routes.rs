//! Turns a request into a response. The routes, statuses and headers are a public contract.

use std::io::{self, Write};
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_platform::unix_ms;
use fleet_proto::ids::RunId;
use fleet_proto::{Progress, Run};
use fleet_report::html::{self, served};
use fleet_report::metrics;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use tonic::{Code, Status};

use super::visitor::{Visitor, header_text};
use crate::executor::Request;
use crate::reports::unpack;
use crate::services::Services;

type Response = hyper::Response<Full<Bytes>>;

const HTML: &str = "text/html; charset=utf-8";
const RUNS_LISTED: u32 = 200;
/// The id that stands for the newest run.
const LATEST_RUN: u64 = 0;
/// A run publishes its progress only while someone watches, so a page waits this long for it.
const PROGRESS_WAIT: Duration = Duration::from_secs(2);

/// Answers a request. The visitor is checked first, so a stranger learns nothing of the routes.
pub(super) async fn answer(services: &Services, visitor: &Visitor, request: &Parts) -> Response {
    let mut response = route(services, visitor, request)
        .await
        .unwrap_or_else(problem);
    set_header(&mut response, header::CACHE_CONTROL, "no-store");
    set_header(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    let policy = format!("{}; frame-ancestors 'none'", html::content_policy());
    set_header(&mut response, header::CONTENT_SECURITY_POLICY, &policy);
    response
}

async fn route(
    services: &Services,
    visitor: &Visitor,
    request: &Parts,
) -> Result<Response, Status> {
    visitor.admit(&services.access, &request.headers)?;
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Err(Status::unimplemented("these pages can only be read"));
    }
    let reply = Reply {
        gzip: header_text(&request.headers, header::ACCEPT_ENCODING).contains("gzip"),
    };
    let path = percent_decode_str(request.uri.path().trim_matches('/')).decode_utf8_lossy();
    match path.split_once('/').unwrap_or((&path, "")) {
        ("", "") => fleet_page(services, reply).await,
        ("metrics", "") => metrics_page(services, reply).await,
        ("runs", "") => runs_page(services, reply).await,
        ("runs", id) => run_page(services, id, reply).await,
        ("cards", name) => card_page(services, name, reply).await,
        _ => Err(Status::not_found("there is no such page")),
    }
}

async fn fleet_page(services: &Services, reply: Reply) -> Result<Response, Status> {
    let render = move |report| reply.ok(HTML, served::report(&report)?);
    services.fleet_view("all", render).await
}

async fn metrics_page(services: &Services, reply: Reply) -> Result<Response, Status> {
    let of_coordinator = coordinator_metrics(services).await?;
    let render = move |report| {
        let text = metrics::of_report(&report, unix_ms()) + &of_coordinator;
        reply.ok(metrics::CONTENT_TYPE, text)
    };
    services.fleet_view("all", render).await
}

async fn coordinator_metrics(services: &Services) -> Result<String, Status> {
    let runs = services.store.unfinished_runs().await?.len();
    let webhooks = services.store.waiting_webhooks().await?;
    Ok(metrics::of_coordinator(runs, webhooks))
}

async fn runs_page(services: &Services, reply: Reply) -> Result<Response, Status> {
    let runs = services.store.runs(RUNS_LISTED).await?;
    Ok(reply.ok(HTML, served::runs(&runs))?)
}

/// A run's progress while it goes on, and then its report.
async fn run_page(services: &Services, id: &str, reply: Reply) -> Result<Response, Status> {
    let id = match id.parse() {
        Ok(number @ 1..) => number,
        _ if id == "latest" => LATEST_RUN,
        _ => return Err(Status::not_found("give a run's number, or `latest`")),
    };
    let run = services.find(id).await?;
    if let Some(progress) = progress(services, &run).await? {
        return Ok(reply.ok(HTML, served::live(&run, &progress))?);
    }
    // It may have ended only just now, so it is read again.
    let ended_run = services.find(run.id).await?;
    let report = services.run_report(ended_run).await?;
    let render = move || reply.ok(HTML, served::report(&unpack(&report)?)?);
    services.reports.turn().await.work(render).await
}

/// How far a run has come, unless it has ended.
async fn progress(services: &Services, run: &Run) -> Result<Option<Progress>, Status> {
    let Some(mut watched) = services
        .ask(|reply| Request::Watch(RunId(run.id), reply))
        .await?
    else {
        return Ok(None);
    };
    // If nothing new comes in time, the last that was published will do.
    tokio::time::timeout(PROGRESS_WAIT, watched.changed())
        .await
        .ok();
    Ok(Some(watched.borrow().clone()))
}

async fn card_page(services: &Services, name: &str, reply: Reply) -> Result<Response, Status> {
    let history = unpack(&services.card_life(name.into()).await?)?;
    Ok(reply.ok(HTML, served::card_history(&history))?)
}

/// How the client wants its answer.
#[derive(Clone, Copy)]
struct Reply {
    gzip: bool,
}

impl Reply {
    /// A large fleet's page is tens of MiB. It is compressed here, on the thread that made it and
    /// before the next one is begun, so that a slow client holds only the compressed bytes.
    fn ok(self, content_type: &str, text: String) -> io::Result<Response> {
        if !self.gzip {
            return Ok(response(content_type, text));
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes())?;
        let mut response = response(content_type, encoder.finish()?);
        set_header(&mut response, header::CONTENT_ENCODING, "gzip");
        Ok(response)
    }
}

/// The page that says why a request was refused or failed.
fn problem(error: Status) -> Response {
    let status = match error.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound | Code::InvalidArgument => StatusCode::NOT_FOUND,
        Code::Unimplemented => StatusCode::METHOD_NOT_ALLOWED,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let mut response = response(HTML, served::problem(&status.to_string(), error.message()));
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        set_header(
            &mut response,
            header::WWW_AUTHENTICATE,
            "Basic realm=\"fleetctl\"",
        );
    } else if status == StatusCode::METHOD_NOT_ALLOWED {
        set_header(&mut response, header::ALLOW, "GET, HEAD");
    }
    response
}

fn response(content_type: &str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    set_header(&mut response, header::CONTENT_TYPE, content_type);
    response
}

/// Every value is our own and is plain ASCII, so none is refused.
fn set_header(response: &mut Response, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}
