//! The parts of a Node that fleetctl reads, and the patch that marks one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Mark, NodeState};

/// The annotation that says why a node has one of our taints.
const REASON: &str = "fleetctl/reason";
/// A node under test has only DaemonSets' pods, so an autoscaler would take it for unused and
/// delete it. These annotations stop Cluster Autoscaler and Karpenter.
const KEEP_NODE: [&str; 2] = [
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
];
/// The annotation that lists those of [`KEEP_NODE`] that we added, and so may remove.
const ADDED: &str = "fleetctl/added-annotations";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Node {
    pub(super) metadata: Metadata,
    pub(super) spec: Spec,
    pub(super) status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) resource_version: String,
    pub(super) labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Spec {
    pub(super) taints: Vec<Taint>,
    /// The node is cordoned.
    pub(super) unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    /// How much of each resource pods can have.
    pub(super) allocatable: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Taint {
    pub(super) key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) value: String,
    pub(super) effect: String,
    /// Someone else's taint is written back whole.
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

impl Taint {
    pub(super) fn no_schedule(key: &str) -> Self {
        Self {
            key: key.into(),
            effect: "NoSchedule".into(),
            ..Self::default()
        }
    }

    /// The mark that it stands for, if it is one of ours.
    pub(super) fn mark(&self) -> Option<Mark> {
        Mark::ALL
            .into_iter()
            .find(|&mark| self.key == taint_key(mark))
    }
}

fn taint_key(mark: Mark) -> &'static str {
    match mark {
        Mark::Hold => "fleetctl/hold",
        Mark::Quarantine => "fleetctl/quarantine",
    }
}

impl Node {
    /// Its state, without its jobs.
    pub(super) fn state(&self) -> NodeState {
        let has = |mark: &Mark| {
            self.spec
                .taints
                .iter()
                .any(|taint| taint.mark() == Some(*mark))
        };
        let is_cordoned = self.spec.unschedulable;
        NodeState {
            mark: Mark::ALL.into_iter().find(has),
            drained_by_other: is_cordoned.then(|| "it is cordoned".into()),
            is_cordoned,
            ..NodeState::default()
        }
    }

    /// A patch replaces the whole list of taints, so it repeats the others' and names their version.
    pub(super) fn patch_to(&self, mark: Option<Mark>, reason: &str) -> Value {
        let mut taints = self.spec.taints.clone();
        taints.retain(|taint| taint.mark().is_none());
        taints.extend(mark.map(|mark| Taint::no_schedule(taint_key(mark))));

        // A failed node is not kept: in a cloud, the autoscaler is what replaces it.
        let mut annotations = self.autoscaler_annotations(mark == Some(Mark::Hold));
        annotations.insert(REASON, mark.map(|_| reason.into()));
        json!({
            "metadata": {
                "resourceVersion": self.metadata.resource_version,
                "annotations": annotations,
            },
            "spec": {"taints": taints},
        })
    }

    /// The annotations to write, with `None` for those to delete. The site's own are left alone.
    fn autoscaler_annotations(&self, keeps_node: bool) -> BTreeMap<&'static str, Option<String>> {
        let present = &self.metadata.annotations;
        let added_before = present.get(ADDED).map_or("", String::as_str);
        let mut changes = BTreeMap::new();
        let mut added = Vec::new();
        for key in KEEP_NODE {
            let is_ours = added_before.split(',').any(|added| added == key);
            if keeps_node && (is_ours || !present.contains_key(key)) {
                changes.insert(key, Some("true".into()));
                added.push(key);
            } else if is_ours {
                changes.insert(key, None);
            }
        }
        changes.insert(ADDED, (!added.is_empty()).then(|| added.join(",")));
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(json: &Value) -> Node {
        Node::deserialize(json).unwrap()
    }

    #[test]
    fn a_patch_replaces_our_taint_and_keeps_the_others() {
        let theirs = json!({"key": "maintenance", "effect": "NoExecute", "timeAdded": "noon"});
        let held = node(&json!({
            "metadata": {"resourceVersion": "7"},
            "spec": {"taints": [{"key": "fleetctl/hold"}, theirs]},
        }));
        assert_eq!(held.state().mark, Some(Mark::Hold));

        let quarantined = held.patch_to(Some(Mark::Quarantine), "gpu0");
        let ours = json!({"key": "fleetctl/quarantine", "effect": "NoSchedule"});
        assert_eq!(quarantined["spec"]["taints"], json!([theirs, ours]));
        assert_eq!(quarantined["metadata"]["resourceVersion"], "7");
        assert_eq!(quarantined["metadata"]["annotations"][REASON], "gpu0");

        let released = held.patch_to(None, "");
        assert_eq!(released["spec"]["taints"], json!([theirs]));
        assert_eq!(
            released["metadata"]["annotations"],
            json!({REASON: null, ADDED: null})
        );
    }

    #[test]
    fn a_hold_keeps_autoscalers_off_and_its_end_removes_only_what_it_added() {
        let [autoscaler, karpenter] = KEEP_NODE;
        let annotations = |before: Value, mark| {
            let node = node(&json!({"metadata": {"annotations": before}}));
            node.patch_to(mark, "why")["metadata"]["annotations"].clone()
        };
        assert_eq!(
            annotations(json!({karpenter: "true"}), Some(Mark::Hold)),
            json!({autoscaler: "true", ADDED: autoscaler, REASON: "why"})
        );

        let held = json!({autoscaler: "true", karpenter: "true", ADDED: autoscaler});
        assert_eq!(
            annotations(held.clone(), Some(Mark::Hold))[ADDED],
            autoscaler
        );
        assert_eq!(
            annotations(held, Some(Mark::Quarantine)),
            json!({autoscaler: null, ADDED: null, REASON: "why"})
        );
    }
}
