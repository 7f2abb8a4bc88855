//! Whether a waiting pod could run on a node, by kube-scheduler's rules for GPUs, node selectors,
//! required node affinity and taints. Where a rule is not known here, the pod is taken to fit.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Mark;
use crate::kubernetes::node::{Node, Taint};
use crate::kubernetes::pod::{self, ClaimReference, Container, count, gpus_needed, is_counted_gpu};

/// A pod that tolerates this taint may go to a cordoned node.
const CORDON: &str = "node.kubernetes.io/unschedulable";

/// A pod that has no node yet.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::kubernetes) struct WaitingPod {
    pub(super) metadata: pod::Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    scheduler_name: String,
    scheduling_gates: Vec<serde::de::IgnoredAny>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<ClaimReference>,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    /// A node has to match any one of them.
    node_selector_terms: Option<Vec<Term>>,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    /// The only field that these may name is the node's name.
    match_fields: Vec<Requirement>,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

/// What a pod asks of a node. The pods of one job have the same.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand<'a> {
    pub(super) has_default_scheduler: bool,
    gpus: BTreeMap<&'a str, u64>,
    labels: &'a BTreeMap<String, String>,
    affinity: Option<&'a NodeSelector>,
    tolerations: &'a [Toleration],
}

impl WaitingPod {
    /// Whether the scheduler has tried it, and found no node.
    pub(super) fn is_unschedulable(&self) -> bool {
        let mut conditions = self.status.conditions.iter();
        conditions.any(|condition| condition.kind == "PodScheduled" && condition.status == "False")
    }

    /// Returns `None` if it asks for no GPU, or is not ready to be scheduled.
    pub(super) fn demand(&self) -> Option<Demand<'_>> {
        let spec = &self.spec;
        if self.metadata.deletion_timestamp.is_some() || !spec.scheduling_gates.is_empty() {
            return None;
        }
        let gpus = gpus_needed(&spec.containers, &spec.init_containers);
        // A claim has no devices until its pod is placed, so it may be for any. A DaemonSet's is
        // for watching the cards, and no job waits on that.
        let may_claim_gpu = !spec.resource_claims.is_empty() && !self.metadata.is_of_daemon_set();
        if gpus.is_empty() && !may_claim_gpu {
            return None;
        }
        Some(Demand {
            has_default_scheduler: spec.scheduler_name == "default-scheduler",
            gpus,
            labels: &spec.node_selector,
            affinity: spec.affinity.node_affinity.required.as_ref(),
            tolerations: &spec.tolerations,
        })
    }
}

impl Demand<'_> {
    /// Whether the pod could run on the node, were that idle and not held.
    pub(super) fn fits(&self, node: &Node) -> bool {
        let has_label = |(key, value)| node.metadata.labels.get(key) == Some(value);
        self.labels.iter().all(has_label)
            && self.affinity.is_none_or(|affinity| affinity.matches(node))
            && self.tolerates_taints_of(node)
            && self.has_enough_gpus_on(node)
    }

    fn tolerates_taints_of(&self, node: &Node) -> bool {
        let tolerates = |taint: &Taint| self.tolerations.iter().any(|own| own.covers(taint));
        let repels =
            |taint: &&Taint| taint.effect != "PreferNoSchedule" && taint.mark() != Some(Mark::Hold);
        if node.spec.unschedulable && !tolerates(&Taint::no_schedule(CORDON)) {
            return false;
        }
        node.spec.taints.iter().filter(repels).all(tolerates)
    }

    fn has_enough_gpus_on(&self, node: &Node) -> bool {
        let allocatable = &node.status.allocatable;
        let offered = |resource: &str| match allocatable.get(resource) {
            Some(quantity) => count(quantity).unwrap_or(u64::MAX),
            None => 0,
        };
        // Under DRA a node lists no GPUs, though a device class may still stand for the resource.
        let lists_gpus = allocatable
            .keys()
            .any(|resource| is_counted_gpu(resource) && offered(resource) > 0);
        let is_met = |(resource, needed): (&&str, &u64)| {
            !is_counted_gpu(resource) || offered(resource) >= *needed
        };
        !lists_gpus || self.gpus.iter().all(is_met)
    }
}

impl NodeSelector {
    fn matches(&self, node: &Node) -> bool {
        let mut terms = self.node_selector_terms.iter().flatten();
        terms.any(|term| term.matches(node))
    }
}

impl Term {
    /// An empty term matches no node.
    fn matches(&self, node: &Node) -> bool {
        let is_empty = self.match_expressions.is_empty() && self.match_fields.is_empty();
        let label_fits = |rule: &Requirement| rule.allows(node.metadata.labels.get(&rule.key));
        let name_fits = |rule: &Requirement| rule.allows(Some(&node.metadata.name));
        !is_empty
            && self.match_expressions.iter().all(label_fits)
            && self.match_fields.iter().all(name_fits)
    }
}

impl Requirement {
    fn allows(&self, value: Option<&String>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(value).zip(number(self.values.first()));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
            _ => true,
        }
    }
}

impl Toleration {
    /// An empty key or effect stands for any.
    fn covers(&self, taint: &Taint) -> bool {
        let key_fits = self.key.is_empty() || self.key == taint.key;
        let effect_fits = self.effect.is_empty() || self.effect == taint.effect;
        let compares_values = matches!(self.operator.as_str(), "" | "Equal");
        key_fits && effect_fits && (!compares_values || self.value == taint.value)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn asking(resource: &str, count: &str) -> Value {
        json!({"resources": {"limits": {resource: count}}})
    }

    /// Whether a pod with one GPU and these changes to its spec fits a held node with eight.
    fn fits(changes: &Value, node_spec: &Value) -> bool {
        let node = json!({
            "metadata": {"name": "n1", "labels": {"pool": "train", "cards": "8"}},
            "spec": node_spec,
            "status": {"allocatable": {"nvidia.com/gpu": "8"}},
        });
        let mut spec = json!({"containers": [asking("nvidia.com/gpu", "1")]});
        for (key, value) in changes.as_object().unwrap() {
            spec[key] = value.clone();
        }
        let pod = WaitingPod::deserialize(json!({"spec": spec})).unwrap();
        let node = Node::deserialize(node).unwrap();
        pod.demand().is_some_and(|demand| demand.fits(&node))
    }

    fn held() -> Value {
        json!({"taints": [{"key": "fleetctl/hold", "effect": "NoSchedule"}]})
    }

    #[test]
    fn a_pod_has_to_ask_for_gpus_that_the_node_has_and_be_free_to_start() {
        let gpus = |count| asking("nvidia.com/gpu", count);
        for (changes, expected) in [
            (json!({}), true),
            (json!({"containers": [{}]}), false),
            (
                json!({"containers": [{}], "resourceClaims": [{"name": "gpu"}]}),
                true,
            ),
            (json!({"containers": [gpus("4"), gpus("4")]}), true),
            (json!({"containers": [gpus("4"), gpus("5")]}), false),
            (json!({"initContainers": [gpus("8"), gpus("8")]}), true),
            (json!({"initContainers": [gpus("1k")]}), false),
            (
                json!({"containers": [asking("nvidia.com/mig-1g.10gb", "1")]}),
                false,
            ),
            (
                json!({"containers": [asking("nvidia.com/gpumem", "3k")]}),
                true,
            ),
            (json!({"schedulingGates": [{"name": "quota"}]}), false),
            (json!({"nodeSelector": {"pool": "train"}}), true),
            (json!({"nodeSelector": {"pool": "serve"}}), false),
        ] {
            assert_eq!(fits(&changes, &held()), expected, "{changes}");
        }
    }

    #[test]
    fn required_affinity_needs_all_of_one_term() {
        let rule =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        let labels =
            |key, operator, value| json!({"matchExpressions": [rule(key, operator, value)]});
        let name = |value| json!({"matchFields": [rule("metadata.name", "In", value)]});
        let both = [rule("pool", "In", "train"), rule("cards", "Lt", "8")];
        for (terms, expected) in [
            (json!([labels("pool", "In", "train")]), true),
            (json!([labels("pool", "NotIn", "train")]), false),
            (json!([labels("zone", "NotIn", "a")]), true),
            (json!([labels("zone", "Exists", "")]), false),
            (json!([labels("zone", "DoesNotExist", "")]), true),
            (json!([labels("cards", "Gt", "4")]), true),
            (json!([labels("pool", "Gt", "4")]), false),
            (json!([{"matchExpressions": both}]), false),
            (json!([name("n2")]), false),
            (json!([name("n2"), name("n1")]), true),
            (json!([{}]), false),
        ] {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            let changes = json!({"affinity": {"nodeAffinity": required}});
            assert_eq!(fits(&changes, &held()), expected, "{terms}");
        }
    }

    #[test]
    fn every_taint_but_the_hold_has_to_be_tolerated() {
        let tainted =
            |key, effect| json!({"taints": [{"key": key, "value": "a", "effect": effect}]});
        let team = tainted("team", "NoSchedule");
        let unrelated = json!({"key": "other", "operator": "Exists"});
        let cordoned = json!({"unschedulable": true});
        for (node, toleration, expected) in [
            (&team, &unrelated, false),
            (&team, &json!({"key": "team", "value": "a"}), true),
            (&team, &json!({"key": "team", "value": "b"}), false),
            (&team, &json!({"operator": "Exists"}), true),
            (
                &team,
                &json!({"operator": "Exists", "effect": "NoExecute"}),
                false,
            ),
            (&tainted("team", "PreferNoSchedule"), &unrelated, true),
            (
                &tainted("fleetctl/quarantine", "NoSchedule"),
                &unrelated,
                false,
            ),
            (&cordoned, &unrelated, false),
            (
                &cordoned,
                &json!({"key": CORDON, "operator": "Exists"}),
                true,
            ),
        ] {
            let changes = json!({"tolerations": [toleration]});
            assert_eq!(fits(&changes, node), expected, "{node} {toleration}");
        }
    }
}
