//! Kubernetes, through its API and a service account.
//!
//! A mark is a taint. A node can have many, so no one else's is ever touched.

mod api;
mod claims;
mod jobs;
mod node;
mod nodes;
mod pod;
mod waiting;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde::de::IgnoredAny;
use serde_json::{Map, json};

use self::api::{Api, Freshness, escaped};
use self::jobs::Jobs;
use self::nodes::Nodes;
use self::waiting::Waiting;
use crate::{Error, Mark, Scheduler, View};

/// The pods that have no node yet. The server's cache has an index for this.
const UNSCHEDULED_PODS: &str = "spec.nodeName=,status.phase=Pending";
/// Up to this many objects are read one by one, however small the cluster is.
const FEW: usize = 16;

/// The Kubernetes cluster that this process's pod is in.
pub struct Kubernetes(Mutex<Cluster>);

/// The client, and what it remembers so as to ask the server less.
struct Cluster {
    api: Api,
    nodes: Nodes,
    jobs: Jobs,
    waiting: Waiting,
}

/// Whether a request for each of some nodes costs less than one list of the whole cluster.
fn is_cheaper_one_by_one(some_nodes: usize, all_nodes: usize) -> bool {
    some_nodes <= FEW.max(all_nodes / 10)
}

impl Kubernetes {
    /// `account` is a folder with `ca.crt`, `token` and `namespace`, as a pod is given them.
    pub fn new(account: &Path) -> Result<Self, Error> {
        Ok(Self(Mutex::new(Cluster {
            api: Api::new(account)?,
            nodes: Nodes::default(),
            jobs: Jobs::default(),
            waiting: Waiting::default(),
        })))
    }

    /// Sets keys of a Secret that exists in the account's own namespace.
    pub fn fill_secret(&self, name: &str, entries: &[(&str, &str)]) -> Result<(), Error> {
        let api = &mut self.cluster().api;
        let namespace = escaped(&api.namespace()?);
        let path = format!("api/v1/namespaces/{namespace}/secrets/{}", escaped(name));
        let mut data = Map::new();
        for &(key, value) in entries {
            data.insert(key.into(), value.into());
        }
        match api.patch(&path, &json!({"stringData": data}))? {
            Some(IgnoredAny) => Ok(()),
            None => Err(Error::Conflict(format!("secret {name}"))),
        }
    }

    /// Calls take turns, so that an older answer never replaces a newer one in memory.
    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Scheduler for Kubernetes {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, Error> {
        let cluster = &mut *self.cluster();
        // Nodes are read before pods, so that a pod that came just before a taint is seen.
        cluster.nodes.refresh(&mut cluster.api, jobs_on)?;
        let mut view = cluster.nodes.view();
        cluster.jobs.add_to(&mut view, &mut cluster.api, jobs_on)?;
        cluster
            .waiting
            .note_idle_nodes(&view, jobs_on, Instant::now());
        Ok(view)
    }

    fn wanted(&self, nodes: &BTreeSet<String>) -> Result<BTreeSet<String>, Error> {
        if nodes.is_empty() {
            return Ok(BTreeSet::new());
        }
        let cluster = &mut *self.cluster();
        cluster.nodes.refresh(&mut cluster.api, &BTreeSet::new())?;
        let pods = cluster
            .api
            .list(pod::PATH, UNSCHEDULED_PODS, Freshness::Cached)?;
        let nodes = nodes.iter().filter_map(|name| cluster.nodes.get(name));
        Ok(cluster.waiting.wanted(&pods, nodes, Instant::now()))
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), Error> {
        let cluster = &mut *self.cluster();
        for name in nodes {
            cluster.jobs.forget(name);
            cluster.nodes.mark(&mut cluster.api, name, mark, reason)?;
        }
        Ok(())
    }
}
