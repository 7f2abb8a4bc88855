//! Sets aside what has no bearing: errors that a run got over, and a node's news from another time or card.

use std::collections::BTreeSet;

use super::item::Item;
use super::meanings::Weight;

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
/// A job can hang for this long on a fault before it gives up, and a fault can be logged this long after it.
const NEARBY_MS: i64 = 35 * MINUTE_MS;
const WIDEST_ZONE_MS: i64 = 14 * HOUR_MS;
/// Failures to find or start a card, which a fault from any time since the boot can explain.
const AT_START: [&str; 5] =
    ["no-gpu-visible", "cuda-setup", "library-call-failed", "container-has-no-gpu", "unknown-failure"];

/// Whether the run went on soundly after its last trouble. `failures` are all of one log.
pub fn got_over(failures: &[&Item<'_>]) -> bool {
    let Some(last) = failures.iter().max_by_key(|item| item.clue.last_line) else { return false };
    let (log, line) = (last.log, last.clue.last_line);
    let (progress, finished) = (
        log.progress_lines.iter().filter(|&&at| at > line).count(),
        log.finished_line.is_some_and(|at| at > line),
    );
    let slight = |item: &&Item<'_>| item.is("unknown-failure") || item.meaning.role == Weight::Precursor;
    // No process survives a fault in a kernel: progress after one is another rank's.
    let fatal =
        |item: &&Item<'_>| item.is_hardware() || item.meaning.role == Weight::Symptom || item.meaning.late;
    if failures.iter().all(slight) {
        progress >= 3 || (finished && progress > 0)
    } else {
        !failures.iter().any(fatal) && finished && progress >= 3
    }
}

/// Why a node's clue has nothing to do with the job's failure, if so.
pub fn unrelated(
    item: &Item<'_>,
    failure: &Item<'_>,
    job_cards: Option<&BTreeSet<String>>,
) -> Option<&'static str> {
    let clue = item.clue;
    if item.same_log(failure) || (clue.pid.is_some() && clue.pid == failure.clue.pid) {
        return None;
    }
    // A rank that only waited says nothing of which card the trouble was on.
    let own_trouble = failure.meaning.role <= Weight::Symptom;
    if own_trouble
        && !clue.pci_address.is_empty()
        && job_cards.is_some_and(|cards| !cards.contains(&clue.pci_address))
    {
        return Some("it is about a card that the job did not use");
    }

    let at = failure.clue.at?;
    let (first, last) = (clue.at?.ms_after(&at)?, clue.last_at.or(clue.at)?.ms_after(&at)?);
    let end = failure.log.last_at.and_then(|end| end.ms_after(&at)).unwrap_or(0).max(0);
    let zones_known = at.zone_known && clue.at?.zone_known;
    let in_another_zone = |gap: i64| {
        !zones_known
            && gap.abs() <= WIDEST_ZONE_MS
            && ((gap + 2 * MINUTE_MS).rem_euclid(HOUR_MS) <= 4 * MINUTE_MS)
    };
    // A counter or a flag was read at some time, and tells of any time before it.
    let is_reading =
        item.clue.code != "xid" && first > 0 && item.is_hardware() && !item.is("card-overheated");
    let still_holds = item.meaning.lasting && first < 0 && AT_START.contains(&&*failure.meaning.code);
    let nearby = first <= end + NEARBY_MS && last >= -NEARBY_MS;
    (!(nearby || in_another_zone(first) || is_reading || still_holds))
        .then_some("it is from another time than the job's failure")
}
