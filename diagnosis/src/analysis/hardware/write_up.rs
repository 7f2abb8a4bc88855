//! Words a fault: as a finding, as history, or as a line of the watch list.

use std::collections::BTreeSet;

use fleet_proto::{hostlist, text};

use super::{Culprit, Doubt, Fault, Symptom};
use crate::analysis::expectation::START;
use crate::analysis::impact;
use crate::analysis::runs::{DAY, Run, Runs, Seconds, in_words};
use crate::attribution::{Count, Mark, Term, counted, factor};
use crate::{Code, Confidence, Finding, PastFault, WatchedNode, commands};

/// A node kills jobs if this share of its runs fail, and most of those at their start.
const KILLS_SHARE: f64 = 0.85;
/// A culprit that has had no run for this long may have been taken out of service.
const IDLE: Seconds = 2 * DAY;

/// Words the faults of one table.
pub(in crate::analysis) struct Wording<'a> {
    runs: &'a Runs<'a>,
    /// The runs of the whole table that passed or had a symptom, in the order of [`Symptom`].
    in_all: [Count; 3],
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
        let (rival, other_runs) = match doubt {
            Doubt::OneUser(_) => (factor::USER, "other users' jobs there"),
            Doubt::OneJob(_) => (factor::JOB, "other jobs there"),
            Doubt::RanWith => (
                place_factor(fault),
                "jobs on each of them without the others",
            ),
            Doubt::Label(mark) => (
                table.axis_of(*mark).factor(),
                "jobs on other nodes that have the same",
            ),
            Doubt::HiddenRepeats => {
                let rival = if self.runs.has_users {
                    factor::TIME
                } else {
                    factor::USER
                };
                (rival, "`analyze` on a table with users and times")
            }
            Doubt::TooFewWitnesses
            | Doubt::PerhapsOver
            | Doubt::Mild
            | Doubt::OneHour
            | Doubt::OtherWork => {
                return None;
            }
        };
        let summary = format!(
            "{} {}",
            self.summary(fault),
            self.why_unproven(fault, doubt)
        );
        let burn_in = self.burn_in(fault);
        let next_step = format!("Do not return a card on this. Run {other_runs}, or `{burn_in}`.");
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
        let since = self.count_when(fault, |time| time > self.time_of(fault.runs.last()));
        let ending = if self.is_replaced(fault) {
            let node = self.runs.table.label(fault.node);
            format!("Another card has its slot in {node} now.")
        } else {
            format!("Since then, {} of {} have.", since.failed, since.runs)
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

    fn kills_at_once(&self, fault: &Fault) -> bool {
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

    fn rival_names(&self, fault: &Fault) -> String {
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

    fn count(&self, symptom: Symptom, listed: &[u32]) -> Count {
        listed
            .iter()
            .map(|&run| symptom.count(self.runs.get(run)))
            .sum()
    }

    /// The culprit's runs whose time passes a test.
    fn count_when(&self, fault: &Fault, is_counted: impl Fn(Option<Seconds>) -> bool) -> Count {
        let all = self
            .runs
            .on(fault.place())
            .iter()
            .map(|&run| self.runs.get(run));
        let counted = all.filter(|run| is_counted(run.time));
        counted.map(|run| fault.symptom.count(run)).sum()
    }

    fn count_before(&self, fault: &Fault) -> Count {
        self.count_when(fault, |time| time < self.time_of(fault.runs.first()))
    }

    /// All runs that did not use the culprit.
    fn count_elsewhere(&self, fault: &Fault) -> Count {
        self.in_all[fault.symptom as usize] - self.count(fault.symptom, self.runs.on(fault.place()))
    }

    fn time_of(&self, run: Option<&u32>) -> Option<Seconds> {
        self.runs.get(*run?).time
    }

    fn describe(&self, mark: Mark) -> String {
        Term::single(mark).describe(self.runs.table)
    }

    fn summary(&self, fault: &Fault) -> String {
        let place = self.describe(fault.place());
        let began = self.time_of(fault.hits.first()).map(in_words);
        let last_seen = self.time_of(fault.hits.last()).map(in_words);
        let when = match began.zip(last_seen) {
            Some((began, last_seen))
                if fault.is_over || fault.doubt == Some(Doubt::PerhapsOver) =>
            {
                format!(" from {began} to {last_seen}")
            }
            Some((began, _)) if self.count_before(fault).runs > 0 => format!(" since {began}"),
            _ => String::new(),
        };
        if fault.symptom == Symptom::Crash {
            return format!(
                "Runs on {place} met {}{when}. As many hours on other nodes would bring {:.1}.",
                crashes(fault.tally.witnesses),
                fault.tally.expected
            );
        }
        let inside = self.count(fault.symptom, &fault.runs);
        let elsewhere = self.count_elsewhere(fault);
        let ended = match fault.symptom {
            Symptom::Timeout => "timed out",
            _ if self.kills_at_once(fault) => "failed, most within a minute",
            _ => "failed",
        };
        let mut summary = format!(
            "With {place}{when}, {} of {} runs {ended}, and {} of {} others.",
            inside.failed, inside.runs, elsewhere.failed, elsewhere.runs
        );
        if let Some(level) = fault.hot_from {
            let heat = Term::at(self.runs.table, level);
            let is_hot = |&run: &u32| heat.holds(self.runs.table, run);
            let hot_runs: Vec<u32> = fault.runs.iter().copied().filter(is_hot).collect();
            let hot = self.count(fault.symptom, &hot_runs);
            let heat = heat.describe(self.runs.table);
            summary += &format!(" With {heat}, {} of its {} did.", hot.failed, hot.runs);
        }
        summary
    }

    fn why_unproven(&self, fault: &Fault, doubt: &Doubt) -> String {
        match doubt {
            Doubt::TooFewWitnesses if fault.symptom == Symptom::Crash => {
                "Those are too few to prove a fault.".into()
            }
            Doubt::TooFewWitnesses => format!(
                "With repeats counted once, that is {:.1} where like runs on other nodes would give \
                 {:.1}, which chance could explain.",
                fault.tally.seen, fault.tally.expected
            ),
            Doubt::Mild => {
                "That is only a little more than its runs would lead one to expect.".into()
            }
            Doubt::PerhapsOver => {
                "The runs since then suggest that it is over, and are too few to show it.".into()
            }
            Doubt::HiddenRepeats if !self.runs.has_times => "The table has bursts of failures and no times, so these could be retries, an outage \
                 or a fault that is over.".into(),
            Doubt::HiddenRepeats => "The table has bursts of failures and does not tell users apart, so these could be \
                 one user's.".into(),
            Doubt::OneHour => "Without its worst hour, that proves nothing.".into(),
            Doubt::OneUser(mark) | Doubt::OneJob(mark) => {
                format!("Without {}, that proves nothing.", self.describe(*mark))
            }
            Doubt::RanWith => format!(
                "That cannot be told apart from {}, which shared those runs.",
                self.rival_names(fault)
            ),
            Doubt::Label(mark) => {
                format!("That cannot be told apart from {}.", self.describe(*mark))
            }
            Doubt::OtherWork => {
                "Its runs are far shorter or longer than most, so it may get another sort of work."
                    .into()
            }
        }
    }

    fn evidence(&self, fault: &Fault) -> Vec<String> {
        let place = self.describe(fault.place());
        let with_symptom = |count: Count| match fault.symptom {
            Symptom::Failure => counted(count),
            Symptom::Timeout => format!("{} of {} timed out", count.failed, count.runs),
            Symptom::Crash => format!("{} of {} runs met a crash", count.failed, count.runs),
        };
        let mut lines = vec![
            format!(
                "{place}: {}",
                with_symptom(self.count(fault.symptom, &fault.runs))
            ),
            format!("elsewhere: {}", with_symptom(self.count_elsewhere(fault))),
        ];
        let before = self.count_before(fault);
        if before.runs > 0 {
            lines.push(format!("before it began: {}", with_symptom(before)));
        }
        if let Culprit::Card(card) | Culprit::CardOrNode(card) = fault.culprit {
            let of_node = self.runs.on(fault.node).iter().copied();
            let others: Vec<u32> = of_node.filter(|&run| !self.runs.used(run, card)).collect();
            let others = self.count(fault.symptom, &others);
            if others.runs > 0 {
                lines.push(format!("the node's other runs: {}", with_symptom(others)));
            }
        }
        if fault.symptom != Symptom::Crash {
            lines.push(format!(
                "with repeats counted once: {:.1} of {}, where like runs on other nodes would give {:.1}",
                fault.tally.seen, fault.tally.witnesses, fault.tally.expected
            ));
        }
        lines.extend(self.spread(fault));
        lines.extend(self.idleness(fault));
        lines
    }

    /// How many users, jobs and days the failures come from, as far as the table tells.
    fn spread(&self, fault: &Fault) -> Option<String> {
        let distinct = |key_of: fn(&Run) -> Option<u32>, noun| {
            let keys = fault
                .hits
                .iter()
                .filter_map(|&run| key_of(self.runs.get(run)));
            let count = keys.collect::<BTreeSet<_>>().len();
            (count > 0).then(|| text::count(count, noun))
        };
        let parts = [
            distinct(|run| run.user, "user"),
            distinct(|run| run.job, "job"),
            distinct(|run| Some(run.time? / DAY), "day"),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| format!("seen by: {}", parts.join(", ")))
    }

    fn idleness(&self, fault: &Fault) -> Option<String> {
        let last_run = self.time_of(self.runs.on(fault.place()).last())?;
        let is_idle = self.runs.latest_time()? - last_run >= IDLE;
        is_idle.then(|| {
            format!(
                "it has run nothing since {}, so no run shows a repair",
                in_words(last_run)
            )
        })
    }

    fn next_step(&self, fault: &Fault, code: Code) -> String {
        let burn_in = self.burn_in(fault);
        match code {
            Code::FailsWhenHot => {
                format!("Check the card's fans, airflow and heat sink, and then run `{burn_in}`.")
            }
            Code::FailuresFollowCard => format!(
                "Keep jobs off the card, and run `{burn_in}`. If that passes, move the card to \
                 another slot: failures that move with it are the card's."
            ),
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
            _ => format!(
                "Keep jobs off the node, compare its software with a sound one's, and run \
                 `{burn_in}`."
            ),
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

fn crashes(count: usize) -> String {
    format!("{count} {}", if count == 1 { "crash" } else { "crashes" })
}
