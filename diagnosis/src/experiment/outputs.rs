//! `--compare-output`: fails the trials whose output is not what most hardware gives.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::outcome::Result as RunResult;

use super::Placement;
use super::trials::{EndedTrial, Reason};
use super::wide::cover;

/// Compares the outputs of the trials that succeeded. Models may rightly round differently, so
/// only trials on the same models and with the same settings are compared.
pub(super) fn compare(trials: &mut [EndedTrial<'_>]) {
    let mut comparable = BTreeMap::<_, Vec<&mut EndedTrial<'_>>>::new();
    for trial in trials
        .iter_mut()
        .filter(|trial| trial.reason == Reason::Succeeded)
    {
        let placement = &trial.placement;
        let models: Vec<_> = placement.gpus().map(|gpu| &gpu.model).collect();
        let key = (placement.shape(), models, placement.varied.clone());
        comparable.entry(key).or_default().push(trial);
    }
    for trials in comparable.into_values() {
        fail_the_minority(trials);
    }
}

/// The right output is the one with the most witnesses. If two tie for that, none is wrong.
fn fail_the_minority(trials: Vec<&mut EndedTrial<'_>>) {
    let mut placements_by_output = BTreeMap::<_, Vec<_>>::new();
    for trial in &trials {
        let placements = placements_by_output.entry(digest(trial)).or_default();
        placements.push(&trial.placement);
    }
    let witnesses_by_output: BTreeMap<_, _> = placements_by_output
        .into_iter()
        .map(|(output, placements)| (output, witnesses(&placements)))
        .collect();
    let mut counts: Vec<_> = witnesses_by_output.values().copied().collect();
    counts.sort_unstable();
    let [.., second_most, most] = counts[..] else {
        return;
    };
    for trial in trials {
        let own = witnesses_by_output[digest(trial)];
        if most == second_most {
            trial.unmatched = true;
        } else if own < most {
            trial.reason = Reason::WrongOutput;
            // Two broken cards do not agree on a wrong answer. Two with other software do.
            trial.result = if own > 1 {
                RunResult::ProgramError
            } else {
                RunResult::Fail
            };
        }
    }
}

fn digest<'a>(trial: &EndedTrial<'a>) -> &'a [u8] {
    trial.job_end().map_or(&[], |end| &end.stdout_sha256)
}

/// How many separate parts agree on the output of these trials. Groups that all hold one node are
/// one witness, since that node alone may have made their output.
fn witnesses(placements: &[&Placement<'_>]) -> usize {
    let is_wide = placements
        .iter()
        .any(|placement| placement.shares.len() > 1);
    if is_wide {
        let groups = placements
            .iter()
            .map(|placement| placement.nodes().collect());
        return cover::of(groups.collect()).len();
    }
    let cards: BTreeSet<_> = placements
        .iter()
        .map(|placement| placement.devices())
        .collect();
    cards.len()
}
