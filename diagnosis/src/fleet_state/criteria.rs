//! How thorough a test has to be for its pass to clear a finding.

use fleet_proto::Test;
use serde::{Deserialize, Serialize};

use super::traffic::TrafficCriteria;

/// The rules compare a card with its peers only if the run has this many cards of its model.
pub(crate) const ENOUGH_PEERS: usize = 4;
/// A majority of nodes says something from this many on.
pub(super) const ENOUGH_NODES: usize = 3;

/// What a test must be like to clear a finding, or what a test that ran was like.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct ClearCriteria {
    pub tests: TestSet,
    /// The time that each device is given.
    pub budget_seconds: f64,
    /// A finding needs this only if it comes of that suite's own thresholds.
    pub suite: Option<String>,
    /// The loaded cards of the device's model in the run, itself among them.
    pub peers: usize,
    /// The loaded cards of the device's node, itself among them.
    pub neighbours: usize,
    /// Whether every card of the node is tested.
    pub whole_node: bool,
    /// The nodes in the run that have a card loaded. For traffic, all that the run reached.
    pub nodes: usize,
    /// A job, with the options of its trials. A burn-in does not clear what only a job has shown.
    pub job: Option<String>,
    /// The id of the baseline that the card is compared with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    /// The traffic between nodes. A test of cards does not clear what traffic has shown, and nor
    /// the other way round.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Box<TrafficCriteria>>,
}

impl ClearCriteria {
    pub(super) fn of_traffic(traffic: TrafficCriteria) -> Self {
        Self {
            traffic: Some(Box::new(traffic)),
            ..Self::default()
        }
    }

    /// Whether a test like this is at least as thorough as `needed` in every respect.
    pub(super) fn meets(&self, needed: &Self) -> bool {
        let has_its_traffic = match (&self.traffic, &needed.traffic) {
            (Some(given), Some(needed)) => given.meets(needed),
            (given, needed) => given.is_none() && needed.is_none(),
        };
        has_its_traffic
            && self.tests.includes(&needed.tests)
            && self.budget_seconds >= needed.budget_seconds
            && (needed.suite.is_none() || self.suite == needed.suite)
            && (needed.baseline.is_none() || self.baseline == needed.baseline)
            && self.peers >= needed.peers
            && (self.whole_node || self.neighbours >= needed.neighbours)
            && (self.whole_node || !needed.whole_node)
            && self.nodes >= needed.nodes
            && self.job == needed.job
    }
}

/// A set of tests.
///
/// It holds their numbers in the API, in order, so that a stored test which this version does not
/// know is still required.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(from = "StoredTests", into = "StoredTests")]
pub(super) struct TestSet(Vec<u32>);

impl TestSet {
    fn of_numbers(mut numbers: Vec<u32>) -> Self {
        numbers.sort_unstable();
        numbers.dedup();
        Self(numbers)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, test: Test) -> bool {
        self.0.binary_search(&(test as u32)).is_ok()
    }

    /// Those of its tests that this version knows, in the order in which they run.
    pub(super) fn known(&self) -> impl Iterator<Item = Test> {
        Test::all().filter(|&test| self.contains(test))
    }

    fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|number| self.0.contains(number))
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        let mut common = self.clone();
        common.0.retain(|number| other.0.contains(number));
        common
    }

    pub(super) fn without(mut self, test: Test) -> Self {
        self.0.retain(|&number| number != test as u32);
        self
    }
}

impl FromIterator<Test> for TestSet {
    fn from_iter<I: IntoIterator<Item = Test>>(tests: I) -> Self {
        Self::of_numbers(tests.into_iter().map(|test| test as u32).collect())
    }
}

/// A [`TestSet`] as JSON.
#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum StoredTests {
    /// Bit N stands for test N. Every release reads this form, so it is used whenever it fits.
    Mask(u64),
    Numbers(Vec<u32>),
}

impl From<StoredTests> for TestSet {
    fn from(stored: StoredTests) -> Self {
        match stored {
            StoredTests::Mask(mask) => {
                let is_set = |bit: &u32| mask & (1 << bit) != 0;
                Self((0..u64::BITS).filter(is_set).collect())
            }
            StoredTests::Numbers(numbers) => Self::of_numbers(numbers),
        }
    }
}

impl From<TestSet> for StoredTests {
    fn from(TestSet(numbers): TestSet) -> Self {
        if numbers.iter().all(|&number| number < u64::BITS) {
            Self::Mask(numbers.iter().map(|number| 1_u64 << number).sum())
        } else {
            Self::Numbers(numbers)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_is_stored_as_a_mask_until_a_number_does_not_fit() {
        for (json, numbers) in [
            ("0", vec![]),
            ("10", vec![1, 3]),
            ("9223372036854775808", vec![63]),
            ("[3,64,200]", vec![3, 64, 200]),
        ] {
            let set: TestSet = serde_json::from_str(json).unwrap();
            assert_eq!(set.0, numbers);
            assert_eq!(serde_json::to_string(&set).unwrap(), json);
        }
    }

    #[test]
    fn a_test_that_this_version_lacks_is_still_required() {
        let every_known_test: TestSet = Test::all().collect();
        assert!(every_known_test.includes(&TestSet::from_iter([Test::March])));
        assert!(!every_known_test.includes(&TestSet(vec![10_000])));
    }
}
