//! The rules. Blaming a sound device is the worst error, and passing an untested one the second.

mod company;
mod cooling;
mod expectations;
mod health;
mod links;
mod logged;
pub mod network;
mod peers;
mod power;
mod recurrence;
mod shared_failure;
mod shortfall;
mod speed;
mod symptom;
mod throttling;
mod untested;
mod wiring;

use std::collections::{HashMap, HashSet};

use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Run, Thresholds, hostlist, text};

pub use self::expectations::expectation_names;
use crate::{Attempt, Cause, Component, Evidence, Finding, NodeEvidence, Target, Verdict};

/// A finding, and the verdict that it gives to some devices, which need not be its culprits.
pub struct Judgement {
    pub finding: Finding,
    pub verdict: Verdict,
    pub devices: Vec<String>,
}

pub struct Case<'a> {
    run: &'a Run,
    spec: &'a BurnInSpec,
    evidence: &'a Evidence,
    targets: &'a [Target<'a>],
    /// For each retested device, its control and what that did.
    controls: HashMap<&'a str, (&'a Target<'a>, &'a Attempt)>,
}

impl<'a> Case<'a> {
    pub fn new(
        run: &'a Run,
        spec: &'a BurnInSpec,
        evidence: &'a Evidence,
        targets: &'a [Target<'a>],
    ) -> Self {
        let mut controls = HashMap::new();
        for target in targets {
            let controlled = |attempt: &'a Attempt| {
                Some((&*attempt.task.stress()?.control_for, (target, attempt)))
            };
            controls.extend(
                target
                    .attempts()
                    .filter_map(controlled)
                    .filter(|(suspect, _)| !suspect.is_empty()),
            );
        }
        Self {
            run,
            spec,
            evidence,
            targets,
            controls,
        }
    }

    /// Only names that the coordinator has checked go into it, so it is safe to paste.
    fn replay(&self, devices: &[String], needs_peers: bool) -> String {
        if needs_peers || self.spec.own_suite {
            crate::commands::retest(self.run.id, devices)
        } else {
            crate::commands::same_burn_in(self.spec, devices)
        }
    }

    /// Its control, if that stayed clean. One with other software cannot tell the card from its own.
    fn clean_control(&self, target: &Target<'_>) -> Option<&'a Target<'a>> {
        let &(control, attempt) = self.controls.get(&*target.id)?;
        let is_alike =
            control.software() == target.software() && control.has_run(&target.tests_in_doubt());
        (attempt.is_clean() && is_alike).then_some(control)
    }

    fn thresholds(&self) -> Thresholds {
        self.spec.thresholds.unwrap_or(Thresholds::USUAL)
    }

    /// Each node that has a device in scope, with those devices.
    fn nodes(&self) -> impl Iterator<Item = (&'a NodeEvidence, &'a [Target<'a>])> {
        self.targets
            .chunk_by(|left, right| left.node.name() == right.node.name())
            .map(|targets| (targets[0].node, targets))
    }
}

impl Judgement {
    fn of_device(target: &Target<'_>, finding: Finding, verdict: Verdict) -> Self {
        Self {
            finding: finding.on_device(&target.id),
            verdict,
            devices: vec![target.id.clone()],
        }
    }

    /// `devices` get the verdict too.
    fn of_node(
        node: &NodeEvidence,
        finding: Finding,
        verdict: Verdict,
        devices: Vec<String>,
    ) -> Self {
        Self {
            finding: Finding {
                nodes: vec![node.name().into()],
                follows: vec!["node".into()],
                ..finding
            },
            verdict,
            devices,
        }
    }
}

/// With the remarks that need no action.
pub fn apply<'a>(case: &Case<'a>) -> (Vec<Judgement>, Vec<String>) {
    let judged = |judgements: &[Judgement]| {
        judgements
            .iter()
            .flat_map(|judged| judged.devices.clone())
            .collect::<HashSet<_>>()
    };
    // The hardware's own word needs no other, and one shared cause is a better explanation than several bad cards.
    let mut judgements = shared_failure::apply(case);
    let mut notes = Vec::new();
    let mut explained = judged(&judgements);
    for (node, targets) in case.nodes() {
        judgements.extend(power::apply(node, targets));
        explained.extend(
            power::victims(targets)
                .into_iter()
                .map(|card| card.id.clone()),
        );
    }
    // Where each card that has failed its retest has its finding.
    let mut confirmed = Vec::new();
    for target in case.targets {
        let own_word = health::apply(case, target);
        let is_explained =
            explained.contains(&target.id) || own_word.iter().any(|it| it.verdict == Verdict::Fail);
        judgements.extend(own_word);
        if let Some(judgement) = recurrence::apply(case, target).filter(|_| !is_explained) {
            let was_retested = target.gpu.is_some() && target.attempt(Purpose::Retest).is_some();
            confirmed.extend(
                (judgement.verdict == Verdict::Fail && was_retested)
                    .then_some((target, judgements.len())),
            );
            judgements.push(judgement);
        }
    }
    judgements.extend(cooling::apply(case));
    judgements.extend(
        case.nodes()
            .flat_map(|(node, targets)| links::apply(node, targets)),
    );
    let unwell = judgements.iter().filter(|it| {
        it.finding.cause == Cause::Hardware || it.finding.component == Some(Component::Cooling)
    });
    judgements.extend(peers::apply(
        case,
        &unwell.flat_map(|it| it.devices.clone()).collect(),
        &mut notes,
    ));
    judgements.extend(
        case.nodes()
            .filter_map(|(node, targets)| wiring::fabric(node, targets)),
    );
    judgements.extend(network::apply(case, &mut notes));
    judgements.extend(expectations::apply(case, &mut notes));
    judgements.extend(untested::apply(case, &judged(&judgements)));

    // Only now is it known which cards have passed.
    let passed = passed_by_model(case, &judged(&judgements));
    for (card, index) in confirmed {
        let peers = passed.get(card.model()).map(|&peers| {
            format!(
                " {} of this model passed.",
                text::count(peers, "other card")
            )
        });
        judgements[index].finding.summary.extend(peers);
    }
    for Judgement { finding, .. } in &mut judgements {
        let needs_peers = crate::needs_peers(&finding.code);
        if finding.replay.is_none() && (finding.cause == Cause::Hardware || needs_peers) {
            finding.replay = Some(case.replay(
                &[&finding.devices[..], &finding.nodes].concat(),
                needs_peers,
            ));
        }
    }
    (judgements, notes)
}

fn passed_by_model<'a>(case: &Case<'a>, judged: &HashSet<String>) -> HashMap<&'a str, usize> {
    let mut passed = HashMap::new();
    for target in case
        .targets
        .iter()
        .filter(|target| !judged.contains(&target.id))
    {
        *passed.entry(target.model()).or_default() += 1;
    }
    passed
}

/// "3 cards of n[1-2]".
pub fn counted(cards: &[&Target<'_>]) -> String {
    let nodes = hostlist::fold(cards.iter().map(|card| card.node.name()));
    format!(
        "{} of {}",
        text::count(cards.len(), "card"),
        text::shorten(&nodes, untested::LONGEST_HOSTLIST)
    )
}

/// The middle one, or the greater of two.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// What more than half of them are, if there are at least three.
fn majority<T: Ord + Clone>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort();
    let middle = values.get(values.len() / 2).filter(|_| values.len() >= 3)?;
    Some(middle.clone())
        .filter(|middle| 2 * values.iter().filter(|it| *it == middle).count() > values.len())
}

/// How to find a card in its box.
fn whereabouts(target: &Target<'_>) -> String {
    let Some(gpu) = target
        .gpu
        .as_ref()
        .filter(|gpu| !gpu.pci_address.is_empty())
    else {
        return target.id.clone();
    };
    let serial = if gpu.serial.is_empty() {
        String::new()
    } else {
        format!(", serial {}", gpu.serial)
    };
    match target.slot() {
        Some(slot) => format!("the card in slot {slot} ({}{serial})", gpu.pci_address),
        None => format!("the card at {}{serial}", gpu.pci_address),
    }
}

/// One line on what an attempt came to.
fn account(target: &Target<'_>, attempt: &Attempt) -> String {
    let total = attempt.total();
    let counts = match total.wrong {
        0 => format!("no error in {}", text::count(total.rounds, "round")),
        wrong => format!(
            "{} in {} of {}",
            text::count(wrong, "wrong value"),
            total.failed_rounds,
            text::count(total.rounds, "round")
        ),
    };
    let heat = attempt
        .errors
        .iter()
        .filter_map(|errors| errors.temperature_c)
        .min()
        .map(|celsius| format!(", from {celsius} C"));
    let ending = attempt
        .ending
        .as_ref()
        .filter(|ending| !ending.detail.is_empty())
        .map(|ending| format!("; {}", ending.detail));
    let role = match crate::device::role(attempt) {
        crate::Role::First => "first test".into(),
        other => other.to_string(),
    };
    format!(
        "{}, {role}: {counts}{}{}",
        target.id,
        heat.unwrap_or_default(),
        ending.unwrap_or_default()
    )
}

fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    // Names of cards and of calls keep their case.
    let keep = text.starts_with("gpu") || text.starts_with("cu");
    let first = letters.next().map(|first| {
        if keep {
            first
        } else {
            first.to_ascii_uppercase()
        }
    });
    first.into_iter().chain(letters).chain(['.']).collect()
}
