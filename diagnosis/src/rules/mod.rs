//! The rules. Blaming a sound device is the worst error, and passing an untested one the second.

mod cooling;
mod expectations;
mod health;
mod links;
mod network;
mod peers;
mod power;
mod recurrence;
mod shared_failure;
mod symptom;
mod untested;

use std::collections::{HashMap, HashSet};

use fleet_proto::{BurnInSpec, Run, Test, Thresholds, text};

pub use self::expectations::expectation_names;
use crate::{Attempt, Cause, Evidence, Finding, NodeEvidence, Target, Verdict};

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
    /// How many devices of each model are sound.
    sound: HashMap<&'a str, usize>,
}

impl<'a> Case<'a> {
    pub fn new(
        run: &'a Run,
        spec: &'a BurnInSpec,
        evidence: &'a Evidence,
        targets: &'a [Target<'a>],
    ) -> Self {
        let (mut controls, mut sound) = (HashMap::new(), HashMap::new());
        for target in targets {
            let controlled =
                |attempt: &'a Attempt| Some((&*attempt.task.stress()?.control_for, (target, attempt)));
            controls
                .extend(target.attempts().filter_map(controlled).filter(|(suspect, _)| !suspect.is_empty()));
            *sound.entry(target.model()).or_default() += usize::from(target.is_sound());
        }
        Self { run, spec, evidence, targets, controls, sound }
    }

    /// Only names that the coordinator has checked go into it, so it is safe to paste.
    fn replay(&self, devices: &[String], needs_peers: bool) -> String {
        let only = devices.join(",");
        if needs_peers || self.spec.own_suite {
            return format!("fleetctl burn-in --retest {} --only {only}", self.run.id);
        }
        let tests: Vec<_> = self.spec.tests.iter().map(|plan| plan.test()).map(Test::name).collect();
        let tests =
            if self.spec.is_whole_suite() { String::new() } else { format!(" --tests {}", tests.join(",")) };
        let duration = humantime::format_duration(std::time::Duration::from_millis(self.spec.duration_ms))
            .to_string()
            .replace(' ', "");
        format!(
            "fleetctl burn-in --only {only} --suite {}{tests} --duration {duration} --seed {}",
            self.spec.suite, self.spec.seed
        )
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
        Self { finding: finding.on_device(&target.id), verdict, devices: vec![target.id.clone()] }
    }

    /// `devices` get the verdict too.
    fn of_node(node: &NodeEvidence, finding: Finding, verdict: Verdict, devices: Vec<String>) -> Self {
        Self {
            finding: Finding { nodes: vec![node.name().into()], follows: vec!["node".into()], ..finding },
            verdict,
            devices,
        }
    }
}

/// With the remarks that need no action.
pub fn apply(case: &Case<'_>) -> (Vec<Judgement>, Vec<String>) {
    let judged = |judgements: &[Judgement]| {
        judgements.iter().flat_map(|judged| judged.devices.clone()).collect::<HashSet<_>>()
    };
    // The hardware's own word needs no other, and one shared cause is a better explanation than several bad cards.
    let (mut judgements, mut notes) = (shared_failure::apply(case), Vec::new());
    judgements.extend(case.nodes().flat_map(|(node, targets)| power::apply(node, targets)));
    let explained = judged(&judgements);
    for target in case.targets {
        let own_word = health::apply(case, target);
        let is_explained =
            explained.contains(&target.id) || own_word.iter().any(|it| it.verdict == Verdict::Fail);
        judgements.extend(own_word.into_iter().chain(cooling::apply(target)));
        judgements.extend(recurrence::apply(case, target).filter(|_| !is_explained));
    }
    judgements.extend(case.nodes().flat_map(|(node, targets)| links::apply(node, targets)));
    judgements.extend(peers::apply(case, &judged(&judgements), &mut notes));
    judgements
        .extend(network::apply(case, &mut notes).into_iter().chain(expectations::apply(case, &mut notes)));
    judgements.extend(untested::apply(case, &judged(&judgements)));
    for Judgement { finding, .. } in
        judgements.iter_mut().filter(|it| it.finding.cause == Cause::Hardware && it.finding.replay.is_none())
    {
        finding.replay = Some(
            case.replay(&[&finding.devices[..], &finding.nodes].concat(), crate::needs_peers(&finding.code)),
        );
    }
    (judgements, notes)
}

/// The middle one, or the greater of two.
fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// What more than half of them are, if there are at least three.
fn majority<T: Ord + Clone>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort();
    let middle = values.get(values.len() / 2).filter(|_| values.len() >= 3)?;
    Some(middle.clone()).filter(|middle| 2 * values.iter().filter(|it| *it == middle).count() > values.len())
}

/// How to find a card in its box.
fn whereabouts(target: &Target<'_>) -> String {
    let Some(gpu) = target.gpu.as_ref().filter(|gpu| !gpu.pci_address.is_empty()) else {
        return target.id.clone();
    };
    let serial = if gpu.serial.is_empty() { String::new() } else { format!(", serial {}", gpu.serial) };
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
    format!("{}, {role}: {counts}{}{}", target.id, heat.unwrap_or_default(), ending.unwrap_or_default())
}

fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    // Names of cards and of calls keep their case.
    let keep = text.starts_with("gpu") || text.starts_with("cu");
    let first = letters.next().map(|first| if keep { first } else { first.to_ascii_uppercase() });
    first.into_iter().chain(letters).chain(['.']).collect()
}
