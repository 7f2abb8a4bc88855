//! Goes from what failures follow to whose fault they are, and words the finding.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, ids};

use super::next_steps;
use super::rates::counted;
use super::rule::Rule;
use super::table::{Kind, Table, factor};
use super::{Explanation, RuledOut, separation};
use crate::{Cause, Code, Confidence, Finding, commands};

/// How many rivals that were ruled out are quoted.
const RULED_OUT_QUOTED: usize = 4;
/// Failures in the heat are put down to a few cards if each of them has this many failures, ...
const HOT_CARD_LEAST_FAILURES: u32 = 5;
/// ... and this share of them all, ...
const HOT_CARD_LEAST_PERCENT: u32 = 10;
/// ... if together they have this share, ...
const HOT_CARDS_LEAST_PERCENT: u32 = 90;
/// ... and if they are at most one in this many cards.
const CARDS_PER_HOT_CARD: usize = 20;

/// The finding for one explanation.
pub(crate) fn finding(table: &Table, explanation: &Explanation) -> Finding {
    let blame = Blame::new(table, explanation);
    let code = blame.code();
    let follows = blame.follows(code);

    let mut summary = blame.summary();
    let mut next_step = blame.next_step(code);
    if let Some(rival) = blame.dispute().or(blame.rival_worth_naming(&follows)) {
        summary += &format!(" That cannot be told apart from {}.", rival.describe(table));
        next_step += &format!(" {}", separation::advice(&explanation.rule, rival, table));
    }
    let mut finding = code
        .finding(Confidence::Likely, summary, next_step)
        .citing(blame.evidence());
    if finding.cause != Cause::Hardware {
        finding.jobs = owned(blame.jobs(&follows));
    }
    finding.confounded_with = owned(blame.confounding_factors(&follows));
    finding.follows = owned(follows);
    if finding.cause == Cause::Undetermined {
        finding.confidence = Confidence::Possible;
    } else {
        finding.devices = owned(blame.devices);
        finding.nodes = owned(blame.nodes);
    }
    finding
}

/// The code that [`finding`] would give.
pub(crate) fn code(table: &Table, explanation: &Explanation) -> Code {
    Blame::new(table, explanation).code()
}

fn owned<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    names.into_iter().map(String::from).collect()
}

/// An explanation, with the devices or nodes that it points to.
struct Blame<'a> {
    table: &'a Table,
    explanation: &'a Explanation,
    rule: &'a Rule,
    devices: Vec<&'a str>,
    nodes: BTreeSet<&'a str>,
}

impl<'a> Blame<'a> {
    fn new(table: &'a Table, explanation: &'a Explanation) -> Self {
        let rule = &explanation.rule;
        let mut blame = Self {
            table,
            explanation,
            rule,
            devices: Vec::new(),
            nodes: BTreeSet::new(),
        };
        if rule.blames_hardware(table) {
            blame.name_hardware();
        }
        match rule.only_term().map(|term| term.kind(table)) {
            // Heat that only a few cards have is a fault of their cooling.
            Some(Kind::Heat) => blame.devices = blame.few_hot_cards(),
            // If only one node was tried, what large runs suffer from may be that node's fault.
            Some(Kind::Gpus) if explanation.failure == RunResult::Fail => {
                blame.nodes.extend(blame.only_node());
            }
            _ => {}
        }
        blame
    }

    /// Names the rule's devices or nodes. Cards that always ran together cannot be told apart, so
    /// their nodes are named in their place.
    fn name_hardware(&mut self) {
        let table = self.table;
        let rivals = &self.explanation.confounded;
        let of_rivals = |kind| {
            rivals
                .iter()
                .flat_map(move |rival| rival.labels(table, kind))
        };
        let devices = self.rule.labels(table, Kind::Device);
        let ran_together: Vec<_> = of_rivals(Kind::Device)
            .filter(|other| !devices.contains(other))
            .collect();
        if devices.is_empty() {
            self.nodes.extend(self.rule.labels(table, Kind::Node));
        } else if ran_together.is_empty() {
            self.devices = devices;
            return;
        }
        self.nodes.extend(devices.into_iter().map(ids::node_of));
        self.nodes
            .extend(ran_together.into_iter().map(ids::node_of));
        self.nodes.extend(of_rivals(Kind::Node));
    }

    /// The nodes or devices of the rule's runs, each with its number of failures.
    fn failures_by(&self, kind: Kind) -> BTreeMap<&'a str, u32> {
        let table = self.table;
        let mut failures = BTreeMap::new();
        for run in table.finished_runs() {
            if !self.rule.holds(table, run) {
                continue;
            }
            let failed = table.result(run) == self.explanation.failure;
            for label in table.labels_of(run, kind) {
                *failures.entry(label).or_default() += u32::from(failed);
            }
        }
        failures
    }

    /// The node of the rule's runs, if they all ran on one.
    fn only_node(&self) -> Option<&'a str> {
        let nodes: Vec<_> = self.failures_by(Kind::Node).into_keys().collect();
        match nodes[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    /// The cards that have nearly all of the rule's failures, if they are few.
    fn few_hot_cards(&self) -> Vec<&'a str> {
        let all = u64::from(self.explanation.inside.failed);
        let has_percent =
            |failed: u32, percent: u32| 100 * u64::from(failed) >= u64::from(percent) * all;
        let mut cards = self.failures_by(Kind::Device);
        cards.retain(|_, &mut failed| {
            failed >= HOT_CARD_LEAST_FAILURES && has_percent(failed, HOT_CARD_LEAST_PERCENT)
        });
        let most_cards = (self.table.devices().len() / CARDS_PER_HOT_CARD).max(1);
        if cards.len() <= most_cards && has_percent(cards.values().sum(), HOT_CARDS_LEAST_PERCENT) {
            cards.into_keys().collect()
        } else {
            Vec::new()
        }
    }

    fn has(&self, kind: Kind) -> bool {
        self.rule.term(self.table, kind).is_some()
    }

    fn blames_hardware(&self) -> bool {
        self.rule.blames_hardware(self.table)
    }

    /// The first rival that would put the blame on the other side, hardware or not.
    fn dispute(&self) -> Option<&'a Rule> {
        let table = self.table;
        // A card that alone gets so hot is at fault either way.
        let is_heat = |rule: &Rule| rule.terms.iter().all(|term| term.kind(table) == Kind::Heat);
        if is_heat(self.rule) {
            return None;
        }
        let mut rivals = self.explanation.confounded.iter();
        rivals
            .find(|rival| rival.blames_hardware(table) != self.blames_hardware() && !is_heat(rival))
    }

    /// The first rival with a factor that the finding does not already follow.
    fn rival_worth_naming(&self, follows: &[&str]) -> Option<&'a Rule> {
        // A model is only another name for an architecture with a memory size.
        let is_new = |name: &str| !follows.contains(&name) && name != factor::MODEL;
        let mut rivals = self.explanation.confounded.iter();
        rivals.find(|rival| rival.factors(self.table).into_iter().any(is_new))
    }

    fn confounding_factors(&self, follows: &[&str]) -> BTreeSet<&'a str> {
        let rivals = self.explanation.confounded.iter();
        rivals
            .flat_map(|rival| rival.factors(self.table))
            .filter(|name| !follows.contains(name))
            .collect()
    }

    fn code(&self) -> Code {
        match self.explanation.failure {
            RunResult::OutOfMemory => return Code::JobOutOfMemory,
            RunResult::Setup => return Code::JobCannotRun,
            // No broken card raises a plain exception, so something else differs there.
            RunResult::ProgramError if self.blames_hardware() => return Code::FailuresFollowSetup,
            _ => {}
        }
        let is_of_job = self.has(Kind::Job) || self.has(Kind::Input) || self.table.has_one_job();
        if self.dispute().is_some() {
            Code::FactorsConfounded
        } else if !self.devices.is_empty() && self.has(Kind::Heat) {
            Code::FailsWhenHot
        } else if !self.devices.is_empty() {
            Code::FailuresFollowCard
        } else if self.blames_hardware() {
            Code::FailuresFollowNode
        } else if !self.nodes.is_empty() {
            Code::NoControl
        } else if is_of_job && !self.has(Kind::Label) && !self.has(Kind::Heat) {
            Code::FailuresFollowJob
        } else {
            Code::FailuresFollowSetup
        }
    }

    fn summary(&self) -> String {
        let Explanation {
            inside, elsewhere, ..
        } = self.explanation;
        format!(
            "With {}, {} of {} runs failed, and {} of {} others.",
            self.rule.describe(self.table),
            inside.failed,
            inside.runs,
            elsewhere.failed,
            elsewhere.runs
        )
    }

    /// The rule's count, that of the other runs, and those of some rivals that were ruled out.
    fn evidence(&self) -> Vec<String> {
        let table = self.table;
        let Explanation {
            inside,
            elsewhere,
            ruled_out,
            ..
        } = self.explanation;
        let mut lines = vec![
            format!("{}: {}", self.rule.describe(table), counted(*inside)),
            format!("elsewhere: {}", counted(*elsewhere)),
        ];
        let worth_quoting = ruled_out
            .iter()
            .filter(|rival| self.is_worth_quoting(rival));
        for rival in worth_quoting.take(RULED_OUT_QUOTED) {
            let rule = rival.rule.describe(table);
            lines.push(format!(
                "other runs with {rule}: {}",
                counted(rival.other_runs)
            ));
        }
        lines
    }

    fn is_worth_quoting(&self, rival: &RuledOut) -> bool {
        let terms = &rival.rule.terms;
        // Any one card is above or below some threshold, so nobody would suspect that.
        let is_mere_threshold =
            self.blames_hardware() && terms.iter().any(|term| term.axis(self.table).is_ordered());
        rival.other_runs.runs > 0 && terms.len() <= self.rule.terms.len() && !is_mere_threshold
    }

    /// The nodes that it points to, as a hostlist. A card known only by its UUID has no node, and
    /// the user then has to fill that in.
    fn hostlist(&self) -> String {
        let in_a_slot = self.devices.iter().filter(|id| id.contains('/'));
        let of_devices = in_a_slot.map(|id| ids::node_of(id));
        let hostlist = hostlist::fold(of_devices.chain(self.nodes.iter().copied()));
        if hostlist.is_empty() {
            "NODE".into()
        } else {
            hostlist
        }
    }

    fn next_step(&self, code: Code) -> String {
        let nodes = self.hostlist();
        let burn_in = commands::standard_burn_in(&nodes);
        match code {
            Code::JobOutOfMemory => next_steps::FOR_SHORTAGE.into(),
            Code::JobCannotRun => next_steps::FOR_WRONG_SETUP.into(),
            Code::FactorsConfounded => "Do not return a card on this.".into(),
            Code::FailsWhenHot => next_steps::for_hot_card(&burn_in),
            Code::FailuresFollowCard => next_steps::for_card(&burn_in),
            Code::FailuresFollowNode => next_steps::for_node(&burn_in),
            Code::NoControl => format!(
                "Only {nodes} was tried, and it may be at fault. Try another node, or run \
                 `{burn_in}`."
            ),
            Code::FailuresFollowJob if self.follows(code) == [factor::USER] => {
                "Return no card. Tell the user, whose jobs fail wherever they run.".into()
            }
            Code::FailuresFollowJob => String::from(
                "Return no card. Run the job under compute-sanitizer where it fails, as \
                 `fleetctl reproduce --sanitize` does.",
            ),
            _ => String::from(
                "Compare the set-up there with that of the rest. Change it for a few nodes, and \
                 see whether their failures stop.",
            ),
        }
    }

    /// The factors that the failures follow, the one that is blamed first.
    fn follows(&self, code: Code) -> Vec<&'a str> {
        let mut factors = self.rule.factors(self.table);
        factors.retain(|&name| name != factor::DEVICE && name != factor::NODE);
        let blames_only_job = code == Code::FailuresFollowJob && self.table.has_one_job();
        if !self.devices.is_empty() {
            factors.insert(0, factor::DEVICE);
        } else if self.blames_hardware() {
            factors.insert(0, factor::NODE);
        } else if blames_only_job && !factors.contains(&factor::JOB) {
            factors.insert(0, factor::JOB);
        }
        factors
    }

    /// The jobs that the rule names, or the table's only job if the failures follow that.
    fn jobs(&self, follows: &[&str]) -> Vec<&'a str> {
        let mut jobs = self.rule.labels(self.table, Kind::Job);
        if jobs.is_empty() && follows.contains(&factor::JOB) {
            jobs.extend(self.table.only_job());
        }
        jobs
    }
}
