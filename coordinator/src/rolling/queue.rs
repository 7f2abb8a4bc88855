//! Which node is due for a rolling test, when, and why. It has no I/O and no clock.

use std::collections::HashMap;

use fleet_diagnosis::NodeStanding;
use fleet_proto::Run;
use fleet_proto::rolling_test::Reason;

use super::Policy;
use super::watch_list::WatchList;

/// A node whose test came to nothing is tried again after this long. Nor do the watch list and
/// restarts bring a node up more often.
const RETRY_MS: u64 = 6 * 3600 * 1000;

/// A node's last rolling test that did not give way.
#[derive(Clone, Copy)]
struct LastTry {
    started_ms: u64,
    reason: Reason,
}

/// The last try on each node.
#[derive(Clone, Default)]
pub struct Tries(HashMap<String, LastTry>);

impl Tries {
    /// Takes in a run that has ended. A rolling test that gave way has a note that says so, and
    /// costs its node no turn.
    pub fn note(&mut self, run: &Run) {
        if let Some(test) = run.rolling().filter(|_| run.ending_note.is_empty()) {
            self.note_at(&run.nodes, run.started_unix_ms, test.reason());
        }
    }

    /// Notes a try that began then.
    pub fn note_at(&mut self, node: &str, started_ms: u64, reason: Reason) {
        self.0.insert(node.into(), LastTry { started_ms, reason });
    }
}

/// A node's next rolling test.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    /// The node's name.
    pub node: String,
    /// Why it is or will be due.
    pub reason: Reason,
    /// When it was last given the policy's suite.
    pub tested_ms: Option<u64>,
    /// When it is due, or 0 if that is at once. `None` while it waits for a repair.
    pub due_ms: Option<u64>,
}

impl Turn {
    /// Whether its time has come.
    pub fn is_due(&self, now_ms: u64) -> bool {
        self.due_ms.is_some_and(|due_ms| due_ms <= now_ms)
    }
}

/// All that decides the order, besides each node's own standing.
pub struct Queue<'a> {
    /// How often nodes are tested.
    pub policy: &'a Policy,
    /// The nodes whose jobs have been failing.
    pub watch_list: &'a WatchList,
    /// What the policy has tried.
    pub tries: &'a Tries,
    /// The present time.
    pub now_ms: u64,
}

impl Queue<'_> {
    /// The nodes that are due, the most urgent first, and then the others as they will be.
    pub fn turns<'s>(&self, standings: impl Iterator<Item = &'s NodeStanding>) -> Vec<Turn> {
        let covered = standings.filter(|standing| standing.is_covered);
        let mut turns: Vec<_> = covered.map(|standing| self.turn(standing)).collect();
        turns.sort_by_key(|turn| match turn.due_ms {
            Some(due_ms) if due_ms <= self.now_ms => (0, Some(turn.reason), turn.tested_ms),
            Some(due_ms) => (1, None, Some(due_ms)),
            None => (2, None, None),
        });
        turns
    }

    fn turn(&self, standing: &NodeStanding) -> Turn {
        // A clock that ran ahead must not put a test off for as long.
        let tested_ms = standing.given_unix_ms;
        let is_credible = |ms: &u64| *ms <= self.now_ms.saturating_add(self.policy.every_ms);
        let reason = self.reason(standing);
        let mut due_ms = match reason {
            // To test a failed card again and again would pass a flaky one in the end.
            Reason::Interval | Reason::NeverTested if standing.is_condemned => None,
            Reason::Interval => {
                let next_ms = |ms: u64| ms.saturating_add(self.policy.every_ms);
                Some(tested_ms.filter(is_credible).map_or(0, next_ms))
            }
            _ => Some(0),
        };

        if let Some(last) = self.tries.0.get(&standing.node)
            && is_credible(&last.started_ms)
        {
            // The fleet's state has its times in whole seconds.
            let came_to_nothing = tested_ms.is_none_or(|ms| ms / 1000 < last.started_ms / 1000);
            let is_recurring = match reason {
                Reason::WatchList => last.reason == reason,
                // A node that goes down under the load restarts too, with no repair.
                Reason::Restarted => last.reason == reason || !standing.is_condemned,
                _ => false,
            };
            if came_to_nothing || is_recurring {
                let retry_ms = last.started_ms + RETRY_MS.min(self.policy.every_ms);
                due_ms = due_ms.map(|due_ms| due_ms.max(retry_ms));
            }
        }
        Turn {
            node: standing.node.clone(),
            reason,
            tested_ms,
            due_ms,
        }
    }

    fn reason(&self, standing: &NodeStanding) -> Reason {
        let tested_ms = standing.given_unix_ms;
        let has_not_passed = standing.is_condemned || standing.passed_unix_ms < tested_ms;
        let last_failure_ms = self.watch_list.get(&standing.node).copied();
        // Only a repair can be news of a node that has failed.
        let is_in_doubt = !standing.is_condemned;
        if is_in_doubt && standing.open_xid_unix_ms > tested_ms {
            Reason::Xid
        } else if has_not_passed && standing.has_rebooted {
            Reason::Restarted
        } else if is_in_doubt && last_failure_ms > tested_ms {
            Reason::WatchList
        } else if standing.has_new_card {
            Reason::NewCard
        } else if standing.has_new_driver {
            Reason::NewDriver
        } else if tested_ms.is_none() {
            Reason::NeverTested
        } else {
            Reason::Interval
        }
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::{BurnInSpec, RollingPolicy, Test, TestPlan};

    use super::*;

    const DAY_MS: u64 = 24 * 3600 * 1000;
    const NOW_MS: u64 = 100 * DAY_MS;

    fn weekly() -> Policy {
        let march = TestPlan {
            test: Test::March.into(),
            min_rounds: 1,
            first_round: 0,
        };
        let burn_in = BurnInSpec {
            nodes: "all".into(),
            suite: "quick".into(),
            gpus: true,
            tests: vec![march],
            ..BurnInSpec::default()
        };
        let policy = RollingPolicy {
            burn_in: Some(burn_in),
            every_ms: 7 * DAY_MS,
            parallel: 1,
            ..RollingPolicy::default()
        };
        policy.try_into().unwrap()
    }

    fn passed(node: &str, days_ago: u64) -> NodeStanding {
        let then = Some(NOW_MS - days_ago * DAY_MS);
        NodeStanding {
            node: node.into(),
            is_covered: true,
            passed_unix_ms: then,
            given_unix_ms: then,
            ..NodeStanding::default()
        }
    }

    fn failed(node: &str, days_ago: u64) -> NodeStanding {
        NodeStanding {
            passed_unix_ms: None,
            is_condemned: true,
            ..passed(node, days_ago)
        }
    }

    fn with(mut standing: NodeStanding, change: impl Fn(&mut NodeStanding)) -> NodeStanding {
        change(&mut standing);
        standing
    }

    /// The nodes in order. Those that are not due are in brackets.
    fn order(standings: &[NodeStanding], watch_list: &WatchList, tries: &Tries) -> String {
        let queue = Queue {
            policy: &weekly(),
            watch_list,
            tries,
            now_ms: NOW_MS,
        };
        let name = |turn: &Turn| match turn.is_due(NOW_MS) {
            true => turn.node.clone(),
            false => format!("({})", turn.node),
        };
        let names: Vec<_> = queue.turns(standings.iter()).iter().map(name).collect();
        names.join(" ")
    }

    #[test]
    fn news_goes_first_and_then_the_node_tested_longest_ago() {
        let standings = [
            passed("fresh", 1),
            passed("soon", 6),
            passed("old", 8),
            passed("older", 30),
            with(passed("never", 0), |it| it.given_unix_ms = None),
            with(passed("driver", 1), |it| it.has_new_driver = true),
            with(passed("card", 1), |it| it.has_new_card = true),
            passed("watched", 2),
            passed("cleared", 2),
            with(passed("xid", 1), |it| it.open_xid_unix_ms = Some(NOW_MS)),
            with(passed("no-cards", 50), |it| it.is_covered = false),
        ];
        let watch_list = [
            ("watched".into(), NOW_MS - DAY_MS),
            ("cleared".into(), NOW_MS - 3 * DAY_MS),
        ];
        assert_eq!(
            order(&standings, &watch_list.into(), &Tries::default()),
            "xid watched card driver never older old (soon) (cleared) (fresh)"
        );
    }

    #[test]
    fn a_failed_node_is_tested_again_only_after_a_repair() {
        let standings = [
            with(failed("left", 30), |it| it.open_xid_unix_ms = Some(NOW_MS)),
            with(failed("swapped", 1), |it| it.has_new_card = true),
            with(failed("restarted", 1), |it| it.has_rebooted = true),
            with(passed("sound", 1), |it| it.has_rebooted = true),
        ];
        assert_eq!(
            order(&standings, &WatchList::new(), &Tries::default()),
            "restarted swapped (sound) (left)"
        );
    }

    #[test]
    fn a_node_that_cannot_be_tested_does_not_take_every_turn() {
        let standings = [
            with(passed("lost", 30), |it| it.has_new_card = true),
            passed("watched", 0),
            passed("old", 8),
        ];
        let watch_list = [("watched".into(), NOW_MS + 1)].into();
        let order_after_tries_at = |started_ms| {
            let mut tries = Tries::default();
            tries.note_at("lost", started_ms, Reason::NewCard);
            tries.note_at("watched", started_ms, Reason::WatchList);
            order(&standings, &watch_list, &tries)
        };
        assert_eq!(order_after_tries_at(NOW_MS - 1), "old (lost) (watched)");
        assert_eq!(order_after_tries_at(NOW_MS - RETRY_MS), "watched lost old");
    }

    #[test]
    fn a_node_that_its_test_takes_down_is_not_taken_down_again_at_once() {
        let crashed = with(failed("a", 0), |it| it.is_condemned = false);
        let order_after = |standing: &NodeStanding, reason| {
            let mut tries = Tries::default();
            tries.note_at("a", NOW_MS - 60_000, reason);
            let restarted = with(standing.clone(), |it| it.has_rebooted = true);
            order(&[restarted], &WatchList::new(), &tries)
        };
        assert_eq!(order_after(&crashed, Reason::Interval), "(a)");
        assert_eq!(order_after(&failed("a", 0), Reason::Interval), "a");
        assert_eq!(order_after(&failed("a", 0), Reason::Restarted), "(a)");
    }

    #[test]
    fn a_test_dated_far_in_the_future_does_not_count() {
        let ahead = Some(NOW_MS + 400 * DAY_MS);
        let standings = [with(passed("a", 0), |it| it.given_unix_ms = ahead)];
        assert_eq!(order(&standings, &WatchList::new(), &Tries::default()), "a");
    }
}
