//! A small client of the Kubernetes API, for a process in a pod.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Response, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{DEADLINE, Error};

const PAGE_ITEMS: usize = 500;
const MOST_ANSWER_BYTES: u64 = 256 << 20;

pub(super) struct Api {
    client: ureq::Agent,
    /// `https://HOST:PORT`.
    server: String,
    /// The folder of the service account's files.
    account: PathBuf,
}

/// What came of a patch.
#[derive(PartialEq)]
pub(super) enum Patched {
    Applied,
    /// Someone else has changed the object since it was read.
    Conflict,
}

/// The elements of a JSON array. A missing field has none.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A JSON string. A missing field is empty.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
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
        })
    }

    /// The namespace that the service account is in.
    pub(super) fn namespace(&self) -> Result<String, Error> {
        Ok(read(&self.account, "namespace")?.trim().into())
    }

    fn url(&self, path: &str) -> String {
        format!("{}/api/v1/{path}", self.server)
    }

    /// The token is read for each request, since it is replaced every hour.
    fn authorization(&self) -> Result<String, Error> {
        Ok(format!("Bearer {}", read(&self.account, "token")?.trim()))
    }

    pub(super) fn get(&self, path: &str) -> Result<Value, Error> {
        let request = self
            .client
            .get(self.url(path))
            .header("Authorization", self.authorization()?);
        body_of(request.call().map_err(api_error)?)
    }

    /// Merges `patch` into an object. If it has a `resourceVersion`, only into that version.
    pub(super) fn patch(&self, path: &str, patch: &Value) -> Result<Patched, Error> {
        let request = self
            .client
            .patch(self.url(path))
            .header("Authorization", self.authorization()?)
            .content_type("application/merge-patch+json");
        let response = request.send(patch.to_string()).map_err(api_error)?;
        if response.status() == StatusCode::CONFLICT {
            return Ok(Patched::Conflict);
        }
        body_of(response)?;
        Ok(Patched::Applied)
    }

    /// Passes each object of a kind that fits a field selector to `take`, a page at a time.
    pub(super) fn for_each(
        &self,
        kind: &str,
        selector: &str,
        mut take: impl FnMut(&Value),
    ) -> Result<(), Error> {
        let list = format!(
            "{kind}?limit={PAGE_ITEMS}&fieldSelector={}",
            escaped(selector)
        );
        let mut next_page = String::new();
        loop {
            let page = self.get(&format!("{list}&continue={next_page}"))?;
            for item in items(&page["items"]) {
                take(item);
            }
            next_page = escaped(text(&page["metadata"]["continue"]));
            if next_page.is_empty() {
                return Ok(());
            }
        }
    }
}

fn api_error(error: impl ToString) -> Error {
    Error::Api(error.to_string())
}

/// The JSON of a successful answer. Any other answer is an error, with the server's message.
fn body_of(mut response: Response<Body>) -> Result<Value, Error> {
    let reader = response.body_mut().with_config().limit(MOST_ANSWER_BYTES);
    let bytes = reader.read_to_vec().map_err(api_error)?;
    let body: Value = serde_json::from_slice(&bytes).map_err(api_error)?;
    let status = response.status();
    if !status.is_success() {
        return Err(Error::Api(format!("{status}: {}", text(&body["message"]))));
    }
    Ok(body)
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
