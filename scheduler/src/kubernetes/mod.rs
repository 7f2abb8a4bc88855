//! Kubernetes, through its API and a service account.
//!
//! A mark is a taint. A node can have many, so no one else's is ever touched.

mod api;

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use self::api::{Api, Patched, escaped, items, text};
use crate::{Error, Mark, NodeState, Scheduler, View};

/// The annotation that says why a node has one of our taints.
const REASON: &str = "fleetctl/reason";
const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// For more nodes than this, one list of all pods is cheaper than a list for each.
const NODES_ASKED_ONE_BY_ONE: usize = 16;
/// A kubelet writes to its node too, so a patch may meet a newer version than was read.
const TAINT_TRIES: usize = 5;

/// The Kubernetes cluster that this process's pod is in.
pub struct Kubernetes {
    api: Api,
}

fn taint_key(mark: Mark) -> &'static str {
    match mark {
        Mark::Hold => "fleetctl/hold",
        Mark::Quarantine => "fleetctl/quarantine",
    }
}

impl Kubernetes {
    /// `account` is a folder with `ca.crt`, `token` and `namespace`, as a pod is given them.
    pub fn new(account: &Path) -> Result<Self, Error> {
        Ok(Self {
            api: Api::new(account)?,
        })
    }

    /// Sets keys of a Secret that exists in the account's own namespace.
    pub fn fill_secret(&self, name: &str, entries: &[(&str, &str)]) -> Result<(), Error> {
        let namespace = self.api.namespace()?;
        let path = format!(
            "namespaces/{}/secrets/{}",
            escaped(&namespace),
            escaped(name)
        );
        let mut data = Map::new();
        for &(key, value) in entries {
            data.insert(key.into(), value.into());
        }
        match self.api.patch(&path, &json!({"stringData": data}))? {
            Patched::Applied => Ok(()),
            Patched::Conflict => Err(Error::Conflict(format!("secret {name}"))),
        }
    }

    fn taint(&self, name: &str, mark: Option<Mark>, reason: &str) -> Result<(), Error> {
        let path = format!("nodes/{}", escaped(name));
        for _ in 0..TAINT_TRIES {
            let node = self.api.get(&path)?;
            if self.api.patch(&path, &taint_patch(&node, mark, reason))? == Patched::Applied {
                return Ok(());
            }
        }
        Err(Error::Conflict(format!("node {name}")))
    }
}

/// A patch replaces the whole list of taints, so it repeats the others' and names their version.
fn taint_patch(node: &Value, mark: Option<Mark>, reason: &str) -> Value {
    let is_ours = |taint: &Value| {
        Mark::ALL
            .into_iter()
            .any(|mark| taint["key"] == taint_key(mark))
    };
    let others = items(&node["spec"]["taints"]).filter(|taint| !is_ours(taint));
    let mut taints: Vec<Value> = others.cloned().collect();
    // A null deletes the annotation.
    let mut annotation = Value::Null;
    if let Some(mark) = mark {
        taints.push(json!({"key": taint_key(mark), "effect": "NoSchedule"}));
        annotation = reason.into();
    }
    json!({
        "metadata": {
            "resourceVersion": node["metadata"]["resourceVersion"],
            "annotations": {REASON: annotation},
        },
        "spec": {"taints": taints},
    })
}

fn mark_of(node: &Value) -> Option<Mark> {
    let has_taint = |key: &str| items(&node["spec"]["taints"]).any(|taint| taint["key"] == key);
    Mark::ALL
        .into_iter()
        .find(|&mark| has_taint(taint_key(mark)))
}

fn has_gpus(pod: &Value) -> bool {
    let spec = &pod["spec"];
    // A resource claim may be for any device, and is taken to be for a GPU.
    let has_claim = items(&spec["resourceClaims"]).next().is_some();
    let mut containers = items(&spec["containers"]).chain(items(&spec["initContainers"]));
    has_claim || containers.any(has_gpu_limit)
}

fn has_gpu_limit(container: &Value) -> bool {
    let mut limits = container["resources"]["limits"]
        .as_object()
        .into_iter()
        .flatten();
    limits.any(|(resource, amount)| resource.starts_with("nvidia.com/") && amount != "0")
}

/// The field selectors that together list the live pods of those nodes.
fn pod_selectors(nodes: &BTreeSet<String>) -> Vec<String> {
    if nodes.len() > NODES_ASKED_ONE_BY_ONE {
        return vec![LIVE_PODS.into()];
    }
    nodes
        .iter()
        .map(|name| format!("{LIVE_PODS},spec.nodeName={name}"))
        .collect()
}

impl Scheduler for Kubernetes {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, Error> {
        let mut view = View::new();
        self.api.for_each("nodes", "", |node| {
            let state = NodeState {
                mark: mark_of(node),
                ..NodeState::default()
            };
            view.insert(text(&node["metadata"]["name"]).into(), state);
        })?;
        for selector in pod_selectors(jobs_on) {
            self.api.for_each("pods", &selector, |pod| {
                if has_gpus(pod)
                    && let Some(node) = view.get_mut(text(&pod["spec"]["nodeName"]))
                {
                    let namespace = text(&pod["metadata"]["namespace"]);
                    let name = text(&pod["metadata"]["name"]);
                    node.jobs.push(format!("{namespace}/{name}"));
                }
            })?;
        }
        Ok(view)
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), Error> {
        for name in nodes {
            self.taint(name, mark, reason)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_replaces_our_taint_and_keeps_the_others() {
        let theirs = json!({"key": "maintenance", "effect": "NoExecute"});
        let node = json!({
            "metadata": {"resourceVersion": "7"},
            "spec": {"taints": [{"key": "fleetctl/hold"}, theirs]},
        });
        assert_eq!(mark_of(&node), Some(Mark::Hold));

        let quarantined = taint_patch(&node, Some(Mark::Quarantine), "gpu0");
        assert_eq!(mark_of(&quarantined), Some(Mark::Quarantine));
        assert_eq!(items(&quarantined["spec"]["taints"]).count(), 2);
        assert_eq!(quarantined["metadata"]["resourceVersion"], "7");
        assert_eq!(quarantined["metadata"]["annotations"][REASON], "gpu0");

        let released = taint_patch(&node, None, "");
        assert_eq!(released["spec"]["taints"], json!([theirs]));
        assert_eq!(released["metadata"]["annotations"], json!({REASON: null}));
    }
}
