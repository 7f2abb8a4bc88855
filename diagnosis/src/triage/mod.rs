//! From a failed job's logs, and its nodes' own word, to the first cause.

mod context;
mod history;
mod item;
mod meanings;
mod outcome;
mod patterns;
mod relevance;
mod write_up;

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::log::Problem;
use fleet_proto::{Log, NodeHistory, hostlist, text};

use self::context::{Context, version};
use self::item::{Item, earliest};
pub(crate) use self::meanings::xid_of;
pub use self::meanings::{Meaning, Meanings, Weight};
pub use self::outcome::{Failure, result_of, result_of_status};
use self::write_up::{WriteUp, quoting};
use crate::{Cause, Confidence, Finding, Report, Source, Verb};

const MOST_NOTES: usize = 12;
/// An exception and the one that its handler raised stand within this many lines.
const CHAINED_LINES: u64 = 40;
/// Faults of set-up that no broken card gives.
const PLAINLY_SETUP: [&str; 5] = [
    "file-or-module-missing",
    "library-missing",
    "library-version-mismatch",
    "toolkit-older-than-card",
    "driver-older-than-toolkit",
];
/// Clocks differ, and a driver logs a fault a moment after the job meets it.
const CLOCK_SLACK_MS: i64 = 60_000;

/// `histories` cover the time from `since_ms` on.
pub fn triage(
    meanings: &Meanings,
    mut logs: Vec<Log>,
    histories: &[NodeHistory],
    since_ms: u64,
) -> Report {
    logs.extend(
        histories
            .iter()
            .map(|history| history::as_log(history, since_ms)),
    );
    let context = Context::new(&logs);
    let item = |log, clue| {
        Some(Item {
            log,
            clue,
            meaning: meanings.of(clue)?,
        })
    };
    let mut items: Vec<_> = logs
        .iter()
        .flat_map(|log| log.clues.iter().filter_map(move |clue| item(log, clue)))
        .collect();
    patterns::doubt_uniform_stress_failures(meanings, &context, &mut items);

    let mut case = Case {
        meanings,
        items: &items,
        write_up: WriteUp {
            context: &context,
            histories,
        },
        notes: Vec::new(),
    };
    let mut findings = case.findings();
    case.versions(&mut findings);
    findings.extend(unreadable(meanings, &logs));

    let culprits = findings
        .iter()
        .filter(|finding| matches!(finding.cause, Cause::Hardware | Cause::Undetermined));
    // A fault in a kernel is most often the job's, and would follow it to any node.
    let exclude = hostlist::fold(
        culprits
            .filter(|finding| finding.code != "gpu-fault" && finding.code != "channel-cleanup")
            .flat_map(Finding::places),
    );
    let more = case.notes.len().saturating_sub(MOST_NOTES);
    case.notes.truncate(MOST_NOTES);
    case.notes
        .extend((more > 0).then(|| format!("And {}.", text::count(more, "more remark"))));
    let source = |log: &Log| Source {
        name: log.name.clone(),
        lines: log.lines,
        problem: crate::device::known(&log.detail),
    };
    Report {
        simulated: histories
            .iter()
            .flat_map(|history| &history.inventory)
            .any(|inventory| inventory.simulated()),

        sources: logs.iter().map(source).collect(),
        exclude: crate::device::known(&exclude),

        not_tested: vec![
            "the hardware itself: triage reads logs, and puts no load on anything".into(),
        ],
        notes: case.notes,
        ..Report::new(Verb::Triage, findings)
    }
}

struct Case<'a> {
    meanings: &'a Meanings,
    items: &'a [Item<'a>],
    write_up: WriteUp<'a>,
    notes: Vec<String>,
}

/// The first cause beats its consequences.
fn first_failure<'i, 'a>(failures: &[&'i Item<'a>]) -> Option<&'i Item<'a>> {
    let first = |which: &dyn Fn(&Item<'a>) -> bool| {
        earliest(failures.iter().copied().filter(|item| which(item)))
    };
    let telling = first(&|item| item.meaning.role <= Weight::Symptom && !item.meaning.yields);
    let late = || {
        first(&|item| item.meaning.role == Weight::Cause && item.meaning.late)
            .or(first(&Item::is_hardware))
    };
    match (telling, first(&|item| item.meaning.yields)) {
        // A handler that fails in its turn gives the better reason.
        (Some(plain), _) if plain.is("program-error") => {
            let chained = |item: &Item<'a>| {
                (item.clue.raised
                    && item.meaning.role == Weight::Cause
                    && item.meaning.cause != Cause::Code)
                    && (item.same_log(plain) && item.clue.rank == plain.clue.rank)
                    && (plain.clue.line..plain.clue.line + CHAINED_LINES).contains(&item.clue.line)
            };
            first(&chained).or(Some(plain))
        }
        (Some(cause), _) if cause.meaning.role == Weight::Cause => Some(cause),
        (Some(symptom), Some(weaker)) if weaker.precedes(symptom) => late().or(Some(weaker)),
        (Some(symptom), _) => late().or(Some(symptom)),
        // A job that hung or went bad runs on until its time is up.
        (None, Some(limit)) if limit.is("time-limit") => first(&|item| {
            (item.is("collective-timeout") || item.is("loss-not-finite")) && item.precedes(limit)
        })
        .or(Some(limit)),
        (None, Some(weaker)) => Some(weaker),
        (None, None) => failures
            .iter()
            .map(|item| item.meaning.role)
            .min()
            .and_then(|role| first(&|item| item.meaning.role == role)),
    }
}

impl<'a> Case<'a> {
    fn note(&mut self, item: &Item<'_>, remark: &str) {
        self.notes.push(format!("{}: {remark}", item.place()));
    }

    fn job_failures(&mut self) -> Vec<&'a Item<'a>> {
        let all: Vec<_> = self
            .items
            .iter()
            .filter(|item| !item.clue.about_node && item.meaning.role != Weight::Remark)
            .collect();
        let mut failures = Vec::new();
        for of_log in all.chunk_by(|left, right| left.same_log(right)) {
            let (survived, others): (Vec<&Item<'a>>, Vec<&Item<'a>>) = of_log
                .iter()
                .partition(|item| relevance::got_over(item, of_log));
            if let Some(first) = survived.first() {
                self.note(first, "the run went on soundly after this error.");
            }
            failures.extend(others);
        }
        failures
    }

    fn findings(&mut self) -> Vec<Finding> {
        let items = self.items;
        let mut of_job = self.job_failures();
        let mut of_nodes: Vec<_> = items
            .iter()
            .filter(|item| item.clue.about_node && item.meaning.role != Weight::Remark)
            .collect();
        if let Some(stop) = items.iter().find(|item| item.is("interrupted")) {
            let its_echo = |item: &Item<'_>| {
                item.is("channel-cleanup")
                    || item.clue.text.contains("Traceback (most")
                    || (item.meaning.role >= Weight::Vague && !item.precedes(stop))
            };
            of_job.retain(|item| !its_echo(item));
            of_nodes.retain(|item| !its_echo(item));
        }
        let mut noted = BTreeSet::new();
        for remark in items.iter().filter(|item| {
            item.meaning.role == Weight::Remark && noted.insert(&item.meaning.summary)
        }) {
            self.note(remark, &remark.meaning.summary);
        }

        let failure = first_failure(&of_job);
        let mut derived: Vec<_> = [patterns::what_xids_follow, patterns::dead_firmware]
            .iter()
            .filter_map(|rule| rule(self.meanings, items))
            .collect();
        if let Some(failure) = failure {
            let scene =
                relevance::Scene::new(failure, &of_nodes, self.write_up.context.job_cards());
            let unrelated = |item: &Item<'_>| scene.unrelated(item);
            for (item, why) in of_nodes
                .iter()
                .filter_map(|item| Some((item, unrelated(item)?)))
                .filter(|(item, _)| noted.insert(&item.meaning.summary))
            {
                self.note(
                    item,
                    &format!("set aside, as {why}. {}", item.meaning.summary),
                );
            }
            of_nodes.retain(|item| unrelated(item).is_none());
            derived.retain(|(_, grounds)| grounds.iter().any(|item| unrelated(item).is_none()));
            derived.extend(patterns::bad_numbers_first(self.meanings, items, failure));
        }

        // Each kind of news from the nodes is one finding, however many lines and cards tell it.
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        of_nodes
            .iter()
            .for_each(|&item| kinds.entry(&item.meaning.code).or_default().push(item));
        let mut leads: Vec<_> = kinds
            .into_values()
            .filter_map(|alike| Some((earliest(alike.iter().copied())?, alike)))
            .collect();
        leads.extend(
            derived
                .iter()
                .map(|(lead, grounds)| (lead, grounds.iter().collect())),
        );
        leads.extend(failure.map(|first| {
            (
                first,
                of_job
                    .iter()
                    .copied()
                    .filter(|item| {
                        item.is(&first.meaning.code)
                            && (!first.is("program-error") || std::ptr::eq(*item, first))
                    })
                    .collect(),
            )
        }));
        self.rank(leads, failure, &of_job)
    }

    fn rank(
        &self,
        mut leads: Vec<(&Item<'a>, Vec<&Item<'a>>)>,
        failure: Option<&Item<'a>>,
        of_job: &[&Item<'a>],
    ) -> Vec<Finding> {
        // A bug or a shortage needs no other explanation, unless the hardware failed just before it.
        let self_explaining = failure.filter(|item| {
            item.meaning.role == Weight::Cause
                && !item.meaning.yields
                && (matches!(item.meaning.cause, Cause::Code | Cause::Capacity)
                    || PLAINLY_SETUP.contains(&&*item.meaning.code))
        });
        let explains_job = |item: &Item<'a>| {
            self_explaining.is_none_or(|own| {
                let just_then = item
                    .ms_after(own)
                    .map(|after| after.abs() <= CLOCK_SLACK_MS);
                let in_time = match item.same_log(own) {
                    true => item.precedes(own) && just_then != Some(false),
                    false => just_then == Some(true),
                };
                // A repair that waits for a reset has harmed nothing yet.
                in_time && !item.is("memory-repair-pending")
            })
        };
        let is_failure =
            |item: &Item<'a>| failure.is_some_and(|failure| std::ptr::eq(failure, item));
        let faulted = failure.is_some_and(|item| item.is("gpu-fault"));
        let standing = |item: &Item<'a>| match item.meaning.role {
            Weight::Cause if item.is_hardware() && (is_failure(item) || explains_job(item)) => 0,
            Weight::Cause if is_failure(item) && self_explaining.is_some() => 1,
            // A wrong set-up or a shortage elsewhere on the node does not make a kernel fault.
            Weight::Cause
                if faulted
                    && matches!(item.meaning.cause, Cause::Environment | Cause::Capacity)
                    && !item.meaning.lasting =>
            {
                5
            }
            Weight::Cause if is_failure(item) && item.meaning.yields => 3,
            Weight::Cause => 2,
            Weight::Symptom if is_failure(item) => 4,
            role => 5 + role as u8,
        };
        let mut findings = Vec::new();
        leads.sort_by_key(|(lead, _)| standing(lead));
        while let Some((best, _)) = leads.first() {
            let equals = leads
                .iter()
                .map(|(lead, _)| *lead)
                .take_while(|lead| standing(lead) == standing(best));
            let index = earliest(equals)
                .and_then(|first| {
                    leads
                        .iter()
                        .position(|(lead, _)| std::ptr::eq(*lead, first))
                })
                .unwrap_or(0);
            let (lead, grounds) = leads.remove(index);
            if findings.is_empty() {
                let is_ground = |item: &Item<'a>| {
                    grounds
                        .iter()
                        .any(|ground| std::ptr::eq(ground.clue, item.clue))
                };
                let others = leads
                    .iter()
                    .flat_map(|(_, alike)| alike)
                    .filter(|item| item.clue.about_node && item.meaning.role != Weight::Cause);
                let mut consequences: Vec<_> = of_job
                    .iter()
                    .chain(others)
                    .copied()
                    .filter(|item| !is_ground(item))
                    .collect();
                consequences.sort_by_key(|item| item.meaning.role);
                consequences.retain(|item| {
                    item.meaning.role != Weight::Aftermath || lead.meaning.role >= Weight::Vague
                });
                findings.push(self.write_up.finding(lead, &grounds, &consequences));
            } else if lead.clue.about_node
                && (lead.meaning.role == Weight::Cause
                    || lead.is("node-rebooted")
                    || lead.is("node-went-silent"))
            {
                findings.push(self.write_up.finding(lead, &grounds, &[]));
            }
        }
        findings.dedup_by(|later, first| {
            later.code == first.code && first.devices.is_empty() && {
                std::mem::swap(later, first);
                true
            }
        });
        findings
    }

    /// A mismatch is named. It leads only where nothing else in the logs says more.
    fn versions(&mut self, findings: &mut Vec<Finding>) {
        let context = self.write_up.context;
        let mismatches = [
            context.toolkit_older_than_card().map(|both| {
                (
                    "toolkit-older-than-card",
                    ["The toolkit is CUDA", "the card needs"],
                    both,
                )
            }),
            context.driver_older_than_toolkit().map(|both| {
                (
                    "driver-older-than-toolkit",
                    ["The driver supports CUDA", "the program needs"],
                    both,
                )
            }),
        ];
        for (code, [have, need], [(had, first), (needed, second)]) in
            mismatches.into_iter().flatten()
        {
            let figures = format!("{have} {}, and {need} {}.", version(had), version(needed));
            let Some(meaning) = self.meanings.get(code).filter(|_| !findings.is_empty()) else {
                self.notes.push(figures);
                continue;
            };
            if let Some(named) = findings.iter_mut().find(|finding| finding.code == code) {
                named.summary += &format!(" {figures}");
                continue;
            }
            let leads = ["library-call-failed", "cuda-misuse", "no-gpu-visible"]
                .contains(&&*findings[0].code);
            let mut finding = quoting(
                meaning.finding(if leads {
                    Confidence::Likely
                } else {
                    Confidence::Possible
                }),
                [first, second],
            );
            finding.summary += &format!(
                " {figures}{}",
                if leads {
                    ""
                } else {
                    " The logs do not show that this caused the failure."
                }
            );
            findings.insert(if leads { 0 } else { findings.len() }, finding);
        }
    }
}

/// An empty or binary file among real logs is only listed. With nothing else to read, it is the answer.
fn unreadable(meanings: &Meanings, logs: &[Log]) -> Option<Finding> {
    let nothing_read = logs.iter().all(|log| log.problem() != Problem::None);
    let unread: Vec<_> = logs
        .iter()
        .filter(|log| nothing_read || log.problem() == Problem::Unreadable)
        .collect();
    let finding = meanings
        .get("log-unreadable")
        .filter(|_| nothing_read || !unread.is_empty())?
        .finding(Confidence::Confirmed);
    let lines = unread
        .iter()
        .map(|log| format!("{}: {}", log.name, log.detail));
    Some(finding.citing(lines.chain(logs.is_empty().then(|| "no file was found".into()))))
}
