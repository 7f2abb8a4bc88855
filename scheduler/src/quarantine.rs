//! Takes a node out for a confirmed failure of its hardware, and returns it once all of it has
//! passed.

use std::collections::BTreeSet;

use fleet_proto::NodeVerdict;
use serde::Serialize;

use crate::{Error, Mark, Scheduler};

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

/// Looks at the scheduler and makes a plan, which changes nothing yet.
///
/// No node is taken out if over `most_percent` of them would then be out. A node that is `in_use`
/// by a run is not given back yet.
pub fn plan(
    scheduler: &dyn Scheduler,
    verdicts: &[NodeVerdict],
    most_percent: u8,
    in_use: impl Fn(&str) -> bool,
) -> Result<Plan, Error> {
    let view = scheduler.look(&BTreeSet::new())?;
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
            match &node.drained_by_other {
                Some(why) => plan
                    .left
                    .push(step(&format!("someone else has drained it: {why}"))),
                None => plan.take_out.push(step(&verdict.summary)),
            }
        }
    }

    let out = staying_out + plan.take_out.len();
    let is_over_limit = 100 * out > usize::from(most_percent) * known_nodes;
    if is_over_limit && !plan.take_out.is_empty() {
        plan.stopped = Some(format!(
            "{out} of {known_nodes} nodes would be out, which is over {most_percent}%. Look for a \
             common cause, and if there is none, raise --max-quarantined"
        ));
        plan.left.append(&mut plan.take_out);
    }
    Ok(plan)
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
        let verdicts: Vec<_> = NODES.split(' ').map(verdict).collect();
        let plan = plan(scheduler, &verdicts, most_percent, |_| false).unwrap();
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
    fn past_its_limit_it_takes_none_out_and_still_returns_the_sound() {
        let scheduler = FakeScheduler::of(NODES);
        assert!(carry_out(&scheduler, 19).stopped.is_some());
        assert_eq!(scheduler.marked(Mark::Quarantine), ["out-untested"]);
    }
}
