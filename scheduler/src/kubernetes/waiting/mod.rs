//! Says which nodes the pods that wait for GPUs could have.
//!
//! [`placement`] knows the commonest reasons why a pod cannot run on a node. There are many more,
//! such as a volume in another zone. For those, the scheduler's own choice is the evidence: a pod
//! that it has left waiting beside an idle node does not want that node.

mod placement;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

pub(super) use self::placement::WaitingPod;
use super::node::Node;
use crate::{Mark, View};

/// A new pod may be about to get another node. It counts once its scheduler says that it found none,
/// or after this long, since not every scheduler says so.
const TIME_TO_SCHEDULE: Duration = Duration::from_secs(3);
/// How long a pod has to wait beside an idle node. kube-scheduler tries each pod again after five
/// minutes at the latest.
const PATIENCE: Duration = Duration::from_secs(6 * 60);
/// The same under another scheduler, which may be leaving nodes idle to gather them for one job.
const GANG_PATIENCE: Duration = Duration::from_secs(60 * 60);
/// A node that goes unseen for longer than this may have run a job meanwhile.
const LONGEST_GAP: Duration = Duration::from_secs(3 * 60);

/// A time during which every look found a node idle and open to pods.
struct IdleSpell {
    from: Instant,
    until: Instant,
    /// A hold has ended it. It still counts while the hold lasts.
    is_over: bool,
}

#[derive(Default)]
pub(super) struct Waiting {
    /// When each waiting pod was first seen, by its UID.
    first_seen: BTreeMap<String, Instant>,
    idle_spells: BTreeMap<String, IdleSpell>,
}

impl Waiting {
    /// Learns from a look that has the jobs of the named nodes.
    pub(super) fn note_idle_nodes(&mut self, view: &View, names: &BTreeSet<String>, now: Instant) {
        self.idle_spells.retain(|name, _| view.contains_key(name));
        for name in names {
            let Some(node) = view.get(name) else {
                continue;
            };
            if !node.jobs.is_empty() || node.is_cordoned {
                self.idle_spells.remove(name);
                continue;
            }
            let is_held = node.mark == Some(Mark::Hold);
            match self.idle_spells.get_mut(name) {
                Some(spell) if is_held => spell.is_over = true,
                None if is_held => {}
                Some(spell) if !spell.is_over && now - spell.until <= LONGEST_GAP => {
                    spell.until = now;
                }
                _ => {
                    let spell = IdleSpell {
                        from: now,
                        until: now,
                        is_over: false,
                    };
                    self.idle_spells.insert(name.clone(), spell);
                }
            }
        }
    }

    /// The names of those `nodes` that one of `pods`, which are all that have no node, could have.
    pub(super) fn wanted<'a>(
        &mut self,
        pods: &[WaitingPod],
        nodes: impl Iterator<Item = &'a Node>,
        now: Instant,
    ) -> BTreeSet<String> {
        let mut first_seen = BTreeMap::new();
        // A queue has many pods that are alike. The newest of them is the last to be passed over.
        let mut newest_of_kind = BTreeMap::new();
        for pod in pods {
            let Some(demand) = pod.demand() else {
                continue;
            };
            let uid = &pod.metadata.uid;
            let seen = self.first_seen.get(uid).copied().unwrap_or(now);
            first_seen.insert(uid.clone(), seen);
            if !pod.is_unschedulable() && now - seen < TIME_TO_SCHEDULE {
                continue;
            }
            let newest = newest_of_kind.entry(demand).or_insert(seen);
            *newest = seen.max(*newest);
        }
        self.first_seen = first_seen;

        let mut wanted = BTreeSet::new();
        for node in nodes {
            let name = &node.metadata.name;
            let is_wanted = newest_of_kind.iter().any(|(demand, &seen)| {
                let patience = if demand.has_default_scheduler {
                    PATIENCE
                } else {
                    GANG_PATIENCE
                };
                self.time_left_idle(name, seen) < patience && demand.fits(node)
            });
            if is_wanted {
                wanted.insert(name.clone());
            }
        }
        wanted
    }

    /// For how long the scheduler could have given the node to a pod that has waited since then.
    fn time_left_idle(&self, node: &str, waiting_since: Instant) -> Duration {
        let Some(spell) = self.idle_spells.get(node) else {
            return Duration::ZERO;
        };
        spell
            .until
            .saturating_duration_since(spell.from.max(waiting_since))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::NodeState;

    /// One node, and the pods that wait for it.
    struct Bench {
        waiting: Waiting,
        pods: Vec<WaitingPod>,
        now: Instant,
    }

    impl Bench {
        fn with_pod_of(scheduler: &str) -> Self {
            let mut bench = Self {
                waiting: Waiting::default(),
                pods: Vec::new(),
                now: Instant::now(),
            };
            bench.submit(scheduler);
            bench
        }

        fn submit(&mut self, scheduler: &str) {
            let container = json!({"resources": {"limits": {"nvidia.com/gpu": "1"}}});
            let pod = json!({
                "metadata": {"uid": self.pods.len().to_string()},
                "spec": {"schedulerName": scheduler, "containers": [container]},
            });
            self.pods.push(WaitingPod::deserialize(pod).unwrap());
        }

        /// Looks once a minute at the node in that state, and says whether it is wanted in the end.
        fn is_wanted_after(&mut self, minutes: u32, state: &NodeState) -> bool {
            let node = Node::deserialize(json!({"metadata": {"name": "n1"}})).unwrap();
            let view = View::from([("n1".into(), state.clone())]);
            let names = view.keys().cloned().collect();
            let mut wanted = BTreeSet::new();
            for _ in 0..minutes {
                self.now += Duration::from_secs(60);
                self.waiting.note_idle_nodes(&view, &names, self.now);
                wanted = self
                    .waiting
                    .wanted(&self.pods, [&node].into_iter(), self.now);
            }
            wanted == names
        }
    }

    const DEFAULT: &str = "default-scheduler";

    fn held() -> NodeState {
        NodeState {
            mark: Some(Mark::Hold),
            ..NodeState::default()
        }
    }

    #[test]
    fn a_pod_that_the_scheduler_passes_over_stops_counting_and_a_new_one_counts() {
        let mut bench = Bench::with_pod_of(DEFAULT);
        assert!(bench.is_wanted_after(5, &NodeState::default()));
        assert!(!bench.is_wanted_after(2, &NodeState::default()));
        assert!(!bench.is_wanted_after(30, &held()));
        bench.submit(DEFAULT);
        assert!(bench.is_wanted_after(30, &held()));
    }

    #[test]
    fn time_in_which_the_node_was_busy_held_or_unseen_does_not_count() {
        let busy = NodeState {
            jobs: vec!["train".into()],
            ..NodeState::default()
        };
        let idle = NodeState::default();
        let mut bench = Bench::with_pod_of(DEFAULT);
        for state in [busy, held()] {
            assert!(bench.is_wanted_after(5, &idle));
            assert!(bench.is_wanted_after(2, &state));
        }
        assert!(bench.is_wanted_after(5, &idle));
        bench.now += PATIENCE;
        assert!(bench.is_wanted_after(5, &idle));
    }

    #[test]
    fn a_new_pod_counts_at_once_only_if_the_scheduler_has_found_it_no_node() {
        let mut bench = Bench::with_pod_of(DEFAULT);
        assert!(!bench.is_wanted_after(1, &held()));
        assert!(bench.is_wanted_after(1, &held()));

        let refused = json!({
            "spec": {"resourceClaims": [{"name": "gpu"}]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "False"}]},
        });
        bench.pods = vec![WaitingPod::deserialize(refused).unwrap()];
        assert!(bench.is_wanted_after(1, &held()));
    }

    #[test]
    fn a_gang_scheduler_is_given_longer() {
        let mut bench = Bench::with_pod_of("volcano");
        assert!(bench.is_wanted_after(59, &NodeState::default()));
        assert!(!bench.is_wanted_after(2, &NodeState::default()));
    }
}
