//! What an analysis of a history should conclude.

use super::job::Run;
use super::table::node_name;
use super::time::{END, Period};
use super::world::World;

/// What was planted. Times are seconds from the start of the table; see [`super::iso_time`].
#[derive(Debug, Default)]
pub struct Truth {
    /// The hardware that is still bad when the table ends. All else is sound.
    pub bad: Vec<Culprit>,
    /// The hardware that was bad, and is sound now.
    pub repaired: Vec<Culprit>,
    /// The outage across the fleet, which must be reported once.
    pub outage: Option<Period>,
}

/// A node or a card with a planted fault.
#[derive(Debug)]
pub struct Culprit {
    pub node: String,
    /// The card's index, if the rest of the node is sound.
    pub card: Option<usize>,
    /// When it had the fault.
    pub during: Period,
    /// How many runs it ended that had no bug of their own. With few, no analysis can find it.
    pub runs_ended: usize,
}

impl Culprit {
    /// As a report would name it: `n003` or `n003/gpu1`.
    pub fn name(&self) -> String {
        match self.card {
            Some(card) => format!("{}/gpu{card}", self.node),
            None => self.node.clone(),
        }
    }
}

impl Truth {
    pub(super) fn new(world: &World, runs: &[Run]) -> Self {
        let mut truth = Self {
            outage: world.outage.clone(),
            ..Self::default()
        };
        for (number, fault) in world.faults.planted.iter().enumerate() {
            let is_its_work = |run: &&Run| run.ended_by == Some(number) && run.end <= END;
            let culprit = Culprit {
                node: node_name(fault.node),
                card: fault.card,
                during: fault.during.clone(),
                runs_ended: runs.iter().filter(is_its_work).count(),
            };
            if culprit.during.end < END {
                truth.repaired.push(culprit);
            } else {
                truth.bad.push(culprit);
            }
        }
        truth
    }
}
