//! Words a fault: as a finding, as history, or as a line of the watch list.

use std::collections::BTreeSet;

use fleet_proto::hostlist;

use super::{Culprit, Doubt, Fault, Symptom, figures};
use crate::analysis::expectation::START;
use crate::analysis::impact;
use crate::analysis::runs::Runs;
use crate::attribution::{Count, Mark, factor, next_steps};
use crate::{Code, Confidence, Finding, PastFault, WatchedNode, commands};

/// A node kills jobs if this share of its runs fail, and most of those at their start.
const KILLS_SHARE: f64 = 0.85;

/// Words the faults of one table.
pub(in crate::analysis) struct Wording<'a> {
    pub(super) runs: &'a Runs<'a>,
    /// The runs of the whole table that passed or had a symptom, in the order of [`Symptom`].
    pub(super) in_all: [Count; 3],
}

impl<'a> Wording<'a> {
    pub(in crate::analysis) fn new(runs: &'a Runs<'a>) -> Self {
        let symptoms = [Symptom::Failure, Symptom::Timeout, Symptom::Crash];
        Self {
            runs,
            in_all: symptoms.map(|symptom| runs.iter().map(|run| symptom.count(run)).sum()),
        }
    }

    /// The finding for a fault that is proven.
    pub(in crate::analysis) fn finding(&self, fault: &Fault) -> Finding {
        let runs = self.runs;
        let code = self.code(fault);
        let mut summary = self.summary(fault);
        let is_of_card = matches!(fault.culprit, Culprit::Card(_));
        let mut follows = vec![if is_of_card {
            factor::DEVICE
        } else {
            factor::NODE
        }];
        let mut confounded_with = Vec::new();
        if fault.hot_from.is_some() {
            follows.push(factor::TEMP_C);
        }
        match fault.culprit {
            Culprit::CardOrNode(_) => {
                summary += " The node's other cards ran too little to tell the card from its node.";
                confounded_with.push(factor::DEVICE);
            }
            Culprit::CardsTogether => {
                summary += " Its cards ran together, and cannot be told apart.";
                confounded_with.push(factor::DEVICE);
            }
            Culprit::Node | Culprit::Card(_) => {}
        }
        if !fault.rivals.is_empty() {
            let rivals = self.rival_names(fault);
            summary += &format!(
                " Most of those runs were on {rivals} too, which is less likely and not ruled out."
            );
        }
        // The report's `not_tested` says what each missing column leaves open.
        let can_count_witnesses = (runs.has_times || runs.has_users) && !runs.hides_bursts;
        let confidence = if can_count_witnesses && fault.rivals.is_empty() {
            Confidence::Likely
        } else {
            Confidence::Possible
        };
        let finding = code.finding(confidence, summary, self.next_step(fault, code));
        Finding {
            follows: follows.into_iter().map(String::from).collect(),
            confounded_with: confounded_with.into_iter().map(String::from).collect(),
            devices: self.devices(fault),
            nodes: self.nodes(fault),
            impact: Some(impact::of(runs, &fault.hits)),
            ..finding.citing(self.evidence(fault))
        }
    }

    /// The finding for failures that gather on a place, if something else would explain them too.
    pub(in crate::analysis) fn open_question(&self, fault: &Fault) -> Option<Finding> {
        let table = self.runs.table;
        let doubt = fault.doubt.as_ref()?;
        let (rival, remedy) = match doubt {
            Doubt::NoLengths => (factor::JOB, "Give `analyze` a table with starts and ends."),
            Doubt::NoEnds => (factor::TIME, "Give `analyze` a table with ends."),
            Doubt::OneHour => (factor::TIME, "Wait for more jobs to run there."),
            Doubt::OneUser(_) | Doubt::OwnUsers | Doubt::UsersFailElsewhere => {
                (factor::USER, "Let other users' jobs run there.")
            }
            Doubt::OneJob(_) => (factor::JOB, "Run other jobs there, and that job elsewhere."),
            Doubt::RanWith => (
                place_factor(fault),
                "Run jobs on each of them without the others.",
            ),
            Doubt::Label(mark) => (
                table.axis_of(*mark).factor(),
                "Run jobs on other nodes that have the same label.",
            ),
            Doubt::HiddenRepeats => {
                let rival = if self.runs.has_users {
                    factor::TIME
                } else {
                    factor::USER
                };
                (rival, "Give `analyze` a table with users and times.")
            }
            Doubt::TooFewWitnesses | Doubt::PerhapsOver | Doubt::Mild | Doubt::OtherWork => {
                return None;
            }
        };
        let summary = format!(
            "{} {}",
            self.summary(fault),
            self.why_unproven(fault, doubt)
        );
        let burn_in = self.burn_in(fault);
        let next_step = format!(
            "Do not return a card on this. {remedy} Or test the hardware with `{burn_in}`."
        );
        let finding = Code::FactorsConfounded.finding(Confidence::Possible, summary, next_step);
        Some(Finding {
            follows: vec![place_factor(fault).into()],
            confounded_with: vec![rival.into()],
            jobs: match doubt {
                Doubt::OneJob(job) => vec![table.label(*job).into()],
                _ => Vec::new(),
            },
            impact: Some(impact::of(self.runs, &fault.hits)),
            ..finding.citing(self.evidence(fault))
        })
    }

    /// A line of the watch list for each node that a fault may be in.
    pub(in crate::analysis) fn watched(&self, fault: &Fault) -> Vec<WatchedNode> {
        let why = match &fault.doubt {
            Some(doubt) => self.why_unproven(fault, doubt),
            None => "This node shared most of those runs, and is not ruled out.".into(),
        };
        let reason = format!("{} {why}", self.summary(fault));
        let line = |node: Mark| {
            let name = self.runs.table.label(node);
            WatchedNode {
                node: name.into(),
                devices: if node == fault.node {
                    self.devices(fault)
                } else {
                    Vec::new()
                },
                reason: reason.clone(),
                burn_in: commands::standard_burn_in(name),
            }
        };
        self.suspect_nodes(fault).into_iter().map(line).collect()
    }

    /// The history of a proven fault that has ended.
    pub(in crate::analysis) fn past_fault(&self, fault: &Fault) -> PastFault {
        let since = self.count_after(fault);
        let ending = if self.is_replaced(fault) {
            let node = self.runs.table.label(fault.node);
            format!("Another card has its slot in {node} now.")
        } else {
            format!(
                "Since then, {}.",
                figures::with_symptom(fault.symptom, since)
            )
        };
        PastFault {
            devices: self.devices(fault),
            nodes: self.nodes(fault),
            summary: format!("{} {ending}", self.summary(fault)),
            impact: impact::of(self.runs, &fault.hits),
        }
    }

    /// Whether the culprit is a card that has been taken out.
    pub(in crate::analysis) fn is_replaced(&self, fault: &Fault) -> bool {
        let table = self.runs.table;
        table.replaced_cards.contains(table.label(fault.place()))
    }

    fn code(&self, fault: &Fault) -> Code {
        let is_of_card = matches!(fault.culprit, Culprit::Card(_));
        match fault.symptom {
            Symptom::Crash => Code::CrashesFollowNode,
            Symptom::Timeout => Code::TimeoutsFollowHardware,
            Symptom::Failure if is_of_card && fault.hot_from.is_some() => Code::FailsWhenHot,
            Symptom::Failure if is_of_card => Code::FailuresFollowCard,
            Symptom::Failure if self.kills_at_once(fault) => Code::NodeKillsJobs,
            Symptom::Failure => Code::FailuresFollowNode,
        }
    }

    pub(super) fn kills_at_once(&self, fault: &Fault) -> bool {
        let is_short = |&&run: &&u32| {
            self.runs
                .get(run)
                .length
                .is_some_and(|length| length <= START)
        };
        let at_start = fault.hits.iter().filter(is_short).count();
        self.count(fault.symptom, &fault.runs).rate() >= KILLS_SHARE
            && 2 * at_start > fault.hits.len()
    }

    fn devices(&self, fault: &Fault) -> Vec<String> {
        match fault.culprit {
            Culprit::Card(card) | Culprit::CardOrNode(card) => {
                vec![self.runs.table.label(card).into()]
            }
            Culprit::Node | Culprit::CardsTogether => Vec::new(),
        }
    }

    fn nodes(&self, fault: &Fault) -> Vec<String> {
        match fault.culprit {
            Culprit::Card(_) => Vec::new(),
            _ => vec![self.runs.table.label(fault.node).into()],
        }
    }

    /// The fault's node, and then those that cannot be told apart from it.
    fn suspect_nodes(&self, fault: &Fault) -> Vec<Mark> {
        let rivals = fault.rivals.iter();
        let others: BTreeSet<Mark> = rivals
            .filter_map(|rival| self.runs.node_of(rival.place))
            .collect();
        std::iter::once(fault.node).chain(others).collect()
    }

    pub(super) fn rival_names(&self, fault: &Fault) -> String {
        hostlist::fold(
            fault
                .rivals
                .iter()
                .map(|rival| self.runs.table.label(rival.place)),
        )
    }

    /// A burn-in of the fault's node and its rivals'.
    fn burn_in(&self, fault: &Fault) -> String {
        let nodes = self.suspect_nodes(fault).into_iter();
        commands::standard_burn_in(&hostlist::fold(
            nodes.map(|node| self.runs.table.label(node)),
        ))
    }

    fn next_step(&self, fault: &Fault, code: Code) -> String {
        let burn_in = self.burn_in(fault);
        match code {
            Code::FailsWhenHot => next_steps::for_hot_card(&burn_in),
            Code::FailuresFollowCard => next_steps::for_card(&burn_in),
            Code::NodeKillsJobs => format!(
                "Drain the node now. Read the output of one of those jobs, check the node's \
                 mounts, disks and driver, and run `{burn_in}`."
            ),
            Code::CrashesFollowNode => format!(
                "Keep jobs off the node, read its kernel's and its BMC's logs for those times, \
                 and run `{burn_in}`."
            ),
            Code::TimeoutsFollowHardware => format!(
                "Keep jobs off it, and run `{burn_in}`, which finds a card that hangs or is slow."
            ),
            _ if matches!(fault.culprit, Culprit::CardOrNode(_)) => format!(
                "Return nothing yet. Keep jobs off the node, and run `{burn_in}`, which tests \
                 each card by itself."
            ),
            _ => next_steps::for_node(&burn_in),
        }
    }
}

fn place_factor(fault: &Fault) -> &'static str {
    if fault.place() == fault.node {
        factor::NODE
    } else {
        factor::DEVICE
    }
}
