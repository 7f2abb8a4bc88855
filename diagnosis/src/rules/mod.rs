//! The rules. Blaming a sound device is the worst error, and passing an untested one the second.

mod cooling;
mod recurrence;
mod shared_failure;
mod symptom;
mod untested;

use std::collections::{HashMap, HashSet};

use fleet_proto::{BurnInSpec, Run, Test, text};

use crate::{Attempt, Evidence, Finding, Target, Verdict};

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
    fn replay(&self, target: &Target<'_>) -> String {
        let tests: Vec<_> = self.spec.tests.iter().map(|plan| plan.test()).map(Test::name).collect();
        let (node, devices) = (target.node.name(), if target.gpu.is_some() { "gpu" } else { "host" });
        let duration = humantime::format_duration(std::time::Duration::from_millis(self.spec.duration_ms))
            .to_string()
            .replace(' ', "");
        let (suite, seed) = (&self.spec.suite, self.spec.seed);
        format!(
            "fleetctl burn-in --nodes {node} --devices {devices} --suite {suite} --tests {} --duration {duration} --seed {seed}",
            tests.join(",")
        )
    }
}

pub fn apply(case: &Case<'_>) -> Vec<Judgement> {
    let judged = |judgements: &[Judgement]| {
        judgements.iter().flat_map(|judged| judged.devices.clone()).collect::<HashSet<_>>()
    };
    // One shared cause is a better explanation than several bad cards, so it goes first.
    let mut judgements = shared_failure::apply(case);
    let explained = judged(&judgements);
    for target in case.targets {
        judgements.extend(cooling::apply(target));
        if !explained.contains(&target.id) {
            judgements.extend(recurrence::apply(case, target));
        }
    }
    judgements.extend(untested::apply(case, &judged(&judgements)));
    judgements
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
