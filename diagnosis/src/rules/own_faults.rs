//! The faults of single devices: what each reports of itself, and then what its tests showed.

use std::collections::HashMap;

use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::{Case, Outcome, health, recurrence};
use crate::Verdict;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    for target in case.targets {
        let reported = health::judge(case, target);
        // A device that itself reports a fatal fault needs no other explanation of its errors.
        let reports_failure = reported.iter().any(|own| own.verdict == Verdict::Fail);
        outcome.judgements.extend(reported);
        if reports_failure || outcome.explained.contains(&target.id) {
            continue;
        }
        let Some(judgement) = recurrence::judge(case, target) else {
            continue;
        };
        let is_retested_card = target.gpu.is_some() && target.attempt(Purpose::Retest).is_some();
        if is_retested_card && judgement.verdict == Verdict::Fail {
            let index = outcome.judgements.len();
            outcome.failed_retests.push((target.model().into(), index));
        }
        outcome.judgements.push(judgement);
    }
}

/// Tells each card that failed its retest how many of its model passed.
/// That is known only once every rule has run.
pub(super) fn mention_cards_that_passed(case: &Case<'_>, outcome: &mut Outcome) {
    let judged = outcome.judged_devices();
    let mut passed_by_model = HashMap::<_, usize>::new();
    for target in case.targets {
        if !judged.contains(&target.id) {
            *passed_by_model.entry(target.model()).or_default() += 1;
        }
    }
    for (model, index) in &outcome.failed_retests {
        if let Some(&passed) = passed_by_model.get(model.as_str()) {
            let others = text::count(passed, "other card");
            let summary = &mut outcome.judgements[*index].finding.summary;
            *summary += &format!(" {others} of this model passed.");
        }
    }
}
