//! The reasoning of `reproduce`: what the trials so far show, and which would show the most next.
//!
//! `trials` reads the trials that have run, with the help of `outputs` and `slowness`. A job on one
//! node has few enough placements to list them all, which `one_node` does. A job on several has
//! far too many, so `wide` builds each group to order. `write_up` has what their reports share.

mod controls;
mod nodes;
mod odds;
mod one_node;
mod outputs;
mod placement;
mod slowness;
mod trials;
mod wide;
mod write_up;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Outcome, ReproduceSpec, Run};

use self::one_node::OneNode;
pub use self::placement::{Placement, Share};
use self::trials::{EndedTrial, Reason};
use self::wide::Wide;
use crate::{Evidence, Report};

/// The passes that show a failure on a suspect to be rare: under 1 in 9.
const CLEAN_ON_A_SUSPECT: u32 = 30;
/// The same for each card when there is no suspect: under 1 in 3. Beside a suspect it is halved.
const CLEAN_ON_EACH: u32 = 10;
/// The suspects' lead in trials over all the other cards, while nothing has failed.
const SUSPECTS_HEAD_START: u32 = 10;

/// The state of one `reproduce` run, worked out afresh from its evidence.
pub struct Experiment<'a> {
    spec: &'a ReproduceSpec,
    evidence: &'a Evidence,
    method: Method<'a>,
}

enum Method<'a> {
    OneNode(OneNode<'a>),
    Wide(Wide<'a>),
}

impl<'a> Experiment<'a> {
    /// Reads the trials that have ended, and explains their failures as far as it can.
    pub fn new(spec: &'a ReproduceSpec, evidence: &'a Evidence) -> Self {
        let trials = trials::ended(spec, evidence);
        let method = if spec.is_wide() {
            Method::Wide(Wide::new(spec, evidence, trials))
        } else {
            Method::OneNode(OneNode::new(spec, evidence, trials))
        };
        Self {
            spec,
            evidence,
            method,
        }
    }

    /// Up to `most` trials that can run side by side. With none, the experiment is over. A trial on
    /// one node goes only to a node that is `online`.
    pub fn next(&self, most: usize, online: &dyn Fn(&str) -> bool) -> Vec<Placement<'a>> {
        if !write_up::certainties(self.spec, self.trials()).is_empty() {
            return Vec::new();
        }
        match &self.method {
            Method::OneNode(method) => method.next(most, online),
            Method::Wide(method) => method.next(most),
        }
    }

    /// The report on the trials so far.
    pub fn report(&self, run: &Run) -> Report {
        let conclusions = match &self.method {
            Method::OneNode(method) => method.conclusions(),
            Method::Wide(method) => method.conclusions(),
        };
        let mut report =
            write_up::report(self.spec, self.evidence, run, self.trials(), conclusions);
        let nodes = self.evidence.nodes.values();
        let unseen = nodes.filter_map(|node| crate::allocation::unseen_cards(run, node));
        report.findings.extend(unseen);
        if let Some(first) = report.findings.first() {
            report.cause = first.cause;
        }
        report
    }

    /// The trials that are evidence, to be stored beside other jobs' outcomes. A slow one is left
    /// out, since it would be taken for a crash there.
    pub fn outcomes(&self) -> Vec<Outcome> {
        self.trials()
            .iter()
            .filter(|trial| trial.result != RunResult::NoEvidence && trial.reason != Reason::Slow)
            .map(|trial| Outcome {
                id: format!("trial/{}", trial.attempt.task.id),
                ..trial.outcome(self.spec)
            })
            .collect()
    }

    fn trials(&self) -> &[EndedTrial<'a>] {
        match &self.method {
            Method::OneNode(method) => &method.trials,
            Method::Wide(method) => &method.trials,
        }
    }
}
