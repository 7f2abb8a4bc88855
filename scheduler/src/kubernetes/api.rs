//! A small client of the Kubernetes API, for a process in a pod.

use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_proto::text::shorten;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Body;
use ureq::http::{Response, StatusCode, header};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{DEADLINE, Error};

const PAGE_ITEMS: usize = 500;
/// A list from the server's cache has no pages. It is parsed as it arrives, and little is kept.
const MOST_ANSWER_BYTES: u64 = 4 << 30;
/// Such a list may take as long as the server allows any request by default.
const LIST_DEADLINE: Duration = Duration::from_secs(60);
const MOST_COMPLAINT_BYTES: u64 = 64 << 10;
/// How many characters of the server's complaint are passed on.
const LONGEST_COMPLAINT: usize = 300;
/// How many times a request is sent while the server answers with `Retry-After`.
const TRIES: usize = 3;
/// A `Retry-After` up to this long is slept through. During a longer one, calls fail at once.
const LONGEST_SLEEP: Duration = Duration::from_secs(3);
/// A longer `Retry-After` is cut to this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Api {
    client: ureq::Agent,
    /// `https://HOST:PORT`.
    server: String,
    /// The folder of the service account's files.
    account: PathBuf,
    /// The server has asked for no requests before this time.
    quiet_until: Instant,
}

/// How recent a list has to be.
#[derive(Clone, Copy)]
pub(super) enum Freshness {
    /// It shows every change so far. Before Kubernetes 1.31, that means a scan of etcd.
    Latest,
    /// It comes from the server's cache, and shows the change with this resource version.
    NotOlderThan(u64),
    /// It comes from the server's cache, however far behind that is.
    Cached,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    next_page: String,
}

/// Makes text safe for a URL's path or query.
pub(super) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Api {
    pub(super) fn new(account: &Path) -> Result<Self, Error> {
        let variable = |name| std::env::var(name).map_err(|_| Error::NotInPod(name));
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        let is_ipv6 = host.contains(':');
        let server = if is_ipv6 {
            format!("https://[{host}]:{port}")
        } else {
            format!("https://{host}:{port}")
        };
        Ok(Self {
            client: client_trusting(&read(account, "ca.crt")?),
            server,
            account: account.into(),
            quiet_until: Instant::now(),
        })
    }

    /// The namespace that the service account is in.
    pub(super) fn namespace(&self) -> Result<String, Error> {
        Ok(read(&self.account, "namespace")?.trim().into())
    }

    /// Reads one object, if there is one of that name.
    pub(super) fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>, Error> {
        let response = self.send(path, None, DEADLINE)?;
        // A name that no object can have is a bad request.
        if [StatusCode::NOT_FOUND, StatusCode::BAD_REQUEST].contains(&response.status()) {
            return Ok(None);
        }
        self.body_of(response).map(Some)
    }

    /// Merges `patch` into an object, and returns the result. It returns `None` if the patch names
    /// a `resourceVersion`, and someone else has changed the object since.
    pub(super) fn patch<T: DeserializeOwned>(
        &mut self,
        path: &str,
        patch: &Value,
    ) -> Result<Option<T>, Error> {
        let response = self.send(path, Some(patch), DEADLINE)?;
        if response.status() == StatusCode::CONFLICT {
            return Ok(None);
        }
        self.body_of(response).map(Some)
    }

    /// Lists the objects at `path` that fit a field selector.
    pub(super) fn list<T: DeserializeOwned>(
        &mut self,
        path: &str,
        selector: &str,
        freshness: Freshness,
    ) -> Result<Vec<T>, Error> {
        // Older servers pass by their cache for a list that has both a limit and a version.
        let query = match freshness {
            Freshness::Latest => format!("limit={PAGE_ITEMS}"),
            Freshness::NotOlderThan(version) => {
                format!("resourceVersion={version}&resourceVersionMatch=NotOlderThan")
            }
            Freshness::Cached => "resourceVersion=0".into(),
        };
        let first_page = format!("{path}?{query}&fieldSelector={}", escaped(selector));
        let mut page_path = first_page.clone();
        let mut items = Vec::new();
        loop {
            let response = self.send(&page_path, None, LIST_DEADLINE)?;
            let page: Page<T> = self.body_of(response)?;
            items.extend(page.items.unwrap_or_default());
            if page.metadata.next_page.is_empty() {
                return Ok(items);
            }
            page_path = format!(
                "{first_page}&continue={}",
                escaped(&page.metadata.next_page)
            );
        }
    }

    /// Sends a GET or a PATCH, and sends it again if the server asks for that.
    fn send(
        &mut self,
        path: &str,
        patch: Option<&Value>,
        deadline: Duration,
    ) -> Result<Response<Body>, Error> {
        let mut tries = 0;
        loop {
            let pause = self.quiet_until.saturating_duration_since(Instant::now());
            if pause > LONGEST_SLEEP {
                return Err(unavailable("it is overloaded, and has asked for a pause"));
            }
            std::thread::sleep(pause);

            let response = self.send_once(path, patch, deadline)?;
            let Some(pause) = retry_after(&response) else {
                return Ok(response);
            };
            self.quiet_until = Instant::now() + pause;
            tries += 1;
            if tries == TRIES {
                return Ok(response);
            }
        }
    }

    fn send_once(
        &self,
        path: &str,
        patch: Option<&Value>,
        deadline: Duration,
    ) -> Result<Response<Body>, Error> {
        let url = format!("{}/{path}", self.server);
        // The token is read for each request, since it is replaced every hour.
        let bearer = format!("Bearer {}", read(&self.account, "token")?.trim());
        let sent = match patch {
            None => {
                let request = self.client.get(url).header(header::AUTHORIZATION, bearer);
                request
                    .config()
                    .timeout_global(Some(deadline))
                    .build()
                    .call()
            }
            Some(patch) => self
                .client
                .patch(url)
                .header(header::AUTHORIZATION, bearer)
                .content_type("application/merge-patch+json")
                .send(patch.to_string()),
        };
        sent.map_err(connection_error)
    }

    /// The JSON of a successful answer. Any other answer is an error, with the server's message.
    fn body_of<T: DeserializeOwned>(&self, mut response: Response<Body>) -> Result<T, Error> {
        let status = response.status();
        if !status.is_success() {
            let complaint = format!("{status}: {}", complaint_in(&mut response));
            // A server that has just started forbids everything, until it has read its roles.
            let is_starting = status == StatusCode::FORBIDDEN && !self.is_ready();
            if is_transient(status) || is_starting {
                return Err(unavailable(complaint));
            }
            return Err(Error::Api(complaint));
        }
        let body = response.body_mut().with_config().limit(MOST_ANSWER_BYTES);
        serde_json::from_reader(BufReader::new(body.reader())).map_err(|error| {
            let was_cut_off = error.is_io() || error.is_eof();
            if was_cut_off {
                unavailable(error)
            } else {
                Error::Api(format!("its answer cannot be read: {error}"))
            }
        })
    }

    fn is_ready(&self) -> bool {
        let response = self.send_once("readyz", None, DEADLINE);
        response.is_ok_and(|response| response.status().is_success())
    }
}

fn unavailable(problem: impl ToString) -> Error {
    Error::Unavailable {
        program: "the Kubernetes API".into(),
        problem: problem.to_string(),
    }
}

/// Of the ways to get no answer, only a wrong address or certificate does not pass by itself.
fn connection_error(error: ureq::Error) -> Error {
    let is_misconfigured = match &error {
        ureq::Error::Io(error) => error.kind() == ErrorKind::InvalidData,
        ureq::Error::Tls(_) | ureq::Error::Rustls(_) => true,
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => true,
        _ => false,
    };
    if is_misconfigured {
        return Error::Api(error.to_string());
    }
    unavailable(error)
}

/// `GONE` means that a list has taken so long that its next page has expired.
fn is_transient(status: StatusCode) -> bool {
    let client_errors = [
        StatusCode::TOO_MANY_REQUESTS,
        StatusCode::REQUEST_TIMEOUT,
        StatusCode::GONE,
    ];
    status.is_server_error() || client_errors.contains(&status)
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    if !is_transient(response.status()) {
        return None;
    }
    let seconds = response.headers().get(header::RETRY_AFTER)?;
    let seconds = seconds.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

/// Most complaints are JSON. Those of the server's rate limit, or of a proxy, are plain text.
fn complaint_in(response: &mut Response<Body>) -> String {
    let body = response
        .body_mut()
        .with_config()
        .limit(MOST_COMPLAINT_BYTES);
    let text = body.read_to_string().unwrap_or_default();
    let json: Value = serde_json::from_str(&text).unwrap_or_default();
    let message = json["message"].as_str().unwrap_or(&text);
    shorten(message.trim(), LONGEST_COMPLAINT).to_string()
}

/// A client that trusts only the cluster's CAs, and sends its token through no proxy or redirect.
fn client_trusting(pem: &str) -> ureq::Agent {
    let mut roots = Vec::new();
    for item in parse_pem(pem.as_bytes()) {
        if let Ok(PemItem::Certificate(certificate)) = item {
            roots.push(certificate);
        }
    }
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(fleet_rpc::tls::provider()))
        .root_certs(RootCerts::new_with_certs(&roots))
        .build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(DEADLINE))
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent("fleetctl")
        .build();
    config.into()
}

fn read(account: &Path, name: &str) -> Result<String, Error> {
    let path = account.join(name);
    std::fs::read_to_string(&path).map_err(|problem| Error::ServiceAccount { path, problem })
}
