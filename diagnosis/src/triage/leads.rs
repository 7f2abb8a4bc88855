//! Sorts the items into the job's failures and the nodes' news, and drops what has no bearing.

use std::collections::BTreeMap;

use super::context::Context;
use super::first_failure::first_failure;
use super::item::{Item, earliest};
use super::meanings::{Meanings, Weight};
use super::notes::Notes;
use super::patterns::{self, Conclusion};
use super::relevance::{self, Scene};
use crate::Code;

/// Something that could become a finding.
pub(super) struct Lead<'i, 'a> {
    /// The item whose meaning the finding would have.
    pub(super) item: &'i Item<'a>,
    /// The items that say the same, or that add up to it.
    pub(super) grounds: Vec<&'i Item<'a>>,
}

/// All that bears on the failure.
pub(super) struct Leads<'i, 'a> {
    /// The failures in the job's own logs that it did not survive.
    pub(super) of_job: Vec<&'i Item<'a>>,
    /// The one of those that the others followed from.
    pub(super) first_failure: Option<&'i Item<'a>>,
    /// What the nodes' kernels, drivers and agents said.
    of_nodes: Vec<&'i Item<'a>>,
    conclusions: Vec<Conclusion<'a>>,
}

impl<'i, 'a> Leads<'i, 'a> {
    /// What is left out gets a note.
    pub(super) fn gather(
        meanings: &Meanings,
        context: &Context<'_>,
        items: &'i [Item<'a>],
        notes: &mut Notes,
    ) -> Self {
        let (remarks, failures): (Vec<_>, Vec<_>) =
            items.iter().partition(|item| item.role() == Weight::Remark);
        let (mut of_nodes, of_job): (Vec<_>, Vec<_>) =
            failures.into_iter().partition(|item| item.clue.about_node);
        let mut of_job = not_survived(&of_job, notes);
        if let Some(interrupt) = items.iter().find(|item| item.is(Code::Interrupted)) {
            of_job.retain(|item| !comes_of_interrupt(item, interrupt));
            of_nodes.retain(|item| !comes_of_interrupt(item, interrupt));
        }
        for remark in remarks {
            notes.add_once_about(remark, &remark.meaning.summary);
        }

        let mut leads = Self {
            first_failure: first_failure(&of_job),
            of_job,
            of_nodes,
            conclusions: Vec::new(),
        };
        leads
            .conclusions
            .extend(patterns::what_xids_follow(meanings, items));
        leads
            .conclusions
            .extend(patterns::dead_firmware(meanings, items));
        if let Some(failure) = leads.first_failure {
            let scene = Scene::new(failure, &leads.of_nodes, context.job_cards());
            leads.set_aside_unrelated(&scene, notes);
            leads
                .conclusions
                .extend(patterns::bad_numbers_first(meanings, items, failure));
        }
        leads
    }

    /// One lead for each kind of news from the nodes, however many lines and cards tell it. Then
    /// one for each conclusion, and one for the job's first failure.
    pub(super) fn all(&self) -> Vec<Lead<'_, 'a>> {
        let mut by_code = BTreeMap::<_, Vec<_>>::new();
        for &item in &self.of_nodes {
            by_code.entry(&item.meaning.code).or_default().push(item);
        }
        let mut leads = Vec::new();
        for grounds in by_code.into_values() {
            if let Some(item) = earliest(grounds.iter().copied()) {
                leads.push(Lead { item, grounds });
            }
        }
        for conclusion in &self.conclusions {
            leads.push(Lead {
                item: &conclusion.item,
                grounds: conclusion.grounds.iter().collect(),
            });
        }
        if let Some(item) = self.first_failure {
            let grounds = self.failures_like(item);
            leads.push(Lead { item, grounds });
        }
        leads
    }

    fn failures_like(&self, first: &'i Item<'a>) -> Vec<&'i Item<'a>> {
        // Any two exceptions have this code, and need have nothing else in common.
        if first.is(Code::ProgramError) {
            return vec![first];
        }
        let failures = self.of_job.iter().copied();
        failures
            .filter(|item| item.meaning.code == first.meaning.code)
            .collect()
    }

    fn set_aside_unrelated(&mut self, scene: &Scene<'_, 'a>, notes: &mut Notes) {
        for item in std::mem::take(&mut self.of_nodes) {
            match scene.unrelated(item) {
                Some(why) => {
                    let remark = format!("set aside, as {why}. {}", item.meaning.summary);
                    notes.add_once_about(item, &remark);
                }
                None => self.of_nodes.push(item),
            }
        }
        let is_related = |item: &Item<'_>| scene.unrelated(item).is_none();
        self.conclusions
            .retain(|conclusion| conclusion.grounds.iter().any(is_related));
    }
}

/// The job's failures without those that it went on soundly after. Each log that has any of those
/// gets one note.
fn not_survived<'i, 'a>(of_job: &[&'i Item<'a>], notes: &mut Notes) -> Vec<&'i Item<'a>> {
    let mut failures = Vec::new();
    for of_log in of_job.chunk_by(|left, right| left.same_log(right)) {
        let (survived, fatal): (Vec<&Item<'a>>, Vec<&Item<'a>>) = of_log
            .iter()
            .partition(|item| relevance::was_survived(item, of_log));
        if let Some(first) = survived.first() {
            notes.add_about(first, "the run went on soundly after this error.");
        }
        failures.extend(fatal);
    }
    failures
}

/// Whether an item is only what stopping a job by hand brings with it.
fn comes_of_interrupt(item: &Item<'_>, interrupt: &Item<'_>) -> bool {
    item.is(Code::ChannelCleanup)
        || item.clue.opens_traceback()
        || (item.role() >= Weight::Vague && !item.precedes(interrupt))
}
