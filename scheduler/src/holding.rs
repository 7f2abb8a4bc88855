//! A node is held once a look, taken after it was marked, shows the mark and no job.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, text};

use crate::{Mark, NodeState, Scheduler};

/// A run's wish for one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HoldRequest {
    /// Differs for every wish, so that an answer to an old one is not taken for a new one's.
    pub number: u64,
    pub allocation: String,
    pub on_drained: bool,
}

pub type HoldRequests = BTreeMap<String, HoldRequest>;

pub struct Answer {
    pub node: String,
    pub number: u64,
    /// `Err` ends the node's tasks.
    pub held: Result<(), Ending>,
}

/// The wishes whose nodes it has marked, or found held.
#[derive(Default)]
pub struct Holder {
    marked: BTreeSet<u64>,
    held: BTreeSet<u64>,
}

fn unable(why: &str) -> Ending {
    Ending::new(Kind::Setup, format!("the node could not be held: {why}"))
        .with_remedy("Check that the coordinator's account may drain it, as Slurm's admins may, or taint it, and that its agent has the scheduler's name for it.")
}

impl Holder {
    /// `None` for a node that has yet to be marked.
    fn judge(&self, wish: &HoldRequest, state: Option<&NodeState>) -> Option<Result<(), Ending>> {
        let Some(state) = state else {
            return Some(Err(unable("the scheduler does not know it")));
        };
        let busy =
            |why: String, remedy| Some(Err(Ending::new(Kind::Busy, why).with_remedy(remedy)));
        match (
            state.jobs.iter().find(|job| **job != wish.allocation),
            &state.drained_by_other,
        ) {
            (Some(job), _) => busy(
                format!(
                    "the scheduler has given the node to job {}",
                    text::shorten(job, 100)
                ),
                "Wait until it is idle.",
            ),
            _ if state.mark.is_some() => Some(Ok(())),
            (_, Some(_)) if wish.on_drained => Some(Ok(())),
            (_, Some(reason)) => busy(
                format!(
                    "someone else has drained the node: {}",
                    text::shorten(reason, 100)
                ),
                "If they will leave it so, pass --on-drained.",
            ),
            _ if self.marked.contains(&wish.number) => busy(
                "someone gave the node back to the scheduler".into(),
                "Ask them.",
            ),
            _ => None,
        }
    }

    /// Marks what is wished for, and gives back those of `own` that no longer are. It also tells of any trouble.
    pub fn pass(
        &mut self,
        scheduler: &dyn Scheduler,
        wishes: &HoldRequests,
        own: &BTreeSet<String>,
    ) -> (Vec<Answer>, Option<String>) {
        let numbers: BTreeSet<_> = wishes.values().map(|wish| wish.number).collect();
        [&mut self.marked, &mut self.held]
            .into_iter()
            .for_each(|known| known.retain(|it| numbers.contains(it)));
        let answer = |node: &String, held| Answer {
            node: node.clone(),
            number: wishes[node].number,
            held,
        };
        let view = match scheduler.look(&wishes.keys().cloned().collect()) {
            Ok(view) => view,
            // A mark that was seen is still there.
            Err(why) => {
                let unheld = wishes.iter().filter(|it| !self.held.contains(&it.1.number));
                return (
                    unheld.map(|it| answer(it.0, Err(unable(&why)))).collect(),
                    Some(why),
                );
            }
        };
        let mut answers = Vec::new();
        let mut unmarked = Vec::new();
        for (node, wish) in wishes {
            let held = self.judge(wish, view.get(node));
            self.held
                .extend(Some(wish.number).filter(|_| held == Some(Ok(()))));
            self.marked.insert(wish.number);
            match held {
                Some(held) => answers.push(answer(node, held)),
                None => unmarked.push(node.clone()),
            }
        }
        let refusal = scheduler
            .set(&unmarked, Some(Mark::Hold), "under test")
            .err();
        answers.extend(
            refusal
                .iter()
                .flat_map(|why| unmarked.iter().map(|node| answer(node, Err(unable(why))))),
        );
        let is_spare = |(node, state): &(&String, &NodeState)| {
            state.mark == Some(Mark::Hold) && own.contains(*node) && !wishes.contains_key(*node)
        };
        let spare: Vec<_> = view
            .iter()
            .filter(is_spare)
            .map(|it| it.0.clone())
            .collect();
        (answers, scheduler.set(&spare, None, "").err().or(refusal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Paper;

    fn pass(holder: &mut Holder, paper: &Paper, names: &str, wish: HoldRequest) -> String {
        let wishes = names.split_whitespace().zip(0..).map(|(name, number)| {
            (
                name.into(),
                HoldRequest {
                    number,
                    ..wish.clone()
                },
            )
        });
        let own = paper.0.lock().unwrap().keys().cloned().collect();
        let answers = holder.pass(paper, &wishes.collect(), &own).0;
        answers
            .iter()
            .map(|it| format!("{}{}", if it.held.is_ok() { "+" } else { "-" }, it.node))
            .collect()
    }

    #[test]
    fn a_node_is_held_only_when_it_is_seen_marked_and_idle() {
        let mut holder = Holder::default();
        let paper = Paper::of("a b c busy out theirs");
        let mut pass = |names| pass(&mut holder, &paper, names, HoldRequest::default());
        assert_eq!(
            pass("a b c busy out theirs unknown"),
            "-busy+out-theirs-unknown"
        );
        paper
            .0
            .lock()
            .unwrap()
            .get_mut("b")
            .unwrap()
            .jobs
            .push("a job that slipped in".into());
        assert_eq!(pass("a b c"), "+a-b+c");
        paper.set(&["a".into()], None, "").unwrap();
        assert_eq!(
            (
                &*pass("a"),
                &*paper.with(Mark::Hold),
                &*paper.with(Mark::Quarantine)
            ),
            ("-a", "", "out")
        );
    }

    #[test]
    fn its_own_allocation_and_a_drain_that_it_was_told_of_are_no_obstacle() {
        let mut holder = Holder::default();
        let paper = Paper::of("busy theirs");
        let wish = HoldRequest {
            allocation: "7".into(),
            on_drained: true,
            number: 0,
        };
        pass(&mut holder, &paper, "busy theirs", wish.clone());
        assert_eq!(
            (
                &*pass(&mut holder, &paper, "busy theirs", wish),
                &*paper.with(Mark::Hold)
            ),
            ("+busy+theirs", "busy")
        );
    }
}
