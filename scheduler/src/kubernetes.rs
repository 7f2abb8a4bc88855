//! Kubernetes, through its API and a service account. Taints add up, so no one else's is ever touched.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{DEADLINE, Mark, NodeState, Scheduler, View};

const TAINTS: [(Mark, &str); 2] = [
    (Mark::Quarantine, "fleetctl/quarantine"),
    (Mark::Hold, "fleetctl/hold"),
];
const REASON: &str = "fleetctl/reason";
const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// For more nodes than this, one list of all pods is cheaper than a list for each.
const NODES_ASKED_ONE_BY_ONE: usize = 16;
const MOST_ANSWER_BYTES: u64 = 256 << 20;
/// A kubelet writes to its node too.
const TRIES_AFTER_A_CONFLICT: usize = 5;

pub struct Kubernetes {
    client: ureq::Agent,
    server: String,
    account: PathBuf,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn words(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// A claim may be for any device, and is taken to be for a GPU.
fn has_gpus(pod: &Value) -> bool {
    let containers = ["containers", "initContainers"]
        .into_iter()
        .flat_map(|kind| items(&pod["spec"][kind]));
    let mut limits = containers
        .filter_map(|it| it["resources"]["limits"].as_object())
        .flatten();
    limits.any(|(name, amount)| name.starts_with("nvidia.com/") && amount != "0")
        || items(&pod["spec"]["resourceClaims"]).next().is_some()
}

impl Kubernetes {
    /// `account` holds `ca.crt`, `token` and `namespace`, as a pod is given them.
    pub fn new(account: &Path) -> Result<Self, String> {
        let variable =
            |name| std::env::var(name).map_err(|_| format!("{name} is not set, as it is in a pod"));
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        let server = if host.contains(':') {
            format!("https://[{host}]:{port}")
        } else {
            format!("https://{host}:{port}")
        };
        let pem = read(account, "ca.crt")?;
        let roots = parse_pem(pem.as_bytes()).flatten().filter_map(|item| {
            if let PemItem::Certificate(it) = item {
                Some(it)
            } else {
                None
            }
        });
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(fleet_rpc::tls::provider()))
            .root_certs(RootCerts::new_with_certs(&roots.collect::<Vec<_>>()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(DEADLINE))
            .proxy(None);
        let client = config
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent("fleetctl")
            .build()
            .into();
        Ok(Self {
            client,
            server,
            account: account.into(),
        })
    }

    /// With a `patch`, it is merged in. `None` if someone else has changed the object meanwhile.
    fn call(&self, path: &str, patch: Option<Value>) -> Result<Option<Value>, String> {
        // The token is replaced every hour.
        let request = Request::builder()
            .method(if patch.is_some() {
                Method::PATCH
            } else {
                Method::GET
            })
            .uri(format!("{}/api/v1/{path}", self.server))
            .header(
                "Authorization",
                format!("Bearer {}", read(&self.account, "token")?.trim()),
            )
            .header("Content-Type", "application/merge-patch+json");
        let call = || -> Result<_, Box<dyn std::error::Error>> {
            let mut answer = match patch {
                Some(patch) => self.client.run(request.body(patch.to_string())?),
                None => self.client.run(request.body(())?),
            }?;
            let body: Value = serde_json::from_slice(
                &answer
                    .body_mut()
                    .with_config()
                    .limit(MOST_ANSWER_BYTES)
                    .read_to_vec()?,
            )?;
            match answer.status() {
                StatusCode::CONFLICT => Ok(None),
                status if status.is_success() => Ok(Some(body)),
                status => Err(format!("{status}: {}", words(&body["message"])).into()),
            }
        };
        call().map_err(|error| format!("the Kubernetes API: {error}"))
    }

    fn each(&self, kind: &str, fields: &str, mut take: impl FnMut(&Value)) -> Result<(), String> {
        let mut next = String::new();
        loop {
            let path = format!(
                "{kind}?limit=500&fieldSelector={}&continue={}",
                encoded(fields),
                encoded(&next)
            );
            let page = self
                .call(&path, None)?
                .ok_or("the Kubernetes API gave no list")?;
            items(&page["items"]).for_each(&mut take);
            next = words(&page["metadata"]["continue"]).into();
            if next.is_empty() {
                return Ok(());
            }
        }
    }

    fn taint(&self, name: &str, mark: Option<Mark>, reason: &str) -> Result<(), String> {
        let path = format!("nodes/{}", encoded(name));
        for _ in 0..TRIES_AFTER_A_CONFLICT {
            let Some(node) = self.call(&path, None)? else {
                continue;
            };
            let others = items(&node["spec"]["taints"])
                .filter(|taint| TAINTS.iter().all(|it| taint["key"] != it.1))
                .cloned();
            let own = TAINTS
                .iter()
                .filter(|it| Some(it.0) == mark)
                .map(|it| json!({"key": it.1, "effect": "NoSchedule"}));
            let metadata = json!({"resourceVersion": node["metadata"]["resourceVersion"], "annotations": {REASON: mark.map(|_| reason)}});
            if self.call(&path, Some(json!({"metadata": metadata, "spec": {"taints": others.chain(own).collect::<Value>()}})))?.is_some() {
                return Ok(());
            }
        }
        Err(format!("the node {name} keeps changing"))
    }

    /// Fills a Secret that exists in the account's own namespace.
    pub fn fill_secret(&self, name: &str, entries: &[(&str, &str)]) -> Result<(), String> {
        let path = format!(
            "namespaces/{}/secrets/{}",
            encoded(read(&self.account, "namespace")?.trim()),
            encoded(name)
        );
        let entries: serde_json::Map<_, _> = entries
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect();
        self.call(&path, Some(json!({"stringData": entries})))?
            .map(drop)
            .ok_or(format!("the secret {name} keeps changing"))
    }
}

fn read(account: &Path, name: &str) -> Result<String, String> {
    let path = account.join(name);
    std::fs::read_to_string(&path).map_err(|error| {
        format!(
            "cannot read the service account's {}: {error}",
            path.display()
        )
    })
}

impl Scheduler for Kubernetes {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, String> {
        let mut view = View::new();
        self.each("nodes", "", |node| {
            let mark = TAINTS
                .iter()
                .find(|it| items(&node["spec"]["taints"]).any(|taint| taint["key"] == it.1))
                .map(|it| it.0);
            view.insert(
                words(&node["metadata"]["name"]).into(),
                NodeState {
                    mark,
                    ..NodeState::default()
                },
            );
        })?;
        let lists: Vec<_> = match jobs_on.len() {
            ..=NODES_ASKED_ONE_BY_ONE => jobs_on
                .iter()
                .map(|name| format!("{LIVE_PODS},spec.nodeName={name}"))
                .collect(),
            _ => vec![LIVE_PODS.into()],
        };
        for fields in lists {
            self.each("pods", &fields, |pod| {
                if let Some(node) = view
                    .get_mut(words(&pod["spec"]["nodeName"]))
                    .filter(|_| has_gpus(pod))
                {
                    node.jobs.push(
                        ["namespace", "name"]
                            .map(|key| words(&pod["metadata"][key]))
                            .join("/"),
                    );
                }
            })?;
        }
        Ok(view)
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), String> {
        nodes
            .iter()
            .try_for_each(|name| self.taint(name, mark, reason))
    }
}
