//! Finds the pods that have GPUs on some nodes.
//!
//! Lists from the server's cache are cheap, but may lag. That matters only for a node that is closed
//! to jobs, since only such a node gets loaded. So the latest state is read when a node is first
//! seen closed, and again whenever the cache disagrees about whether it is idle.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::api::{Api, Freshness};
use super::claims::{self, ClaimName, Grant};
use super::is_cheaper_one_by_one;
use super::pod::{self, ClaimReference, Container, gpus_needed};
use crate::{Error, Mark, NodeState, View};

const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// The claims of this many pods are remembered. After that, all are read again.
const MOST_PODS_REMEMBERED: usize = 100_000;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: pod::Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<ClaimReference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    resource_claim_statuses: Vec<ClaimReference>,
}

impl Pod {
    fn has_gpu_limit(&self) -> bool {
        !gpus_needed(&self.spec.containers, &self.spec.init_containers).is_empty()
    }

    /// The name of each of its claims, or `None` for one that is yet to be made from a template.
    fn claims(&self) -> impl Iterator<Item = Option<ClaimName>> {
        self.spec.resource_claims.iter().map(|reference| {
            let made = &self.status.resource_claim_statuses;
            let made = made.iter().find(|made| made.name == reference.name);
            let name = made.unwrap_or(reference).resource_claim_name.clone()?;
            let namespace = self.metadata.namespace.clone();
            Some(ClaimName { namespace, name })
        })
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    /// Whether each closed node was idle when its latest state was read.
    was_idle: BTreeMap<String, bool>,
    /// What each pod's claims grant it, by its UID. An allocation is fixed while its pod lives.
    grants: BTreeMap<String, Grant>,
}

fn is_closed(node: &NodeState) -> bool {
    node.mark.is_some() || node.is_cordoned
}

impl Jobs {
    /// A node's mark is about to change, so what was known of its pods no longer holds.
    pub(super) fn forget(&mut self, node: &str) {
        self.was_idle.remove(node);
    }

    /// Fills in the jobs of the named nodes.
    pub(super) fn add_to(
        &mut self,
        view: &mut View,
        api: &mut Api,
        names: &BTreeSet<String>,
    ) -> Result<(), Error> {
        self.was_idle
            .retain(|name, _| view.get(name).is_some_and(is_closed));
        let mut from_cache = BTreeSet::new();
        let mut latest = BTreeSet::new();
        for name in names {
            let Some(node) = view.get(name) else {
                continue;
            };
            if is_closed(node) && !self.was_idle.contains_key(name) {
                latest.insert(name.as_str());
            } else {
                from_cache.insert(name.as_str());
            }
        }

        let mut jobs = self.read(api, &from_cache, view.len(), Freshness::Cached)?;
        for name in from_cache {
            let is_idle = !jobs.contains_key(name);
            if self.was_idle.get(name) == Some(&!is_idle) {
                jobs.remove(name);
                latest.insert(name);
            }
        }
        jobs.extend(self.read(api, &latest, view.len(), Freshness::Latest)?);
        for name in latest {
            self.was_idle.insert(name.into(), !jobs.contains_key(name));
        }

        for (name, node) in view {
            node.jobs = jobs.remove(name).unwrap_or_default();
            // A quarantine lasts for days, and a retest must not go by what was read at its start.
            if node.mark != Some(Mark::Hold) && !names.contains(name) {
                self.was_idle.remove(name);
            }
        }
        Ok(())
    }

    /// The pods with GPUs on each of those nodes that has any.
    fn read(
        &mut self,
        api: &mut Api,
        nodes: &BTreeSet<&str>,
        cluster_size: usize,
        freshness: Freshness,
    ) -> Result<BTreeMap<String, Vec<String>>, Error> {
        let mut pods: Vec<Pod> = Vec::new();
        if is_cheaper_one_by_one(nodes.len(), cluster_size) {
            for node in nodes {
                let selector = format!("{LIVE_PODS},spec.nodeName={node}");
                pods.extend(api.list(pod::PATH, &selector, freshness)?);
            }
        } else {
            pods = api.list(pod::PATH, LIVE_PODS, freshness)?;
            pods.retain(|pod| nodes.contains(pod.spec.node_name.as_str()));
        }

        if self.grants.len() > MOST_PODS_REMEMBERED {
            self.grants.clear();
        }
        let new_pods = pods.iter().filter(|pod| self.known_grant(pod).is_none());
        let new_claims = new_pods.flat_map(Pod::claims).flatten().collect();
        let claims = claims::grants(api, &new_claims)?;

        let mut jobs = BTreeMap::<String, Vec<String>>::new();
        for pod in pods {
            let name = format!("{}/{}", pod.metadata.namespace, pod.metadata.name);
            let job = match self.grant(&pod, &claims) {
                Grant::NoGpu | Grant::NothingYet => continue,
                Grant::Unknown => format!("{name}, whose resource claim cannot be read"),
                Grant::Gpu => name,
            };
            jobs.entry(pod.spec.node_name).or_default().push(job);
        }
        Ok(jobs)
    }

    /// What a pod has, if that is clear without reading its claims.
    fn known_grant(&self, pod: &Pod) -> Option<Grant> {
        if pod.has_gpu_limit() {
            return Some(Grant::Gpu);
        }
        if pod.spec.resource_claims.is_empty() {
            return Some(Grant::NoGpu);
        }
        self.grants.get(&pod.metadata.uid).copied()
    }

    fn grant(&mut self, pod: &Pod, claims: &BTreeMap<ClaimName, Grant>) -> Grant {
        if let Some(grant) = self.known_grant(pod) {
            return grant;
        }
        let grant_of = |claim: Option<ClaimName>| match claim {
            Some(name) => claims.get(&name).copied().unwrap_or(Grant::Unknown),
            None => Grant::NothingYet,
        };
        let grant = pod.claims().map(grant_of).max().unwrap_or(Grant::NoGpu);
        if matches!(grant, Grant::NoGpu | Grant::Gpu) {
            self.grants.insert(pod.metadata.uid.clone(), grant);
        }
        grant
    }
}
