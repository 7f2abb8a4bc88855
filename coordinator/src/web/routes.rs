//! Turns a request into a response. The routes, statuses and headers are a public contract.
//!
//! Each page has its JSON at the same path under `/api`.

use std::time::Duration;

use fleet_diagnosis::Report;
use fleet_platform::unix_ms;
use fleet_proto::ids::RunId;
use fleet_proto::{Progress, Run};
use fleet_report::html::{self, served};
use fleet_report::{lists, metrics};
use hyper::header;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use tonic::Status;

use super::connections::{Lane, Place};
use super::reply::{Reply, Response, set_header};
use super::visitor::{Visitor, header_text};
use crate::executor::Request;
use crate::reports::unpack;
use crate::services::Services;

const RUNS_LISTED: u32 = 200;
/// The id that stands for the newest run.
const LATEST_RUN: u64 = 0;
/// A run publishes its progress only while someone watches, so a page waits this long for it.
const PROGRESS_WAIT: Duration = Duration::from_secs(2);

/// Answers a request. The visitor is checked first, so a stranger learns nothing of the routes.
pub(super) async fn answer(
    services: &Services,
    visitor: &Visitor,
    place: &Place,
    request: &Parts,
) -> Response {
    let path = percent_decode_str(request.uri.path().trim_matches('/')).decode_utf8_lossy();
    let (json, path) = match first_part(&path) {
        ("api", rest) => (true, rest),
        _ => (false, &*path),
    };
    let reply = Reply {
        gzip: header_text(&request.headers, header::ACCEPT_ENCODING).contains("gzip"),
        json,
    };
    let answering = async {
        visitor.admit(&services.access, &request.headers)?;
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return Err(Status::unimplemented("these pages can only be read"));
        }
        let lane = if path == "metrics" {
            Lane::Metrics
        } else {
            Lane::Pages
        };
        place.wait_for_turn(lane).await;
        route(services, path, request, reply).await
    };
    let mut response = answering
        .await
        .unwrap_or_else(|error| reply.problem(&error));
    set_header(&mut response, header::CACHE_CONTROL, "no-store");
    set_header(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    let policy = format!("{}; frame-ancestors 'none'", html::content_policy());
    set_header(&mut response, header::CONTENT_SECURITY_POLICY, &policy);
    response
}

/// Splits a path at its first slash.
fn first_part(path: &str) -> (&str, &str) {
    path.split_once('/').unwrap_or((path, ""))
}

/// The nodes that `?nodes=` selects, as `--nodes` does.
fn selection_in(request: &Parts) -> String {
    let mut parameters = request.uri.query().unwrap_or_default().split('&');
    let nodes = parameters.find_map(|parameter| parameter.strip_prefix("nodes="));
    percent_decode_str(nodes.unwrap_or("all"))
        .decode_utf8_lossy()
        .into()
}

async fn route(
    services: &Services,
    path: &str,
    request: &Parts,
    reply: Reply,
) -> Result<Response, Status> {
    let selection = &selection_in(request);
    match first_part(path) {
        ("" | "fleet", "") => fleet_page(services, selection, reply).await,
        ("metrics", "") if !reply.json => metrics_page(services, request, reply).await,
        ("runs", "") => runs_page(services, reply).await,
        ("runs", id) => run_page(services, id, reply).await,
        ("nodes", "") => nodes_page(services, selection, reply).await,
        ("nodes", name) => {
            let history = services.node_history(name).await?;
            Ok(reply.either(&history, |history| Ok(served::node_history(history)))?)
        }
        ("slots", name) => {
            let history = services.slot_history(name).await?;
            Ok(reply.either(&history, |history| Ok(served::node_history(history)))?)
        }
        ("cards", name) => {
            let _turn = services.reports.turn().await;
            let history = services.card_history(name).await?;
            Ok(reply.either(&history, |history| Ok(served::card_history(history)))?)
        }
        _ => Err(Status::not_found("there is no such page")),
    }
}

async fn fleet_page(
    services: &Services,
    selection: &str,
    reply: Reply,
) -> Result<Response, Status> {
    let render = move |report| reply.either(&report, served::report);
    services.fleet_view(selection, render).await
}

/// With `?measurements=false` it leaves out the cards' figures, which are most of its size.
async fn metrics_page(
    services: &Services,
    request: &Parts,
    reply: Reply,
) -> Result<Response, Status> {
    let mut parameters = request.uri.query().unwrap_or_default().split('&');
    let write = if parameters.any(|parameter| parameter == "measurements=false") {
        metrics::without_measurements
    } else {
        metrics::of_report
    };
    let of_coordinator = coordinator_metrics(services).await?;
    let render = move |report| {
        let text = write(&report, unix_ms()) + &of_coordinator;
        reply.text(metrics::CONTENT_TYPE, &text)
    };
    services.fleet_view("all", render).await
}

async fn coordinator_metrics(services: &Services) -> Result<String, Status> {
    let runs = services.store.unfinished_runs().await?.len();
    let webhooks = services.store.waiting_webhooks().await?;
    Ok(metrics::of_coordinator(runs, webhooks))
}

async fn nodes_page(
    services: &Services,
    selection: &str,
    reply: Reply,
) -> Result<Response, Status> {
    let turn = services.reports.turn().await;
    let nodes = services
        .ask(|reply| Request::Nodes(selection.into(), reply))
        .await?;
    let render = move || {
        let nodes: Vec<_> = nodes.into_nodes().collect();
        if reply.json {
            reply.json(&lists::nodes_json(&nodes, env!("CARGO_PKG_VERSION")))
        } else {
            reply.html(&served::nodes(&nodes))
        }
    };
    turn.work(render).await
}

async fn runs_page(services: &Services, reply: Reply) -> Result<Response, Status> {
    let runs = services.store.runs(RUNS_LISTED).await?;
    if reply.json {
        let runs: Vec<_> = runs.iter().map(lists::run_json).collect();
        return Ok(reply.json(&runs)?);
    }
    Ok(reply.html(&served::runs(&runs))?)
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
        if !reply.json {
            return Ok(reply.html(&served::live(&run, &progress))?);
        }
        // The status tells a program that this is not yet the report.
        let mut response = reply.json(&served::live_json(&run, &progress))?;
        *response.status_mut() = StatusCode::ACCEPTED;
        return Ok(response);
    }
    // It may have ended only just now, so it is read again.
    let ended_run = services.find(run.id).await?;
    let report = services.run_report(ended_run).await?;
    let render = move || reply.either(&unpack::<Report>(&report)?, served::report);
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
