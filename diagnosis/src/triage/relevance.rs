//! Sets aside what has no bearing: errors that a run got over, and a node's news from another time or card.

use std::collections::BTreeSet;

use super::item::Item;
use super::meanings::{KERNEL_FAULT_XIDS, Weight, xid_of};

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
/// A job can hang for this long on a fault before it gives up, and a fault can be logged this long after it.
const NEARBY_MS: i64 = 35 * MINUTE_MS;
/// One card's fault reaches the others that it works with within this long.
const AT_ONCE_MS: i64 = 2 * MINUTE_MS;
const WIDEST_ZONE_MS: i64 = 14 * HOUR_MS;
const ENOUGH_HEADWAY: usize = 3;
/// More lines than a dying process flushes from its buffer.
const BUFFERED_LINES: u64 = 300;
/// Failures to find or start a card, which a fault from any time since the boot can explain.
const AT_START: [&str; 5] = [
    "no-gpu-visible",
    "cuda-setup",
    "library-call-failed",
    "container-has-no-gpu",
    "unknown-failure",
];
/// What nvidia-smi reads from a counter or a flag, which tells of any time before it.
const READINGS: [&str; 5] = [
    "ecc-uncorrected",
    "row-remap-failed",
    "memory-repair-pending",
    "too-many-retired-pages",
    "card-lost",
];

/// Whether its process went on soundly after it. `of_log` are the failures in its log.
pub fn got_over(item: &Item<'_>, of_log: &[&Item<'_>]) -> bool {
    let clue = item.clue;
    let role = item.meaning.role;
    // No process survives a fault in a kernel: progress after one is another rank's.
    if item.is_hardware() || role == Weight::Symptom || item.meaning.late {
        return false;
    }
    let finished = item
        .log
        .finished_line
        .is_some_and(|line| line > clue.last_line);
    let own = |rank: Option<u32>| clue.rank.zip(rank).is_none_or(|(own, other)| own == other);
    let headway = item.log.headway.iter().filter(|it| {
        it.line > clue.last_line && own(it.rank) && (it.finite_loss || role != Weight::Precursor)
    });
    let lines: Vec<_> = headway.map(|it| it.line).collect();
    let Some(&enough) = lines.get(ENOUGH_HEADWAY - 1) else {
        return finished
            && (item.is("no-gpu-free")
                || (item.is("unknown-failure") && !clue.raised && !lines.is_empty()));
    };
    let failed_later = |other: &&Item<'_>| {
        other.clue.line > enough && own(other.clue.rank) && other.meaning.role <= Weight::Precursor
    };
    let only_warned = ["WARN", "Warning", "INFO", ": W ", "failed to allocate"]
        .iter()
        .any(|word| clue.text.contains(word));
    let slight =
        !clue.raised && (only_warned || item.is("unknown-failure") || role == Weight::Precursor);
    slight
        || finished
        || lines.last() > Some(&(clue.last_line + BUFFERED_LINES))
        || of_log.iter().any(failed_later)
}

/// When and where the job failed.
pub struct Scene<'i, 'a> {
    failure: &'i Item<'a>,
    /// The kernel's own record of that failure, which has a time and a card where the job's log may not.
    echo: Option<&'i Item<'a>>,
    job_cards: Option<BTreeSet<String>>,
}

impl<'i, 'a> Scene<'i, 'a> {
    pub fn new(
        failure: &'i Item<'a>,
        of_nodes: &[&'i Item<'a>],
        job_cards: Option<BTreeSet<String>>,
    ) -> Self {
        let echoes = |item: &&Item<'a>| {
            let alike = match &*failure.meaning.code {
                "gpu-fault" => {
                    xid_of(item.clue).is_some_and(|xid| KERNEL_FAULT_XIDS.contains(&xid))
                }
                "process-killed" => item.is("host-out-of-memory"),
                _ => false,
            };
            alike
                && item
                    .ms_after(failure)
                    .is_none_or(|gap| gap.abs() <= AT_ONCE_MS)
        };
        Self {
            failure,
            echo: of_nodes.iter().copied().rfind(echoes),
            job_cards,
        }
    }

    /// Why a node's clue has nothing to do with the job's failure, if so.
    pub fn unrelated(&self, item: &Item<'_>) -> Option<&'static str> {
        let clue = item.clue;
        let failure = self.failure;
        if clue.pid.is_some() && clue.pid == failure.clue.pid {
            return None;
        }
        let gap = self
            .echo
            .and_then(|echo| item.ms_after(echo))
            .or(item.ms_after(failure));
        let apart = gap.is_some_and(|gap| gap.abs() > AT_ONCE_MS);
        let differ = |own: &str, other: &str| !own.is_empty() && !other.is_empty() && own != other;
        let unused = |cards: &BTreeSet<String>| {
            !clue.pci_address.is_empty() && !cards.contains(&clue.pci_address)
        };
        let elsewhere = self.job_cards.as_ref().is_some_and(unused)
            || (apart && differ(&clue.node, &failure.clue.node))
            || (apart
                && self
                    .echo
                    .is_some_and(|echo| differ(&clue.pci_address, &echo.clue.pci_address)));
        match () {
            // A rank that only waited says nothing of which card the trouble was on.
            () if elsewhere && failure.meaning.role <= Weight::Symptom => {
                Some("it is about a card that the job did not use")
            }
            () if item.is("machine-check")
                && clue
                    .at
                    .and_then(|at| at.uptime_ms)
                    .is_some_and(|ms| ms < MINUTE_MS) =>
            {
                Some("it is left over from the boot before")
            }
            () if self.at_another_time(item) == Some(true) => {
                Some("it is from another time than the job's failure")
            }
            () => None,
        }
    }

    fn at_another_time(&self, item: &Item<'_>) -> Option<bool> {
        let clue = item.clue;
        let failure = self.failure;
        let at = self
            .echo
            .and_then(|echo| echo.clue.at)
            .or(failure.clue.at)?;
        let first = clue.at?.ms_after(&at)?;
        let last = clue.last_at.or(clue.at)?.ms_after(&at)?;
        let own_end = failure.log.last_at.filter(|_| !item.same_log(failure));
        let end = own_end
            .and_then(|end| end.ms_after(&at))
            .unwrap_or(0)
            .max(0);
        let same_clock =
            self.echo.unwrap_or(failure).same_log(item) || (at.zone_known && clue.at?.zone_known);
        let in_another_zone = !same_clock
            && first.abs() <= WIDEST_ZONE_MS
            && (first + AT_ONCE_MS).rem_euclid(HOUR_MS) <= 2 * AT_ONCE_MS;
        let is_reading =
            first > 0 && READINGS.contains(&&*clue.code) && !clue.text.contains("fallen off");
        let still_holds =
            item.meaning.lasting && first < 0 && AT_START.contains(&&*failure.meaning.code);
        let nearby = first <= end + NEARBY_MS && last >= -NEARBY_MS;
        Some(!(nearby || in_another_zone || is_reading || still_holds))
    }
}
