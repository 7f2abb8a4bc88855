//! A copy of the cluster's nodes, so that a look need not list them all.
//!
//! The copy is never older than our own last change of a mark. An older one could show a hold that
//! is gone, or a hold where there is now a quarantine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::api::{Api, Freshness, escaped};
use super::is_cheaper_one_by_one;
use super::node::Node;
use crate::{Error, Mark, View};

const PATH: &str = "api/v1/nodes";
/// How long it may take to notice what others do to a node that no look names.
const LIST_LIFETIME: Duration = Duration::from_secs(25);
/// A kubelet writes to its node too, so a patch may meet a newer version than was read.
const PATCH_TRIES: usize = 5;

#[derive(Default)]
pub(super) struct Nodes {
    by_name: BTreeMap<String, Node>,
    /// When all were last listed. With `None`, the copy cannot be trusted.
    listed_at: Option<Instant>,
    /// The newest resource version that any node has been seen with.
    newest_version: Option<u64>,
}

fn path_of(name: &str) -> String {
    format!("{PATH}/{}", escaped(name))
}

impl Nodes {
    pub(super) fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name)
    }

    /// Every node's state, without its jobs.
    pub(super) fn view(&self) -> View {
        let states = self
            .by_name
            .iter()
            .map(|(name, node)| (name.clone(), node.state()));
        states.collect()
    }

    /// Reads the named nodes again, and all the others if the copy is old.
    pub(super) fn refresh(&mut self, api: &mut Api, names: &BTreeSet<String>) -> Result<(), Error> {
        let is_recent = self
            .listed_at
            .is_some_and(|at| at.elapsed() < LIST_LIFETIME);
        if !is_recent || !is_cheaper_one_by_one(names.len(), self.by_name.len()) {
            return self.list(api);
        }
        for name in names {
            match api.get(&path_of(name))? {
                Some(node) => self.keep(node),
                None => drop(self.by_name.remove(name)),
            }
        }
        Ok(())
    }

    fn list(&mut self, api: &mut Api) -> Result<(), Error> {
        let freshness = match (self.listed_at, self.newest_version) {
            (Some(_), Some(version)) => Freshness::NotOlderThan(version),
            _ => Freshness::Latest,
        };
        // If the server's cache cannot give that version, the next try does without the cache.
        self.listed_at = None;
        self.newest_version = None;
        let nodes = api.list(PATH, "", freshness)?;
        self.by_name.clear();
        for node in nodes {
            self.keep(node);
        }
        self.listed_at = Some(Instant::now());
        Ok(())
    }

    fn keep(&mut self, node: Node) {
        let version = node.metadata.resource_version.parse().ok();
        self.newest_version = self.newest_version.max(version);
        self.by_name.insert(node.metadata.name.clone(), node);
    }

    /// Replaces our taint on a node, or with `None` takes it off.
    pub(super) fn mark(
        &mut self,
        api: &mut Api,
        name: &str,
        mark: Option<Mark>,
        reason: &str,
    ) -> Result<(), Error> {
        let believed = self.get(name).and_then(|node| node.state().mark);
        match patch(api, name, believed, mark, reason) {
            Ok(Some(node)) => self.keep(node),
            Ok(None) => drop(self.by_name.remove(name)),
            Err(error) => {
                // The patch may have been applied all the same.
                self.listed_at = None;
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Changes a mark that is `believed` to be there.
///
/// Returns the node as it is afterwards, or `None` if it has been deleted, as autoscalers do.
fn patch(
    api: &mut Api,
    name: &str,
    believed: Option<Mark>,
    mark: Option<Mark>,
    reason: &str,
) -> Result<Option<Node>, Error> {
    let path = path_of(name);
    for _ in 0..PATCH_TRIES {
        let Some(node) = api.get::<Node>(&path)? else {
            return Ok(None);
        };
        // The caller went by the copy, which lacks a quarantine that another process has just made.
        if node.state().mark == Some(Mark::Quarantine) && believed != Some(Mark::Quarantine) {
            return Ok(Some(node));
        }
        if let Some(patched) = api.patch(&path, &node.patch_to(mark, reason))? {
            return Ok(Some(patched));
        }
    }
    Err(Error::Conflict(format!("node {name}")))
}
