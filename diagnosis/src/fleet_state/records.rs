//! The burn-ins that a device has had, as far as a sign-off can still need them.
//!
//! A burn-in is kept until a later one asks at least as much and ends at least as well. So a daily
//! `quick` pass replaces yesterday's, and leaves last month's `standard` pass with its own date.

use fleet_proto::Test;
use serde::{Deserialize, Serialize};

use super::criteria::TestSet;
use super::terms::Terms;
use super::time::Time;
use crate::{Tested, Verdict};

/// The most burn-ins that one device keeps. Forgetting a pass can only fail a sign-off.
pub(super) const MOST_RECORDS: usize = 8;

/// One burn-in of one device.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Record {
    pub tested: Tested,
    pub began: Time,
    pub verdict: Verdict,
    pub terms: Terms,
    /// The tests that it should have had: its agent was too old, its link had no other card, or
    /// its trouble ended the burn-in.
    #[serde(default, skip_serializing_if = "TestSet::is_empty")]
    pub left_out: TestSet,
    /// The tests that its node's driver or libraries cannot run. A pass is whole without them.
    #[serde(default, skip_serializing_if = "TestSet::is_empty")]
    pub skipped: TestSet,
}

impl Record {
    /// When its run ended.
    pub(super) fn ended(&self) -> Time {
        self.tested.time.parse().unwrap_or(self.began)
    }

    /// Whether it is a pass that began no earlier than the last fault.
    pub(super) fn counts(&self, last_fault: Option<Time>) -> bool {
        self.verdict == Verdict::Pass && last_fault.is_none_or(|fault| fault <= self.began)
    }

    /// Whether the device had that test, if it applies to the device.
    pub(super) fn ran(&self, test: Test) -> bool {
        let is_missing = self.left_out.contains(test) || self.skipped.contains(test);
        self.terms.tests.contains(test) && !is_missing
    }

    /// A pass says the most, and a burn-in that could not judge the device says the least.
    fn weight(&self) -> u8 {
        match self.verdict {
            Verdict::Pass => 2,
            Verdict::Fail | Verdict::Suspect => 1,
            Verdict::Untested => 0,
        }
    }

    /// Whether it answers every question that the older one could.
    fn replaces(&self, older: &Self) -> bool {
        let asks_as_much = self
            .terms
            .shortfall(&older.terms, &TestSet::default(), |_| true)
            .is_none();
        let mut left_out = self.left_out.known();
        let ran_as_much =
            left_out.all(|test| older.left_out.contains(test) || !older.terms.tests.contains(test));
        asks_as_much && ran_as_much && self.weight() >= older.weight()
    }
}

/// Adds the newest record to a list that has the newest first.
pub(super) fn add(records: &mut Vec<Record>, newest: Record, last_fault: Option<Time>) {
    records.retain(|older| !newest.replaces(older));
    if records.len() >= MOST_RECORDS {
        // What no longer counts goes first, and then the shortest test.
        let worth = |record: &Record| (record.counts(last_fault), record.terms.budget_ms());
        let oldest_first = records.iter().enumerate().rev();
        if let Some((least, _)) = oldest_first.min_by_key(|(_, record)| worth(record)) {
            records.remove(least);
        }
    }
    // Spare capacity would add up over a large fleet's cards.
    records.reserve_exact(1);
    records.insert(0, newest);
}
