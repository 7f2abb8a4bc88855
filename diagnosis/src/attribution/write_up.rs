//! From what failures follow to whose fault they are.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, ids};

use super::rule::{Rule, Term};
use super::search::Explanation;
use super::stats::Count;
use super::table::{Kind, Order, Table};
use super::{OutcomeTable, separation};
use crate::codes::{self, Code};
use crate::{Cause, Confidence, Finding, Rate};

const RATES_A_FACTOR: usize = 12;

/// "12 of 20 runs failed (60%, between 39% and 78%)".
pub fn counted(count: Count) -> String {
    let percent = |share: f64| {
        format!(
            "{:.*}%",
            usize::from(share > 0.0 && share < 0.095),
            100.0 * share
        )
    };
    let (low, high) = count.interval();
    format!(
        "{} of {} failed ({}, between {} and {})",
        count.failed,
        count.runs,
        percent(count.rate()),
        percent(low),
        percent(high)
    )
}

/// Each factor's values, those that most surely fail often first.
pub fn rates(table: &Table) -> Vec<Rate> {
    let mut counts = vec![Count::default(); table.labels.len()];
    for run in table
        .runs()
        .filter(|&run| table.results[run as usize] != RunResult::NoEvidence)
    {
        let one = Count::of_one(table.results[run as usize] != RunResult::Pass);
        table
            .marks_of(run)
            .iter()
            .for_each(|&mark| counts[mark as usize] = counts[mark as usize] + one);
    }
    let mut rates = Vec::new();
    for axis in table.axes.iter().filter(|axis| axis.order != Order::AtMost) {
        let rate = |mark: u32| {
            let Count { runs, failed } = counts[mark as usize];
            let round = |share: f64| (1e4 * share).round() / 1e4;
            let (low, high) = counts[mark as usize].interval();
            Rate {
                factor: axis.name.clone(),
                value: table.label(mark).into(),
                runs,
                failed,
                low: round(low),
                high: round(high),
            }
        };
        let mut own: Vec<_> = axis
            .marks
            .clone()
            .filter(|&mark| counts[mark as usize].runs > 0)
            .map(rate)
            .collect();
        own.sort_by(|left, right| right.low.total_cmp(&left.low));
        rates.extend(own.into_iter().take(RATES_A_FACTOR));
    }
    rates
}

struct Case<'a> {
    table: &'a Table,
    explanation: &'a Explanation,
    devices: Vec<&'a str>,
    nodes: BTreeSet<&'a str>,
}

impl<'a> Case<'a> {
    fn new(table: &'a Table, explanation: &'a Explanation) -> Self {
        let Explanation {
            rule, confounded, ..
        } = explanation;
        let labels = |rule: &Rule, kind| {
            rule.term(table, kind)
                .map(|term| term.labels(table))
                .unwrap_or_default()
        };
        let mut devices = labels(rule, Kind::Device);
        let mut nodes: BTreeSet<_> = labels(rule, Kind::Node)
            .into_iter()
            .filter(|_| devices.is_empty())
            .collect();
        // Cards that always ran together cannot be told apart, so their nodes are named.
        let others = |kind| confounded.iter().flat_map(move |rival| labels(rival, kind));
        let together: Vec<_> = others(Kind::Device)
            .filter(|other| !devices.contains(other))
            .collect();
        if rule.blames_hardware(table) && (!together.is_empty() || devices.is_empty()) {
            nodes.extend(
                devices
                    .drain(..)
                    .chain(together)
                    .map(ids::node_of)
                    .chain(others(Kind::Node)),
            );
        }
        let mut case = Self {
            table,
            explanation,
            devices,
            nodes,
        };
        // Heat that only a few cards have is their cooling, and company that harms the only box tried may be its fault.
        if let [only] = &rule.0[..] {
            match only.axis(table).kind {
                Kind::Heat => case.devices = case.few_cards(),
                Kind::Gpus if explanation.failure == RunResult::Fail => {
                    case.nodes.extend(case.only_node())
                }
                _ => {}
            }
        }
        case
    }

    /// The labels of that kind in the rule's runs, each with its failures.
    fn places(&self, kind: Kind) -> BTreeMap<&'a str, u32> {
        let table = self.table;
        let mut places = BTreeMap::new();
        let counted = table
            .runs()
            .filter(|&run| table.results[run as usize] != RunResult::NoEvidence);
        for run in counted.filter(|&run| self.explanation.rule.holds(table, run)) {
            let failed = u32::from(table.results[run as usize] == self.explanation.failure);
            table
                .labels_of(run, kind)
                .for_each(|label| *places.entry(label).or_default() += failed);
        }
        places
    }

    fn only_node(&self) -> Option<&'a str> {
        Some(self.places(Kind::Node))
            .filter(|nodes| nodes.len() == 1)?
            .into_keys()
            .next()
    }

    /// The cards that have nearly all of the rule's failures, if they are at most one in twenty.
    fn few_cards(&self) -> Vec<&'a str> {
        let all = self.explanation.inside.failed;
        let mut cards = self.places(Kind::Device);
        cards.retain(|_, failed| *failed >= 5 && 10 * *failed >= all);
        let few = cards.len() <= (self.table.axes[OutcomeTable::DEVICE].marks.len() / 20).max(1);
        if few && 10 * cards.values().sum::<u32>() >= 9 * all {
            cards.into_keys().collect()
        } else {
            Vec::new()
        }
    }

    fn has(&self, kind: Kind) -> bool {
        self.explanation.rule.term(self.table, kind).is_some()
    }

    /// The first rival that would put the blame on the other side. A card that alone gets so hot is at fault either way.
    fn dispute(&self) -> Option<&'a Rule> {
        let Explanation {
            rule, confounded, ..
        } = self.explanation;
        let is_heat = |rival: &Rule| {
            rival
                .0
                .iter()
                .all(|term| term.axis(self.table).kind == Kind::Heat)
        };
        let disputes =
            |rival: &&Rule| rival.blames_hardware(self.table) != rule.blames_hardware(self.table);
        confounded
            .iter()
            .filter(disputes)
            .find(|rival| !is_heat(rival) && !is_heat(rule))
    }

    fn code(&self) -> Code {
        let of_job = self.has(Kind::Job) || self.has(Kind::Input) || self.table.has_one_job();
        match self.explanation.failure {
            RunResult::OutOfMemory => codes::JOB_OUT_OF_MEMORY,
            RunResult::Setup => codes::JOB_CANNOT_RUN,
            RunResult::ProgramError if self.explanation.rule.blames_hardware(self.table) => {
                codes::FAILURES_FOLLOW_SETUP
            }
            _ if self.dispute().is_some() => codes::FACTORS_CONFOUNDED,
            _ if !self.devices.is_empty() && self.has(Kind::Heat) => codes::FAILS_WHEN_HOT,
            _ if !self.devices.is_empty() => codes::FAILURES_FOLLOW_CARD,
            _ if self.explanation.rule.blames_hardware(self.table) => codes::FAILURES_FOLLOW_NODE,
            _ if !self.nodes.is_empty() => codes::NO_CONTROL,
            _ if of_job && !self.has(Kind::Label) && !self.has(Kind::Heat) => {
                codes::FAILURES_FOLLOW_JOB
            }
            _ => codes::FAILURES_FOLLOW_SETUP,
        }
    }

    fn next_step(&self, code: Code) -> String {
        let nodes = self
            .devices
            .iter()
            .filter(|id| id.contains('/'))
            .map(|id| ids::node_of(id))
            .chain(self.nodes.iter().copied());
        let nodes = Some(hostlist::fold(nodes))
            .filter(|list| !list.is_empty())
            .unwrap_or("NODE".into());
        let burn_in = format!("`fleetctl burn-in --nodes '{nodes}' --suite standard`");
        match code {
            codes::JOB_OUT_OF_MEMORY => "Give the job more memory, or make it use less. No card is at fault.".into(),
            codes::JOB_CANNOT_RUN => "Mend the set-up or the build where it fails. This is no evidence about any card.".into(),
            codes::FACTORS_CONFOUNDED => "Do not return a card on this.".into(),
            codes::FAILS_WHEN_HOT => format!("Check the card's fans, airflow and heat sink, and then run {burn_in}."),
            codes::FAILURES_FOLLOW_CARD => format!(
                "Keep jobs off the card, and run {burn_in}. If that passes, move the card to another slot: failures that move with it are the card's."
            ),
            codes::FAILURES_FOLLOW_NODE => {
                format!("Keep jobs off the node, compare its software with a sound one's, and run {burn_in}.")
            }
            codes::NO_CONTROL => format!("Only {nodes} was tried, and it may be at fault. Try another node, or run {burn_in}."),
            codes::FAILURES_FOLLOW_JOB => {
                "Return no card. Run the job under compute-sanitizer where it fails, as `fleetctl reproduce --sanitize` does.".into()
            }
            _ => "Compare the set-up there with that of the rest. Change it for a few nodes, and see whether their failures stop.".into(),
        }
    }

    fn follows(&self, code: Code) -> Vec<&'a str> {
        let mut factors = self.explanation.rule.factors(self.table);
        factors.retain(|factor| !["device", "node"].contains(factor));
        let lead = match () {
            () if !self.devices.is_empty() => Some("device"),
            () if self.explanation.rule.blames_hardware(self.table) => Some("node"),
            () => Some("job").filter(|job| {
                code == codes::FAILURES_FOLLOW_JOB
                    && self.table.has_one_job()
                    && !factors.contains(job)
            }),
        };
        lead.into_iter().chain(factors).collect()
    }
}

pub fn finding(table: &Table, explanation: &Explanation) -> Finding {
    let case = Case::new(table, explanation);
    let Explanation {
        rule,
        inside,
        elsewhere,
        confounded,
        ruled_out,
        ..
    } = explanation;
    let code = case.code();
    let strings = |names: Vec<&str>| names.into_iter().map(String::from).collect::<Vec<_>>();
    let follows = case.follows(code);
    let is_new = |factor: &&str| !follows.contains(factor);
    let rivals: BTreeSet<_> = confounded
        .iter()
        .flat_map(|rival| rival.factors(table))
        .filter(is_new)
        .collect();
    // A model is only another name for an architecture with a memory size.
    let telling = |rival: &&Rule| {
        rival
            .factors(table)
            .iter()
            .any(|factor| is_new(factor) && *factor != "model")
    };
    let rival = case.dispute().or(confounded.iter().find(telling));

    let mut summary = format!(
        "With {}, {} of {} runs failed, and {} of {} others.",
        rule.describe(table),
        inside.failed,
        inside.runs,
        elsewhere.failed,
        elsewhere.runs
    );
    let mut next_step = case.next_step(code);
    if let Some(rival) = rival {
        summary += &format!(" That cannot be told apart from {}.", rival.describe(table));
        next_step += &format!(" {}", separation::advice(rule, rival, table));
    }
    let cleared = ruled_out.iter().filter(|(rival, others)| {
        others.runs > 0
            && rival.0.len() <= rule.0.len()
            && !rival
                .0
                .iter()
                .any(|term| term.axis(table).order != Order::None && rule.blames_hardware(table))
    });
    let mut finding = code.finding(Confidence::Likely, summary, next_step).citing(
        [
            format!("{}: {}", rule.describe(table), counted(*inside)),
            format!("elsewhere: {}", counted(*elsewhere)),
        ]
        .into_iter()
        .chain(cleared.take(4).map(|(rival, others)| {
            format!(
                "other runs with {}: {}",
                rival.describe(table),
                counted(*others)
            )
        })),
    );
    if finding.cause == Cause::Undetermined {
        finding.confidence = Confidence::Possible;
    } else {
        finding.devices = strings(case.devices);
        finding.nodes = strings(case.nodes.into_iter().collect());
    }
    if finding.cause != Cause::Hardware {
        let only_job = Term(vec![0]);
        let job = rule
            .term(table, Kind::Job)
            .or(Some(&only_job).filter(|_| table.has_one_job() && follows.contains(&"job")));
        finding.jobs = strings(job.map(|term| term.labels(table)).unwrap_or_default());
    }
    Finding {
        follows: strings(follows),
        confounded_with: strings(rivals.into_iter().collect()),
        ..finding
    }
}
