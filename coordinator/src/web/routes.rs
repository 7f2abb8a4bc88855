//! The routes. They are a public contract.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_platform::unix_ms;
use fleet_proto::{Progress, Run};
use fleet_report::html::{self, served};
use fleet_report::metrics;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use tonic::{Code, Status};

use crate::executor::Request;
use crate::reports::unpack;
use crate::services::Services;

const HTML: &str = "text/html; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const RUNS_LISTED: u32 = 200;
/// A run tells its progress only while someone watches, twice a second.
const FOR_PROGRESS: std::time::Duration = std::time::Duration::from_secs(2);

fn encoded(text: String, gzip: bool) -> io::Result<Vec<u8>> {
    if !gzip {
        return Ok(text.into());
    }
    let mut out = GzEncoder::new(Vec::new(), Compression::fast());
    out.write_all(text.as_bytes()).and_then(|()| out.finish())
}

async fn progress(services: &Services, run: &Run) -> Result<Option<Progress>, Status> {
    let Some(mut watched) = services.ask(|reply| Request::Watch(run.id, reply)).await? else {
        return Ok(None);
    };
    tokio::time::timeout(FOR_PROGRESS, watched.changed())
        .await
        .ok();
    Ok(Some(watched.borrow().clone()))
}

async fn run_page(services: &Services, id: &str, gzip: bool) -> Result<Vec<u8>, Status> {
    let id = if id == "latest" {
        Some(0)
    } else {
        id.parse().ok().filter(|&id| id > 0)
    };
    let run = services
        .find(id.ok_or_else(|| Status::not_found("a run has a number"))?)
        .await?;
    if let Some(progress) = progress(services, &run).await? {
        return Ok(encoded(served::live(&run, &progress), gzip)?);
    }
    let report = services.run_report(services.find(run.id).await?).await?;
    services
        .reports
        .turn()
        .await
        .work(move || encoded(served::report(&unpack(&report)?)?, gzip))
        .await
}

async fn metrics_page(services: &Services, gzip: bool) -> Result<Vec<u8>, Status> {
    let nodes = services
        .ask(|reply| Request::Nodes("all".into(), reply))
        .await?;
    let runs = services.store.unfinished_runs().await?.len();
    let webhooks = services.store.waiting_webhooks().await?;
    let own = metrics::of_coordinator(&nodes, runs, webhooks);
    drop(nodes);
    services
        .fleet_view("all", move |report| {
            encoded(metrics::of_report(&report, unix_ms()) + &own, gzip)
        })
        .await
}

async fn page(services: &Services, path: &str, gzip: bool) -> Result<Vec<u8>, Status> {
    match path.split_once('/').unwrap_or((path, "")) {
        ("", "") => {
            services
                .fleet_view("all", move |report| encoded(served::report(&report)?, gzip))
                .await
        }
        ("metrics", "") => metrics_page(services, gzip).await,
        ("runs", "") => Ok(encoded(
            served::runs(&services.store.runs(RUNS_LISTED).await?),
            gzip,
        )?),
        ("runs", id) => run_page(services, id, gzip).await,
        ("cards", name) => Ok(encoded(
            served::life(&unpack(&services.card_life(name.into()).await?)?),
            gzip,
        )?),
        _ => Err(Status::not_found("there is no such page")),
    }
}

pub async fn answer(
    services: &Services,
    request: &Parts,
    admitted: Result<(), Status>,
) -> Response<Full<Bytes>> {
    let path = percent_encoding::percent_decode_str(request.uri.path().trim_matches('/'))
        .decode_utf8_lossy();
    let gzip = request
        .headers
        .get(header::ACCEPT_ENCODING)
        .and_then(|it| it.to_str().ok())
        .is_some_and(|it| it.contains("gzip"));
    let body = match admitted {
        Ok(()) if [Method::GET, Method::HEAD].contains(&request.method) => {
            page(services, &path, gzip).await
        }
        Ok(()) => Err(Status::unimplemented("these pages can only be read")),
        Err(refusal) => Err(refusal),
    };
    let (status, extra) = match body.as_ref().map_err(Status::code) {
        Ok(_) => (
            StatusCode::OK,
            gzip.then_some((header::CONTENT_ENCODING, "gzip")),
        ),
        Err(Code::Unauthenticated) => (
            StatusCode::UNAUTHORIZED,
            Some((header::WWW_AUTHENTICATE, "Basic realm=\"fleetctl\"")),
        ),
        Err(Code::Unimplemented) => (
            StatusCode::METHOD_NOT_ALLOWED,
            Some((header::ALLOW, "GET, HEAD")),
        ),
        Err(Code::PermissionDenied) => (StatusCode::FORBIDDEN, None),
        Err(Code::NotFound | Code::InvalidArgument) => (StatusCode::NOT_FOUND, None),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, None),
    };
    let kind = if path == "metrics" && body.is_ok() {
        METRICS
    } else {
        HTML
    };
    let body = body
        .unwrap_or_else(|refusal| served::problem(&status.to_string(), refusal.message()).into());
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let usual = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let headers = response.headers_mut();
    headers.extend(
        usual
            .into_iter()
            .chain(extra)
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    let policy = HeaderValue::from_str(&format!(
        "{}; frame-ancestors 'none'",
        html::content_policy()
    ));
    headers.extend(policy.map(|policy| (header::CONTENT_SECURITY_POLICY, policy)));
    response
}
