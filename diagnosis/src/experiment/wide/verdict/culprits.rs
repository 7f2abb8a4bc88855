//! The finding for each proven culprit.

use std::collections::BTreeSet;

use fleet_proto::hostlist;
use fleet_proto::outcome::Result as RunResult;

use crate::attribution::{Count, Looks, contrast, counted, factor, next_steps};
use crate::experiment::wide::accounts::Culprit;
use crate::experiment::wide::pool::{Attribute, Factor, FactorId, SORTS_OF_CARD};
use crate::experiment::wide::samples::{self, Sample};
use crate::experiment::wide::{Proven, Wide};
use crate::experiment::write_up;
use crate::network::LEAF_LABELS;
use crate::{Cause, Code, Confidence, Finding, commands};

/// A proven node's failures are put down to heat at these odds, as a log.
const HEAT_PROVEN: f64 = 3.0;

/// What a finding says of a culprit, apart from the counts.
struct Blame<'a> {
    /// Whose trials the counts are of. For a card, it is the card and not its node.
    culprit: Culprit,
    /// It follows "With", as in "node n03".
    description: String,
    code: Code,
    follows: Vec<&'a str>,
    confounded_with: Vec<&'a str>,
    devices: Vec<String>,
    nodes: Vec<&'a str>,
    /// Sentences that follow the counts, each after a space.
    remarks: String,
    next_step: String,
}

impl Blame<'_> {
    fn new(culprit: Culprit, description: String, code: Code, next_step: String) -> Self {
        Self {
            culprit,
            description,
            code,
            follows: Vec::new(),
            confounded_with: Vec::new(),
            devices: Vec::new(),
            nodes: Vec::new(),
            remarks: String::new(),
            next_step,
        }
    }
}

impl<'a> Wide<'a> {
    pub(super) fn finding_for(&self, proven: &Proven) -> Finding {
        let mut blame = match proven.culprit {
            Culprit::Pair(nodes) => self.blame_pair(nodes),
            Culprit::Factor(node) if self.pool.is_node(node) => self.blame_hardware(node),
            Culprit::Factor(other) => self.blame_other(other),
        };
        for &rival in &proven.rivals {
            blame.confounded_with.extend(self.factor_names(rival));
        }
        self.allow_for_kind_of_failure(&mut blame);

        let (inside, outside): (Vec<&Sample>, Vec<&Sample>) = self
            .bearing_on(proven.culprit)
            .partition(|sample| blame.culprit.is_in(&sample.factors));
        let failures = inside.iter().filter(|sample| sample.failed);
        let failures: Vec<_> = failures
            .map(|sample| &self.trials[sample.position])
            .collect();
        let inside = samples::count(inside);
        let outside = samples::count(outside);

        let mut finding = self.counted_finding(blame, inside, outside);
        write_up::grade(&mut finding, failures.iter().copied(), outside);
        write_up::with_failures(finding, failures.into_iter())
    }

    fn counted_finding(&self, blame: Blame<'_>, inside: Count, outside: Count) -> Finding {
        let description = &blame.description;
        let summary = format!(
            "With {description}, {} of {} trials failed, and {} of {} others.{}",
            inside.failed, inside.runs, outside.failed, outside.runs, blame.remarks
        );
        let mut finding = blame
            .code
            .finding(Confidence::Likely, summary, blame.next_step);
        let mut rivals: BTreeSet<_> = blame.confounded_with.into_iter().collect();
        rivals.retain(|name| !blame.follows.contains(name));
        finding.confounded_with = rivals.into_iter().map(String::from).collect();
        if blame.follows.contains(&factor::JOB) {
            finding.jobs = write_up::jobs(self.spec);
        }
        finding.follows = blame.follows.into_iter().map(String::from).collect();
        finding.devices = blame.devices;
        finding.nodes = blame.nodes.into_iter().map(String::from).collect();
        finding.citing([
            format!("{description}: {}", counted(inside)),
            format!("elsewhere: {}", counted(outside)),
        ])
    }

    /// A shortage, a wrong set-up or a plain exception says nothing against any hardware.
    fn allow_for_kind_of_failure(&self, blame: &mut Blame<'_>) {
        let (code, next_step) = match self.failure {
            Some(RunResult::OutOfMemory) => (Code::JobOutOfMemory, next_steps::FOR_SHORTAGE),
            Some(RunResult::Setup) => (Code::JobCannotRun, next_steps::FOR_WRONG_SETUP),
            Some(RunResult::ProgramError) if blame.code.cause() == Cause::Hardware => {
                blame.code = Code::FailuresFollowSetup;
                return;
            }
            _ => return,
        };
        blame.code = code;
        blame.next_step = next_step.into();
    }

    /// Names a node, or its card if that is proven too.
    fn blame_hardware(&self, id: FactorId) -> Blame<'a> {
        let node = &self.pool.nodes[id];
        let name = node.name();
        let burn_in = commands::standard_burn_in(name);
        let odds = self.card_odds(id);
        let mut blame;
        let mut unique = Vec::new();
        if let Some(place) = odds.proven_card() {
            let card = &node.cards[place];
            let device = node.inventory.gpu_id(card.gpu.index);
            let culprit = Culprit::Factor(card.factor);
            let next_step = format!(
                "{} The port nearest to the card can look the same, so test that with `{}`.",
                next_steps::for_card(&burn_in),
                commands::network_test_of_nodes(&[name])
            );
            blame = Blame::new(
                culprit,
                format!("device {device}"),
                Code::FailuresFollowCard,
                next_step,
            );
            blame.follows.push(factor::DEVICE);
            blame.devices.push(device);
            unique.extend_from_slice(&card.unique);
        } else {
            let next_step = format!(
                "{} If that passes, test its ports with `{}`.",
                next_steps::for_node(&burn_in),
                commands::network_test_of_nodes(&[name])
            );
            blame = Blame::new(
                Culprit::Factor(id),
                format!("node {name}"),
                Code::FailuresFollowNode,
                next_step,
            );
            blame.follows.push(factor::NODE);
            blame.nodes.push(name);
            if !odds.follow_no_card() {
                blame.confounded_with.push(factor::DEVICE);
                blame.remarks += " The trials could not tell the node from a card in it.";
                unique.extend(node.cards.iter().flat_map(|card| card.unique.clone()));
            }
            unique.extend_from_slice(&node.unique);
        }

        if self.needs_heat(blame.culprit) {
            blame.follows.push(factor::TEMP_C);
            blame.remarks += " It fails far more often after heating.";
            if !blame.devices.is_empty() {
                blame.code = Code::FailsWhenHot;
                blame.next_step = next_steps::for_hot_card(&burn_in);
            }
        }
        if !unique.is_empty() {
            blame.code = Code::FactorsConfounded;
            blame
                .confounded_with
                .extend(unique.iter().map(|attribute| attribute.name));
            blame.remarks += &format!(
                " That cannot be told apart from {}, which nothing else here has.",
                listed(&unique)
            );
            blame.next_step = format!(
                "Do not return a card on this. Add a node that has that too, or run `{burn_in}`."
            );
        }
        blame
    }

    fn needs_heat(&self, culprit: Culprit) -> bool {
        let own = self
            .samples
            .iter()
            .filter(|sample| culprit.is_in(&sample.factors));
        let (heated, cool): (Vec<&Sample>, Vec<&Sample>) =
            own.partition(|sample| self.trials[sample.position].placement.heat_first);
        contrast(samples::count(heated), samples::count(cool), Looks::Once) >= HEAT_PROVEN
    }

    fn blame_pair(&self, nodes: [FactorId; 2]) -> Blame<'a> {
        let names = self.names(&nodes);
        let next_step = format!(
            "Return no card. Test the network between the two with `{}`.",
            commands::network_test_among(&names)
        );
        let description = format!("both {}", names.join(" and "));
        let mut blame = Blame::new(
            Culprit::Pair(nodes),
            description,
            Code::FailuresFollowPair,
            next_step,
        );
        blame.follows.push(factor::NODE);
        blame.nodes = names;
        blame
    }

    /// Names a label, a sort of card, a variable or the heat.
    fn blame_other(&self, id: FactorId) -> Blame<'a> {
        let names = self.factor_names(id);
        let of_job = |description| {
            let next_step = write_up::next_step_for_job(self.spec, &self.trials);
            let code = Code::FailuresFollowJob;
            let mut blame = Blame::new(Culprit::Factor(id), description, code, next_step);
            blame.follows.push(factor::JOB);
            blame
        };
        let of_setup = |description, next_step| {
            let code = Code::FailuresFollowSetup;
            Blame::new(Culprit::Factor(id), description, code, next_step)
        };
        let mut blame = match &self.pool.factors[id] {
            Factor::Setting(setting) => of_job(listed(std::slice::from_ref(setting))),
            Factor::Shared(attributes) if attributes.iter().all(Attribute::is_sort_of_card) => {
                of_job(listed(attributes))
            }
            Factor::Shared(attributes) => {
                of_setup(listed(attributes), self.next_step_for_shared(id, &names))
            }
            Factor::Mixture { .. } => of_setup(
                format!("nodes of more than one {}", names[0]),
                self.next_step_for_mixture(names[0]),
            ),
            Factor::Heated | Factor::Node | Factor::Card { .. } => {
                of_setup("heating first".into(), self.next_step_for_heat())
            }
        };
        // If a label and a sort of card go together, the finding is about the label.
        let is_label = |name: &&&str| !SORTS_OF_CARD.contains(*name);
        blame
            .follows
            .extend(names.iter().find(is_label).or(names.first()));
        blame.confounded_with = names;
        blame
    }

    fn next_step_for_mixture(&self, label: &str) -> String {
        let network_test = commands::network_test_among(&self.names(&self.remaining_nodes()));
        format!(
            "Return no card. Keep jobs within one {label}, and test the network across them with \
             `{network_test}`."
        )
    }

    fn next_step_for_heat(&self) -> String {
        let nodes = hostlist::fold(self.names(&self.remaining_nodes()));
        let burn_in = commands::standard_burn_in(&nodes);
        format!("Return no card. Check the room's cooling, and run `{burn_in}`.")
    }

    fn next_step_for_shared(&self, id: FactorId, names: &[&str]) -> String {
        let nodes = self.pool.nodes.iter().filter(|node| node.has(id));
        let nodes: Vec<_> = nodes.map(|node| node.name()).collect();
        if names == [factor::DRIVER] {
            return format!(
                "Return no card. Give {} the driver that the others have, and run `{}` again.",
                crate::rules::short_hostlist(&nodes),
                commands::reproduce(self.spec)
            );
        }
        let network_test = commands::network_test_of_nodes(&nodes);
        if names.iter().any(|name| LEAF_LABELS.contains(name)) {
            return format!(
                "Return no card. Test that switch and its uplinks with `{network_test}`."
            );
        }
        format!(
            "Return no card. Test those nodes' network with `{network_test}`, and their cooling \
             and power with `{}`.",
            commands::standard_burn_in(&hostlist::fold(&nodes))
        )
    }
}

/// Such as "rack r2 and leaf s2".
fn listed(attributes: &[Attribute<'_>]) -> String {
    let described = |attribute: &Attribute<'_>| format!("{} {}", attribute.name, attribute.value);
    let parts: Vec<_> = attributes.iter().map(described).collect();
    parts.join(" and ")
}
