//! Takes a node out for a confirmed failure of its hardware, and returns it once all of it has
//! passed.

use fleet_proto::NodeVerdict;
use serde::Serialize;

use crate::{Error, Mark, Scheduler, View};

/// A node in a [`Plan`]. Its JSON is a public contract.
#[derive(Debug, PartialEq, Serialize)]
pub struct Step {
    /// The node's name.
    pub node: String,
    /// Why it is in that list of the plan.
    pub reason: String,
}

/// What would bring the scheduler in line with the verdicts. Its JSON is a public contract.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Plan {
    /// The nodes to put into quarantine.
    pub take_out: Vec<Step>,
    /// The nodes to return to service.
    pub give_back: Vec<Step>,
    /// The nodes that have failed, and are not touched.
    pub left: Vec<Step>,
    /// Set if no node is taken out because too many would be. It says so in words.
    pub stopped: Option<String>,
}

/// Makes a plan from a look at the scheduler, which changes nothing yet.
///
/// No node is taken out if over `most_percent` of them, and more than one, would then be out. With
/// 0, none ever is. A node that is `in_use` by a run is not given back yet.
pub fn plan(
    view: &View,
    verdicts: &[NodeVerdict],
    most_percent: u8,
    in_use: impl Fn(&str) -> bool,
) -> Plan {
    let mut plan = Plan::default();
    let mut known_nodes = 0;
    let mut staying_out = 0;
    for verdict in verdicts {
        let step = |reason: &str| Step {
            node: verdict.node.clone(),
            reason: reason.into(),
        };
        let Some(node) = view.get(&verdict.node) else {
            if verdict.condemned {
                plan.left.push(step("the scheduler does not know it"));
            }
            continue;
        };
        known_nodes += 1;

        if node.mark == Some(Mark::Quarantine) {
            if verdict.sound && !in_use(&verdict.node) {
                plan.give_back.push(step(&verdict.summary));
            } else {
                staying_out += 1;
            }
        } else if verdict.condemned {
            match node.drain_in_the_way() {
                Some(why) => plan
                    .left
                    .push(step(&format!("someone else has drained it: {why}"))),
                None => plan.take_out.push(step(&verdict.summary)),
            }
        }
    }

    let out = staying_out + plan.take_out.len();
    let is_over_limit = out > most_nodes_out(known_nodes, most_percent);
    if is_over_limit && !plan.take_out.is_empty() {
        plan.stopped = Some(format!(
            "{out} of {known_nodes} nodes would be out, which is over {most_percent}%. Look for a \
             common cause, and if there is none, raise --max-quarantined"
        ));
        plan.left.append(&mut plan.take_out);
    }
    plan
}

/// The limit guards against a common cause that fails many nodes. One node is no sign of that, so
/// even a small fleet may lose one.
fn most_nodes_out(nodes: usize, most_percent: u8) -> usize {
    if most_percent == 0 {
        return 0;
    }
    let share = nodes * usize::from(most_percent) / 100;
    share.max(1)
}

impl Plan {
    /// Each step to take, with the mark that its node is to have afterwards.
    pub fn steps(&self) -> impl Iterator<Item = (&Step, Option<Mark>)> {
        let out = self
            .take_out
            .iter()
            .map(|step| (step, Some(Mark::Quarantine)));
        let back = self.give_back.iter().map(|step| (step, None));
        out.chain(back)
    }
}

impl Step {
    /// Gives the node the mark that [`Plan::steps`] named for it.
    pub fn take(&self, scheduler: &dyn Scheduler, mark: Option<Mark>) -> Result<(), Error> {
        scheduler.set(std::slice::from_ref(&self.node), mark, &self.reason)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::fixture::FakeScheduler;

    /// Ten nodes. The end of a name gives its verdict.
    const NODES: &str = "bad fine out-mended out-untested theirs-bad theirs-fine suspect a b c";

    fn carry_out(scheduler: &FakeScheduler, most_percent: u8) -> Plan {
        let verdict = |name: &str| NodeVerdict {
            node: name.into(),
            condemned: name.ends_with("bad"),
            sound: name.ends_with("fine") || name.ends_with("mended"),
            ..NodeVerdict::default()
        };
        let view = scheduler.look(&BTreeSet::new()).unwrap();
        let verdicts: Vec<_> = view.keys().map(|name| verdict(name)).collect();
        let plan = plan(&view, &verdicts, most_percent, |_| false);
        for (step, mark) in plan.steps() {
            step.take(scheduler, mark).unwrap();
        }
        plan
    }

    #[test]
    fn it_takes_out_the_condemned_and_returns_only_the_sound() {
        let scheduler = FakeScheduler::of(NODES);
        assert!(carry_out(&scheduler, 20).stopped.is_none());
        assert_eq!(scheduler.marked(Mark::Quarantine), ["bad", "out-untested"]);
    }

    #[test]
    fn a_small_fleet_may_lose_one_node_unless_the_limit_is_zero() {
        for (nodes, most_percent, taken_out) in [
            ("bad fine", 10, 1),
            ("bad fine", 0, 0),
            ("a-bad b-bad fine", 10, 0),
            ("bad out-untested fine", 10, 0),
        ] {
            let plan = carry_out(&FakeScheduler::of(nodes), most_percent);
            assert_eq!(plan.take_out.len(), taken_out, "{nodes}");
            assert_eq!(plan.stopped.is_some(), taken_out == 0, "{nodes}");
        }
    }

    #[test]
    fn a_cordon_does_not_keep_a_failed_node_out_of_quarantine() {
        let scheduler = FakeScheduler::of("cordoned-bad");
        carry_out(&scheduler, 100);
        assert_eq!(scheduler.marked(Mark::Quarantine), ["cordoned-bad"]);
    }

    #[test]
    fn past_its_limit_it_takes_none_out_and_still_returns_the_sound() {
        let scheduler = FakeScheduler::of(NODES);
        assert!(carry_out(&scheduler, 19).stopped.is_some());
        assert_eq!(scheduler.marked(Mark::Quarantine), ["out-untested"]);
    }
}
