//! Takes a node out for a confirmed failure of its hardware, and returns it once all of it has passed.

use std::collections::BTreeSet;

use fleet_proto::NodeVerdict;
use serde::Serialize;

use crate::{Mark, Scheduler};

/// Its JSON is a public contract.
#[derive(Debug, PartialEq, Serialize)]
pub struct Step {
    pub node: String,
    pub reason: String,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Plan {
    pub take_out: Vec<Step>,
    pub give_back: Vec<Step>,
    /// They have failed, and are not touched.
    pub left: Vec<Step>,
    /// Why none is taken out, if that is for their number.
    pub stopped: Option<String>,
}

/// A node that is `in_use` by a run is not given back yet.
pub fn plan(
    scheduler: &dyn Scheduler,
    verdicts: &[NodeVerdict],
    most_percent: u8,
    in_use: impl Fn(&str) -> bool,
) -> Result<Plan, String> {
    let view = scheduler.look(&BTreeSet::new())?;
    let mut plan = Plan::default();
    let mut staying = 0;
    for verdict in verdicts {
        let step = |reason: String| Step {
            node: verdict.node.clone(),
            reason,
        };
        match view.get(&verdict.node) {
            Some(state) if state.mark == Some(Mark::Quarantine) => {
                match verdict.sound && !in_use(&verdict.node) {
                    true => plan.give_back.push(step(verdict.summary.clone())),
                    false => staying += 1,
                }
            }
            _ if !verdict.condemned => {}
            None => plan
                .left
                .push(step("the scheduler does not know it".into())),
            Some(state) => match &state.drained_by_other {
                Some(reason) => plan
                    .left
                    .push(step(format!("someone else has drained it: {reason}"))),
                None => plan.take_out.push(step(verdict.summary.clone())),
            },
        }
    }
    let out = staying + plan.take_out.len();
    let all = verdicts
        .iter()
        .filter(|it| view.contains_key(&it.node))
        .count();
    if !plan.take_out.is_empty() && 100 * out > usize::from(most_percent) * all {
        plan.stopped = Some(format!(
            "{out} of {all} nodes would be out, which is over {most_percent}%. Look for a common cause, and if there is none, raise --max-quarantined"
        ));
        plan.left.append(&mut plan.take_out);
    }
    Ok(plan)
}

impl Plan {
    /// Each step, with its mark.
    pub fn steps(&self) -> impl Iterator<Item = (&Step, Option<Mark>)> {
        let out = self
            .take_out
            .iter()
            .map(|step| (step, Some(Mark::Quarantine)));
        out.chain(self.give_back.iter().map(|step| (step, None)))
    }
}

impl Step {
    pub fn take(&self, scheduler: &dyn Scheduler, mark: Option<Mark>) -> Result<(), String> {
        scheduler.set(std::slice::from_ref(&self.node), mark, &self.reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Paper;

    fn after(most_percent: u8) -> (String, bool) {
        let names = "bad fine out-mended out-untested theirs-bad theirs-fine suspect a b c";
        let verdict = |name: &str| NodeVerdict {
            node: name.into(),
            condemned: name.ends_with("bad"),
            sound: name.ends_with("fine") || name.ends_with("mended"),
            ..NodeVerdict::default()
        };
        let (paper, verdicts): (_, Vec<_>) =
            (Paper::of(names), names.split(' ').map(verdict).collect());
        let plan = plan(&paper, &verdicts, most_percent, |_| false).unwrap();
        plan.steps()
            .for_each(|(step, mark)| step.take(&paper, mark).unwrap());
        (paper.with(Mark::Quarantine), plan.stopped.is_some())
    }

    #[test]
    fn it_takes_out_the_condemned_within_its_share_and_returns_only_the_sound() {
        assert_eq!(
            [after(20), after(19)],
            [
                ("bad out-untested".into(), false),
                ("out-untested".into(), true)
            ]
        );
    }
}
