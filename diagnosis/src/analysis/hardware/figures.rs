//! The sentences that give a fault's figures: its summary, its evidence, and why it is no proof.

use std::collections::BTreeSet;

use fleet_proto::text;

use super::{Doubt, Fault, Symptom, Wording};
use crate::analysis::runs::{DAY, Run, Seconds, in_words};
use crate::attribution::{Count, Mark, Term, counted};

/// A culprit that has had no run for this long may have been taken out of service.
const IDLE: Seconds = 2 * DAY;

impl Wording<'_> {
    pub(super) fn summary(&self, fault: &Fault) -> String {
        let place = self.describe(fault.place());
        let began = self.runs.time_of(fault.hits.first()).map(in_words);
        let last_seen = self.runs.time_of(fault.hits.last()).map(in_words);
        let seems_over = fault.is_over || fault.doubt == Some(Doubt::PerhapsOver);
        // The figures are of the stretch that speaks most for a fault, so later runs are told too.
        let later = if fault.symptom == Symptom::Crash || !self.runs.has_times {
            Count::default()
        } else {
            self.count_after(fault)
        };
        let when = match began.zip(last_seen) {
            Some((began, last_seen)) if seems_over || later.runs > 0 => {
                format!(" from {began} to {last_seen}")
            }
            Some((began, _)) if self.count_before(fault).runs > 0 => format!(" since {began}"),
            _ => String::new(),
        };
        if fault.symptom == Symptom::Crash {
            let are_ends_known = fault.hits.iter().all(|&run| self.runs.get(run).has_end);
            let up_to = if are_ends_known { "" } else { "up to " };
            return format!(
                "Runs on {place} met {up_to}{}{when}. As many hours on other nodes would bring {:.1}.",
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
        if later.runs > 0 && !seems_over {
            summary += &format!(
                " Of its {}, {} did, which is not enough to prove a repair.",
                text::count(later.runs, "later run"),
                later.failed
            );
        }
        summary
    }

    pub(super) fn why_unproven(&self, fault: &Fault, doubt: &Doubt) -> String {
        match doubt {
            Doubt::TooFewWitnesses if fault.symptom == Symptom::Crash => {
                "Those are too few to prove a fault.".into()
            }
            Doubt::TooFewWitnesses => format!(
                "With repeats counted once, that is {:.1} of {}, where like runs on other nodes \
                 would give {:.1}. That is not yet proof.",
                fault.tally.seen, fault.tally.witnesses, fault.tally.expected
            ),
            Doubt::Mild => {
                "That is only a little more than its runs would lead one to expect.".into()
            }
            Doubt::PerhapsOver => format!(
                "Since then, {}. That suggests that it is over, but is no proof.",
                with_symptom(fault.symptom, self.count_after(fault))
            ),
            Doubt::HiddenRepeats if !self.runs.has_times => String::from(
                "The table has bursts of failures and no times, so these could be retries, an \
                 outage or a fault that is over.",
            ),
            Doubt::HiddenRepeats => String::from(
                "The table has bursts of failures and does not tell users apart, so these could \
                 be one user's.",
            ),
            Doubt::OwnUsers => {
                "Without the users who ran nowhere else, that proves nothing.".into()
            }
            Doubt::UsersFailElsewhere => {
                "The same users failed about as often on other nodes meanwhile.".into()
            }
            Doubt::NoLengths => String::from(
                "The table does not say how long runs took, so it may only get another sort of \
                 work.",
            ),
            Doubt::NoEnds => String::from(
                "The table does not say when those runs ended, so many of them may have met the \
                 same crash.",
            ),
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

    pub(super) fn evidence(&self, fault: &Fault) -> Vec<String> {
        let place = self.describe(fault.place());
        let with_symptom = |count| with_symptom(fault.symptom, count);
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
        if let Some(card) = fault.culprit.card() {
            let of_node = self.runs.on(fault.node).iter().copied();
            let others: Vec<u32> = of_node.filter(|&run| !self.runs.used(run, card)).collect();
            let others = self.count(fault.symptom, &others);
            if others.runs > 0 {
                lines.push(format!("the node's other runs: {}", with_symptom(others)));
            }
        }
        if fault.symptom != Symptom::Crash {
            lines.push(format!(
                "with repeats counted once: {:.1} of {}, where like runs on other nodes would \
                 give {:.1}",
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
        let last_run = self.runs.time_of(self.runs.on(fault.place()).last())?;
        let is_idle = self.runs.latest_time()? - last_run >= IDLE;
        is_idle.then(|| {
            format!(
                "it has run nothing since {}, so no run shows a repair",
                in_words(last_run)
            )
        })
    }

    pub(super) fn count(&self, symptom: Symptom, listed: &[u32]) -> Count {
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
        self.count_when(fault, |time| time < self.runs.time_of(fault.runs.first()))
    }

    pub(super) fn count_after(&self, fault: &Fault) -> Count {
        self.count_when(fault, |time| time > self.runs.time_of(fault.runs.last()))
    }

    /// All runs that did not use the culprit.
    fn count_elsewhere(&self, fault: &Fault) -> Count {
        self.in_all[fault.symptom as usize] - self.count(fault.symptom, self.runs.on(fault.place()))
    }

    fn describe(&self, mark: Mark) -> String {
        Term::single(mark).describe(self.runs.table)
    }
}

/// A count in words, such as "3 of 20 timed out".
pub(super) fn with_symptom(symptom: Symptom, count: Count) -> String {
    match symptom {
        Symptom::Failure => counted(count),
        Symptom::Timeout => format!("{} of {} timed out", count.failed, count.runs),
        Symptom::Crash => format!("{} of {} runs met a crash", count.failed, count.runs),
    }
}

fn crashes(count: usize) -> String {
    format!("{count} {}", if count == 1 { "crash" } else { "crashes" })
}
